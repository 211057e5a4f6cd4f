"""Say in plain words why two neighbours were not fused.

Inductor logs nothing for pairs that it never tries or that its C++ backend refuses, and it logs
"no shared data" for a producer and its own consumer. So what the two are and how the second reads
the first decide, and the logged reason settles what they leave open.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ..._format.model import StepKind

Access = Literal["none", "plain", "indirect", "part", "repeated", "joined", "overwrites"]


@dataclass(frozen=True)
class Candidate:
    kind: StepKind
    op: str
    device: str | None
    loop: str
    """The sizes that it loops over."""
    reduces: bool
    nest: str = ""
    """Its loops after Inductor has merged and ordered them."""
    beside_reduction: bool = False
    """It has been fused into a loop that holds a reduction."""


_INDEX_MISMATCH = ("no shared data", "memory deps did not match")
_LOGGED = {
    "exceeds max fusion": (
        "size limit",
        "Together they exceed Inductor's limit on operations in one kernel (max_fusion_size).",
    ),
    "too_many_reads_and_writes": (
        "size limit",
        "Together they use more buffers than max_fusion_unique_io_buffers allows.",
    ),
    "peak memory": ("peak memory", "Fusing them would keep more tensors alive at once."),
    "intermediate nodes": (
        "work in between",
        "Other work needs the first one's result and must finish before the second can start.",
    ),
    "cycle": (
        "work in between",
        "Other work needs the first one's result and must finish before the second can start.",
    ),
    "score_fusion_memory_threshold": ("no shared data", "They share too little data to gain."),
    "explicit disabled": ("disabled", "Fusion is switched off for one of their buffers."),
}


def explain(
    first: Candidate, second: Candidate, access: Access, logged: str | None
) -> tuple[str, str]:
    """A short cause to group by, and a sentence. `access` is how the second reads the first."""
    if first.kind == second.kind == "extern":
        return "library call", f"{first.op} and {second.op} are both calls into a library."
    if first.kind == "extern":
        return (
            "library call",
            f"{first.op} is a call into a library, so nothing can be added to it.",
        )
    if second.kind == "extern":
        return "library call", (
            f"{second.op} is a call into a library, which needs its complete inputs in memory."
        )
    if first.device != second.device:
        return "devices", f"One runs on {first.device} and the other on {second.device}."
    if "template" in (first.kind, second.kind):
        op = first.op if first.kind == "template" else second.op
        return "template", (
            f"{op} comes from a template, which can only fuse elementwise work on its result."
        )
    for text, answer in _LOGGED.items():
        if logged and text in logged:
            return answer
    if access == "none":
        return "no shared data", "Neither needs the other's result, so fusing would save little."
    if access == "joined":
        return "concatenation", (
            f"{first.op} writes one part of a concatenation, which {second.op} reads as a whole."
        )
    if access == "overwrites":
        return (
            "in place",
            f"{second.op} writes into the result in place, so that must be complete first.",
        )
    if access == "indirect":
        return "indexing", (
            f"{second.op} picks elements by an index tensor, so all of its input must exist first."
        )
    if first.reduces:
        return "reduction", (
            f"{first.op} is a reduction over {first.loop} that must finish before "
            f"{second.op}, which loops over {second.loop}, can use its result."
        )
    if access == "part":
        return "indexing", f"{second.op} reads only a slice of the result, at other positions."
    if access == "repeated":
        return "shapes", (
            f"{second.op} loops over {second.loop} and reads each element of the "
            f"{first.loop} result several times (a broadcast)."
        )
    if logged in _INDEX_MISMATCH and second.reduces:
        return "reduction", (
            f"{second.op} reduces the result along another dimension than it is written in."
        )
    if logged in _INDEX_MISMATCH:
        return "indexing", (
            f"{second.op} reads the result in another order than it is written "
            "(as after a transpose, flip or shift)."
        )
    if first.loop != second.loop:
        return "shapes", f"Their loops differ: {first.loop} and {second.loop}."
    if logged:
        return "other", f"Inductor says: {logged}."
    if joined := next((side for side in (first, second) if side.beside_reduction), None):
        return "reduction", (
            f"{joined.op} already shares a loop with a reduction, which the other cannot join."
        )
    if first.nest != second.nest:
        return "shapes", (
            f"Their sizes agree, but their inputs split the loops differently: {first.nest} "
            f"and {second.nest}."
        )
    return "unknown", "Inductor gave no reason, and their shapes and order show none."
