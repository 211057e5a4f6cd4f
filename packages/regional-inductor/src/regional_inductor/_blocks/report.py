"""What was compiled for a model, and which calls ran it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .._common.text import counted
from .block import Block
from .group import CompileReport, Group


@dataclass(frozen=True)
class GroupReport:
    """Blocks of one structure. `fallbacks` counts by reason the calls that ran no single graph."""

    name: str
    members: tuple[str, ...]
    compiles: tuple[CompileReport, ...]
    compiled_calls: int
    fallbacks: Mapping[str, Mapping[str, int]]
    loaded: int = 0
    pending: tuple[str, ...] = ()

    @property
    def fallback_calls(self) -> int:
        return sum(sum(members.values()) for members in self.fallbacks.values())

    def __str__(self) -> str:
        seconds = sum(compile.seconds for compile in self.compiles)
        calls = self.compiled_calls + self.fallback_calls
        lines = [
            f"{self.name} x{len(self.members)}: {_ranges(self.members)}",
            *([f"  {counted(self.loaded, 'graph')} loaded"] if self.loaded else []),
            f"  {counted(len(self.compiles), 'compile')} in {seconds:.1f} s",
            *(f"    {c.seconds:5.1f} s  {c.cause}" for c in self.compiles),
            *(f"    pending  {cause}" for cause in self.pending),
            f"  {self.compiled_calls} of {counted(calls, 'call')} ran compiled",
        ]
        for reason, members in self.fallbacks.items():
            count = counted(sum(members.values()), "call")
            lines.append(f"    {count} of {_ranges(list(members))}: {reason}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Report:
    """A snapshot of a model's groups. Print it, or read its fields."""

    groups: tuple[GroupReport, ...]

    def __str__(self) -> str:
        return "\n".join(map(str, self.groups))


def build_report(groups: Mapping[Group, Mapping[str, Block]]) -> Report:
    return Report(tuple(itertools.starmap(_group_report, groups.items())))


def _group_report(group: Group, members: Mapping[str, Block]) -> GroupReport:
    pending = next(iter(members.values())).pending
    if pending:
        pending.collect()
    fallbacks: dict[str, dict[str, int]] = {}
    for path, block in members.items():
        for reason, count in block.fallbacks.items():
            fallbacks.setdefault(reason, {})[path] = count
    return GroupReport(
        name=group.name,
        members=tuple(members),
        compiles=tuple(group.compilations),
        compiled_calls=sum(block.compiled_calls for block in members.values()),
        fallbacks=fallbacks,
        loaded=group.loaded,
        pending=tuple(cause for _, cause in pending.jobs) if pending else (),
    )


def _ranges(paths: Sequence[str]) -> str:
    """`layers.0`, `layers.1` and `layers.2` as `layers.0-2`."""
    runs: list[tuple[str, int, int] | str] = []
    for path in paths:
        name = path.rpartition(".")[2]
        prefix = path.removesuffix(name)
        last = runs[-1] if runs else ""
        if not name.isdecimal():
            runs.append(path or "the whole model")
        elif isinstance(last, tuple) and (last[0], last[2] + 1) == (prefix, int(name)):
            runs[-1] = prefix, last[1], int(name)
        else:
            runs.append((prefix, int(name), int(name)))
    return ", ".join(
        run if isinstance(run, str) else f"{run[0]}{run[1]}" + f"-{run[2]}" * (run[2] > run[1])
        for run in runs
    )
