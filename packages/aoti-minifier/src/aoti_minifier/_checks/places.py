"""From files and lines to the user's functions."""

from __future__ import annotations

import inspect
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

from torch import fx

from .._case.watching import Place, shared_place
from .._common.frames import Frame, parse_frames, user_frames
from .._torch.control_flow import with_bodies
from .._torch.from_fx import source_line


def code_place(code: CodeType) -> Place:
    return Place(code.co_filename, code.co_qualname, code.co_firstlineno)


def frame_place(code: CodeType, variables: dict[str, Any]) -> Place:
    """Torch compiles its own modules through a frame that only calls them."""
    if not user_frames([Frame(code.co_filename, 0)]):
        for value in filter(callable, variables.values()):
            return callable_place(value)
    return code_place(code)


def callable_place(function: Any) -> Place:
    """A module's place is that of its `forward`."""
    function = getattr(function, "__wrapped__", function)
    owner = getattr(function, "__self__", None)
    if function is not owner and getattr(function, "__name__", "").endswith("_call_impl"):
        function = owner
    if code := getattr(getattr(function, "forward", function), "__code__", None):
        return code_place(code)
    return Place("", getattr(function, "__name__", type(function).__name__))


def graph_place(module: fx.GraphModule, default: Place) -> Place:
    return shared_place(filter(None, stacks(module).values())) or default


def stacks(module: fx.GraphModule) -> dict[str, list[Place]]:
    graphs = [inner.graph for inner in with_bodies(module)]
    calls = (node for graph in graphs for node in graph.nodes if node.op.startswith("call"))
    traces = dict.fromkeys(node.meta.get("stack_trace") or "" for node in calls)
    return {source_line(t): [*map(_frame_place, user_frames(parse_frames(t)))] for t in traces}


def _frame_place(frame: Frame) -> Place:
    around = [
        code
        for code in _functions(frame.file)
        if code.co_name == frame.function and frame.line in {at for *_, at in code.co_lines()}
    ]
    return code_place(around[-1]) if around else Place(frame.file, frame.function, frame.line)


@lru_cache(maxsize=64)
def _functions(file: str) -> list[CodeType]:
    def inside(code: CodeType) -> Iterator[CodeType]:
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield constant
                yield from inside(constant)

    try:
        return list(inside(compile("".join(linecache.getlines(file)), file, "exec")))
    except (SyntaxError, ValueError):  # a cell of a notebook
        return []


def source_of(place: Place) -> str:
    lines = linecache.getlines(place.file)[place.line - 1 :]
    return "".join(inspect.getblock(lines)) if lines else ""
