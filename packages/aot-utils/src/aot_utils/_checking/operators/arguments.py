"""More calls of an operator, each with one switch or float changed.

OpInfo leaves many arguments at their defaults, or changes them only where they have no effect. A
backend that ignores such an argument would pass.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ..._torch.opinfo import argument_names
from .recording import Call

_LEFT_ALONE = {
    # These change what the caller promises or what is left open, and not what is computed.
    *("sorted", "stable", "assume_unique", "hermitian", "unsafe", "inplace"),
    *("sparse", "sparse_grad"),
    "training",  # Off, a batch norm that has no statistics crashes eager.
}


def with_changed_arguments(
    calls: Sequence[Call], differ: Callable[[Call, Call], bool]
) -> Iterator[Call]:
    """For each argument, the first changed call whose result `differ`s from the unchanged one's."""
    done = set()
    for call in calls:
        for argument, changed in _changes(call):
            if argument not in done and differ(call, changed):
                done.add(argument)
                yield changed


def _changes(call: Call) -> Iterator[tuple[tuple[str, int | str | None], Call]]:
    tree = ast.parse("\n".join(call.body))
    for node in [node for node in ast.walk(tree) if isinstance(node, ast.Call)]:
        function = ast.unparse(node.func)
        for key, value in (*enumerate(node.args), *((k.arg, k.value) for k in node.keywords)):
            if not (isinstance(value, ast.Constant) and isinstance(value.value, bool | float)):
                continue
            names = argument_names(function, key) if isinstance(key, int) else {key}
            if _LEFT_ALONE.isdisjoint(names):
                # A probability stays one, and a positive number stays positive.
                old = value.value
                value.value = not old if isinstance(old, bool) else old / 2 + 0.2
                yield (function, key), replace(call, body=tuple(ast.unparse(tree).splitlines()))
                value.value = old
