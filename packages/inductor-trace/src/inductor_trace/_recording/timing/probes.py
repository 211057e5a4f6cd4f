"""Put `with probe(n):` around the kernel calls of a loaded Python wrapper, and take it out again.

Only the code objects in memory change. The wrapper's file and Inductor's caches stay as they are,
and unlike `sys.settrace` this works with debuggers and coverage tools.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

_PROBE = "_inductor_trace_probe"


def add_probes(
    namespace: dict[str, Any], source: str, lines: Mapping[int, int], probe: Callable[[int], Any]
) -> Callable[[], None]:
    """`lines` maps a line of `source` to its call's number. Returns what undoes the change."""
    file = namespace["__file__"]
    tree = ast.fix_missing_locations(_Inserter(lines).visit(ast.parse(source)))
    probed = {
        (code.co_qualname, code.co_firstlineno): code
        for code in _nested(compile(tree, file, "exec", dont_inherit=True))
        if _PROBE in code.co_names
    }
    namespace[_PROBE] = probe
    originals = {}
    for function in _functions(namespace):
        code = function.__code__
        if (
            _PROBE not in code.co_names
            and (key := (code.co_qualname, code.co_firstlineno)) in probed
        ):
            originals[function] = code
            function.__code__ = probed[key]

    def remove() -> None:
        for function, code in originals.items():
            function.__code__ = code

    return remove


class _Inserter(ast.NodeTransformer):
    def __init__(self, lines: Mapping[int, int]) -> None:
        self._lines = dict(lines)

    def _wrap(self, node: ast.stmt) -> ast.stmt:
        if node.lineno not in self._lines:
            return node
        number = ast.Constant(self._lines.pop(node.lineno))
        probe = ast.withitem(ast.Call(ast.Name(_PROBE, ast.Load()), [number], []))
        return ast.copy_location(ast.With([probe], [node]), node)

    visit_Expr = visit_Assign = _wrap


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _functions(namespace: dict[str, Any]) -> Iterator[FunctionType]:
    for value in list(namespace.values()):
        for member in vars(value).values() if isinstance(value, type) else [value]:
            if isinstance(member, FunctionType) and member.__globals__ is namespace:
                yield member
