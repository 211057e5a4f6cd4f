"""The data of one graph, which Inductor's cache also keeps, and the files made from it."""

from __future__ import annotations

import json
import zlib
from collections.abc import Set
from pathlib import PurePath

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from .layout import PRE_GRAD
from .model import CALLER, Frame, Gap, Graph, Origin, Source
from .storage import encode

PROVENANCE_FILE = "inductor_provenance_tracking_node_mappings.json"


class Cost(Struct, frozen=True):
    """A call's bytes and FLOPs, as Python expressions in the graph's symbolic sizes."""

    bytes: str | None
    flops: str | None


class GraphData(Struct):
    graph: Graph
    texts: dict[str, str] = {}
    """By file name."""
    gaps: list[Gap] = []
    costs: list[Cost] = []
    symbols: dict[str, tuple[int, int | None]] = {}
    """Where a run's value of each symbolic size is: an input's index, and its dimension if any."""
    range_prefix: str | None = None
    """Set if the calls are in C++ code, inside profiler ranges with names that start so."""

    def pack(self) -> bytes:
        return zlib.compress(encode(self), 1)

    @staticmethod
    def unpack(packed: bytes) -> GraphData:
        return msgspec.json.decode(zlib.decompress(packed), type=GraphData)


def with_caller(graph: Graph, variable: str | None, caller: Frame) -> Graph:
    """Add what a cached graph cannot know: the line that called it, and where module paths start.

    Paths then start inside `variable`, as those of `named_modules()` do.
    """

    def path(module: str) -> str:
        return "" if module == variable else module.removeprefix(f"{variable}.")

    def inside(module: str | None) -> str | None:
        return module if variable is None else path(module or "")

    def source(old: Source) -> Source:
        place = old if old.file else caller
        return replace(old, file=place.file, line=place.line, module=inside(old.module))

    def origin(old: Origin) -> Origin:
        stack = (caller,) if old.stack == (CALLER,) else old.stack
        return replace(old, stack=stack, module=inside(old.module))

    def maybe(old: Source | None) -> Source | None:
        return source(old) if old else None

    def shares(modules: dict[str, float]) -> dict[str, float]:
        merged: dict[str, float] = {}
        for module, share in modules.items():
            merged[path(module)] = merged.get(path(module), 0.0) + share
        return merged

    return replace(
        graph,
        calls=tuple(
            replace(call, sources=tuple(map(source, call.sources)), modules=shares(call.modules))
            for call in graph.calls
        ),
        unfused=tuple(
            replace(u, first_source=maybe(u.first_source), second_source=maybe(u.second_source))
            for u in graph.unfused
        ),
        autotuning=tuple(replace(item, source=maybe(item.source)) for item in graph.autotuning),
        steps=tuple(replace(step, source=maybe(step.source)) for step in graph.steps),
        origins=tuple(map(origin, graph.origins)),
    )


def artifact_files(
    graph: Graph, data: GraphData, pre_grad_graph: str | None, skip: Set[str] = frozenset()
) -> dict[str, str | bytes]:
    texts = {**data.texts, PRE_GRAD: pre_grad_graph}
    files: dict[str, str | bytes] = {
        name: text for name, text in texts.items() if text and PurePath(name).stem not in skip
    }
    if "provenance" not in skip and graph.nodes:
        files[PROVENANCE_FILE] = json.dumps(_provenance(graph))
    if graph.autotuning:
        files["autotuning.json"] = msgspec.json.format(encode(graph.autotuning))
    return files


def _provenance(graph: Graph) -> dict[str, object]:
    """The maps under torch's own keys. A call is `kernel:n`, counted from 1 in the code's order."""
    post_to_pre = {
        node.name: names
        for node in graph.nodes
        if (names := tuple(n for index in node.origins for n in graph.origins[index].pre_grad))
    }
    call_to_post = {f"{call.kernel}:{n}": call.nodes for n, call in enumerate(graph.calls, 1)}
    return {
        "preToPost": _inverse(post_to_pre),
        "postToPre": post_to_pre,
        "cppCodeToPost": call_to_post,
        "postToCppCode": _inverse(call_to_post),
        "version": 2.0,
    }


def _inverse(mapping: dict[str, tuple[str, ...]]) -> dict[str, list[str]]:
    inverse: dict[str, list[str]] = {}
    for key, values in mapping.items():
        for value in values:
            inverse.setdefault(value, []).append(key)
    return inverse
