"""Find kernel calls in Inductor's wrapper code.

While the wrapper is generated, a marker comment goes before each call. The markers are taken out
again before the code is built, so it is byte for byte the same as without tracing.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..._parsing.kernel_calls import likely_kernel

_TAG = "inductor-trace call"
_MARKER = re.compile(rf"\s*(?:#|//) {_TAG} (\d+)")
_CALLEE = re.compile(r"([A-Za-z_][\w.]*)\(")


@dataclass(frozen=True)
class Site:
    line: int
    """Counted from 1, in the code without markers."""
    kernel: str


def marker(comment: str, number: int) -> str:
    return f"{comment} {_TAG} {number}"


def strip_markers(code: str) -> tuple[list[str], dict[int, int], list[int]]:
    """The other lines, the index of the line after each marker, and the markers' line numbers."""
    kept: list[str] = []
    starts: dict[int, int] = {}
    removed = []
    for number, line in enumerate(code.split("\n"), 1):
        if _TAG in line and (match := _MARKER.fullmatch(line)):
            starts[int(match[1])] = len(kept)
            removed.append(number)
        else:
            kept.append(line)
    return kept, starts, removed


def find_sites(
    lines: Sequence[str], starts: Mapping[int, int], names: Mapping[int, Sequence[str]]
) -> dict[int, Site]:
    """The call after each marker. `names` has what it may be called, its operator's name first."""
    order = sorted(starts, key=starts.__getitem__)
    ends = [*(starts[number] for number in order[1:]), len(lines)]
    sites = {}
    for number, end in zip(order, ends, strict=False):
        if site := _find(lines, range(starts[number], end), names[number]):
            sites[number] = site
    return sites


def _find(lines: Sequence[str], span: range, names: Sequence[str]) -> Site | None:
    guess = None
    for index in span:
        if lines[index].lstrip().startswith(("#", "//")):
            continue
        for callee in _CALLEE.findall(lines[index]):
            kernel = callee.removesuffix(".run").removeprefix("kernels.")
            for name in (kernel, kernel.removeprefix("call_")):
                if name in names:
                    return Site(index + 1, name)
            if guess is None and (likely := likely_kernel(callee, names[0] if names else None)):
                guess = Site(index + 1, likely)
    return guess
