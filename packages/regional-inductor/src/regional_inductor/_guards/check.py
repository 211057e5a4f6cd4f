"""Checks a call against guards, and says why it fails."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice
from types import FunctionType
from typing import Any

from . import facts
from .describe import NotPortableError, describe
from .program import Program, Step, define

# What a block is called with: `function`, `block`, `args` and `kwargs`. Expressions call it `L`.
Call = dict[str, Any]


@dataclass(frozen=True)
class Guard:
    """The expression must give `expected` itself, or an equal value of the same type."""

    expression: str
    expected: Any
    by_identity: bool = False

    def allows(self, value: Any) -> bool:
        if value is self.expected or self.by_identity:
            return value is self.expected
        return type(value) is type(self.expected) and bool(value == self.expected)


@dataclass(frozen=True, order=True)
class Mismatch:
    """The first guard that a call fails. The further it came, the more likely this is the cause."""

    progress: int
    reason: str


@dataclass(frozen=True)
class Test:
    """A line that refuses the call if `fails`. A guard's test names the value that it judges."""

    fails: str
    value: str = ""
    guard: Guard | None = None

    def __str__(self) -> str:
        return f"if {self.fails}: return False"


class Check:
    """`accepts(call)` says whether all guards hold. They must hold for `example`."""

    def __init__(
        self,
        guards: Sequence[Guard],
        namespace: Mapping[str, Any],
        example: Call,
        program: Program | None = None,
    ) -> None:
        self.guards = guards
        self.namespace = dict(namespace)
        self.program = program or Program(guard.expression for guard in guards)
        self.lines = list(self._lines(example))
        self.accepts: Callable[[Call], bool] = define_check(self.lines, self.namespace)

    def _lines(self, example: Call) -> Iterator[Step | Test]:
        tensors: list[Any] = []
        parts = zip(self.guards, self.program.parts, strict=True)
        for number, (guard, (steps, value)) in enumerate(parts):
            if guard.expression.startswith("tensor("):
                yield from steps[:-1]
                tensors.append(steps[-1].node)
            elif guard.expression.startswith("distinct("):
                # This follows the guards on single tensors. One call of C++ stands for them all.
                names = [node.args[0].id for node in tensors]
                patterns = [list(map(ast.literal_eval, node.args[1:])) for node in tensors]
                values = self.values(example, until=number)
                check = facts.tensor_check([values[name] for name in names], patterns)
                self.namespace["check_tensors"] = check
                yield Test(f"not check_tensors({', '.join(names)})")
            else:
                yield from steps
                self.namespace |= {f"k{number}": guard.expected, f"t{number}": type(guard.expected)}
                yield Test(_fails(guard, value, number), value, guard)

    def values(self, call: Call, until: int | None = None) -> dict[str, Any]:
        """The value of each step, for a call that passes."""
        reader: Any = self.program.read(self.namespace, call)
        for _ in islice(reader, until or len(self.guards)):
            pass
        return dict(reader.gi_frame.f_locals)

    def mismatch(self, call: Call) -> Mismatch:
        values = self.program.read(self.namespace, call)
        for number, guard in enumerate(self.guards):
            value = next_value(values)
            if not guard.allows(value):
                return Mismatch(number, explain(guard.expression, value, shown(guard.expected)))
        return Mismatch(len(self.guards), "the state of torch's dispatcher differs")


def define_check(lines: Iterable[object], namespace: Mapping[str, Any]) -> Callable[[Call], Any]:
    body = ["try:", *(f" {line}" for line in lines), " return True"]
    # Python tunes a function's code to its globals, so each needs its own copy.
    code = define((*body, "except Exception: return False")).replace()
    return FunctionType(code, dict(namespace))


def _fails(guard: Guard, value: str, number: int) -> str:
    if guard.by_identity or guard.expected is None or type(guard.expected) is bool:
        return f"{value} is not k{number}"
    return f"{value} is not k{number} and not (type({value}) is t{number} and {value} == k{number})"


class _Missing:
    def __repr__(self) -> str:
        return "missing"


def next_value(values: Iterator[Any]) -> Any:
    try:
        return next(values)
    except Exception:
        return _Missing()


def shown(value: Any) -> str:
    try:
        return describe(value)
    except NotPortableError:
        return repr(value) if isinstance(value, _Missing) else f"a {type(value).__qualname__}"


OTHER_OBJECTS = "the block's objects are other ones, which `is` or a key of a dict may tell"


def explain(expression: str, value: Any, expected: str) -> str:
    """A failed guard in the user's terms."""
    if expression.startswith("same("):
        return OTHER_OBJECTS
    if expression.startswith("distinct("):
        return "two of the block's tensors are the same one"
    if expression.startswith("changed_state("):
        return f"torch's global state differs in {value}".strip()
    if expression.startswith("bool("):
        return f"{in_users_terms(expression[5:-1])} does not hold"
    subject = in_users_terms(re.sub(r"^tensor\((.*), \([^()]*\), \([^()]*\)\)$", r"\1", expression))
    if expression.startswith("tensor(") and type(value) is str:
        for now, before in zip(value.split("; "), expected.strip("'\"").split("; "), strict=False):
            if now != before:
                return f"{subject} has {now}, not {before.partition(' ')[2]}"
    found = shown(value)
    return f"{subject} is {found:.200}, not {'another' if found == expected else expected:.200}"


def in_users_terms(text: str) -> str:
    text = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", text)
    text = re.sub(r"L\['kwargs'\]\['(\w+)'\]", r"\1", text)
    text = re.sub(r"G\['__import_(\w+)'\]", lambda found: found[1].replace("_dot_", "."), text)
    return re.sub(r"L\['(\w+)'\]", r"\1", text)


def same(objects: Iterable[Any]) -> list[int]:
    """For each object, the first place at which it stands."""
    first: dict[int, int] = {}
    return list(map(first.setdefault, map(id, objects), count()))
