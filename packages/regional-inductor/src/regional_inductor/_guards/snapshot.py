"""A shorter check for one block, which notices changes to it instead of examining it again.

Most guards are about the block, its classes and their globals. Once they have passed, they hold for
as long as the same objects stand in the same places. A module's dict has a version for that, and
other places are compared by identity. Guards on tensors and on the call's arguments always run.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable, Collection
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from .check import Call, Check, Test, define_check
from .describe import PLAIN
from .facts import version_of
from .program import Step

# Objects of these classes cannot be given another.
_FIXED_CLASS = {*PLAIN, dict, list, tuple, set, FunctionType}


class BlockChecks:
    """Checks one block's calls against variants. Those that keep passing get a snapshot."""

    # Taking one costs about 30 full checks, and a block that has changed may do so in every call.
    _FIRST, _LATER = 3, 100

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._snapshots: dict[Any, Callable[[Call], bool | None]] = {}
        self._passes: Counter[Any] = Counter()
        self._needed = self._FIRST

    def accepts(self, variant: Any, call: Call) -> bool:
        if (quick := self._snapshots.get(variant)) and call["block"] is self._module:
            if (verdict := quick(call)) is not None:
                return verdict
            # The others go too, since they would keep alive what was replaced.
            self._snapshots, self._passes, self._needed = {}, Counter(), self._LATER
        if not variant.accepts(call):
            return False
        if variant.check and call["block"] is self._module:
            self._passes[variant] += 1
            if self._passes[variant] >= self._needed:
                self._snapshots[variant] = snapshot(variant.check, call)
        return True

    def keep_only(self, variants: Collection[Any]) -> None:
        for gone in self._passes.keys() - set(variants):
            del self._passes[gone]
            self._snapshots.pop(gone, None)


def snapshot(check: Check, call: Call) -> Callable[[Call], bool | None]:
    """`check.accepts` for the block of `call`, which has passed. It gives None after a change."""
    values = check.values(call)
    known: dict[str, Any] = {}  # The steps whose values are as they are now, if no change is seen.
    watched: dict[int, dict[str, Any]] = {}
    empty: list[Any] = []
    unchanged: list[str] = []
    others: list[Step | Test] = []

    def follows(step: Step) -> bool:
        """Whether the value follows from the step's inputs, and from what is watched."""
        match step.node:
            case ast.Attribute(ast.Name(parent), name):
                owner = known[parent]
                if _is_in_own_dict(owner, name):
                    if id(vars(owner)) not in watched:
                        watched[id(vars(owner))] = known[f"{parent}_dict"] = vars(owner)
                        unchanged.append(f"{parent}.__dict__ is {parent}_dict")
                    return True
                if name == "__dict__" and isinstance(owner, type):
                    return True
                return name == "__closure__" and type(owner) is FunctionType
            case ast.Subscript(ast.Name(parent), ast.Constant()):
                return type(known.get(parent)) is tuple
            case ast.Compare(ast.Name(), [ast.Is()], [ast.Name()]):
                return True
            case ast.Compare(ast.Constant(), [ast.In()], [ast.Name(parent)]):
                return id(known[parent]) in watched
            case ast.Call(ast.Name("type"), [ast.Name(parent)]):
                return type(known[parent]) in _FIXED_CLASS
            case ast.Call(ast.Name("len"), [ast.Name(parent)]):
                if type(known[parent]).__name__ in ("dict", "OrderedDict") and not known[parent]:
                    empty.append(known[parent])
                    return True
                return type(known[parent]) is tuple
        return False

    for line in check.lines:
        if isinstance(line, Test):
            if not (line.guard and line.value in known and _is_settled(line, known[line.value])):
                others.append(line)
            continue
        value = values[line.name]
        is_root = line.text in ("L['block']", "L['function']") or line.text.startswith("G[")
        if isinstance(value, Tensor) or not (
            is_root or (line.inputs and line.inputs <= known.keys())
        ):
            others.append(line)
        elif not is_root and follows(line):
            known[line.name] = value
        elif is_root or _is_lookup(line, value, known):
            known[line.name] = value
            unchanged.append(f"{line.text} is {line.name}")
        else:
            others.append(line)

    dicts = list(watched.values())
    watching = {"dicts": dicts, "versions": list(map(version_of, dicts)), "empty": empty}
    quick = ["list(map(version_of, dicts)) == versions", "not any(empty)"]
    first = ["try:", f" if not ({' and '.join(quick + unchanged)}): return None"]
    namespace = {**check.namespace, **known, **watching, "version_of": version_of}
    return define_check([*first, "except Exception: return None", *others], namespace)


def _is_in_own_dict(owner: Any, name: str) -> bool:
    kind = type(owner)
    if not issubclass(kind, nn.Module) or kind.__getattribute__ is not object.__getattribute__:
        return False
    return name == "__dict__" or (name in vars(owner) and not hasattr(kind, name))


def _is_lookup(step: Step, value: Any, known: dict[str, Any]) -> bool:
    """Whether the step gives an object that exists already, and so the same one next time."""
    match step.node:
        case ast.Attribute(ast.Name(parent), name):
            return getattr(known[parent], name) is value
        case ast.Subscript(ast.Name(parent), ast.Constant(key)):
            return known[parent][key] is value
        case ast.Call(ast.Name("type")):
            return True
    return False


def _is_settled(test: Test, value: Any) -> bool:
    """Whether the same object must pass the test again."""
    return bool(test.guard and test.guard.by_identity) or type(value) in PLAIN
