"""The names that each line of a function's bytecode mentions."""

from __future__ import annotations

import dis
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

_BY_NAME = {"getattr", "hasattr", "setattr", "delattr", "attrgetter", "__getattribute__"}
_STRING_METHODS = {"str", *(name for name in dir(str) if not name.startswith("_"))}
_ALL_AT_ONCE = {"vars", "globals", "dir", "__dict__"}


@dataclass
class Line:
    globals: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    methods: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    builds_string: bool = False
    matches_class: bool = False

    @property
    def looks_up_names(self) -> bool:
        """Whether it may use an attribute whose name is a value."""
        return self.matches_class or bool(
            (self.globals | self.attributes) & (_BY_NAME | _ALL_AT_ONCE)
        )

    @property
    def computes_names(self) -> bool:
        """Whether that value may be in no variable, constant or attribute."""
        return (
            self.builds_string
            or self.matches_class
            or bool((self.globals | self.attributes) & _ALL_AT_ONCE)
        )


@lru_cache(maxsize=4096)
def lines_of(code: CodeType) -> dict[int | None, Line]:
    lines: dict[int | None, Line] = defaultdict(Line)
    instructions = [step for step in dis.get_instructions(code) if step.positions]
    for step in instructions:
        kind, name = step.opname, step.argval
        line = lines[step.positions.lineno]  # type: ignore[union-attr]
        if kind == "IMPORT_NAME":
            line.imports.add(name)
        elif step.opcode in dis.hasname:
            (line.globals if kind.endswith(("GLOBAL", "NAME")) else line.attributes).add(name)
        elif step.opcode in dis.haslocal or step.opcode in dis.hasfree:
            line.variables.update(name if isinstance(name, tuple) else [name])
        elif kind == "LOAD_CONST" and isinstance(name, str):
            line.strings.add(name)
        elif kind == "LOAD_CONST" and isinstance(name, tuple):
            line.strings.update(item for item in name if isinstance(item, str))
        if kind == "LOAD_METHOD" or (kind == "LOAD_ATTR" and "NULL|self" in step.argrepr):
            line.methods.add(name)
        line.matches_class |= kind == "MATCH_CLASS"
        is_method = step.opcode in dis.hasname and name in _STRING_METHODS
        line.builds_string |= is_method or kind.startswith(("FORMAT", "BINARY"))
    _join_wrapped_calls(lines, instructions)
    return lines


def _join_wrapped_calls(lines: dict[int | None, Line], instructions: list[dis.Instruction]) -> None:
    """The arguments of a `getattr` may stand on the lines below it."""
    for step in instructions:
        first, last = step.positions[:2]  # type: ignore[index]
        if step.opname == "CALL" and first and last and lines[first].globals & _BY_NAME:
            for below in (lines[number] for number in range(first + 1, last + 1)):
                lines[first].variables |= below.variables
                lines[first].strings |= below.strings
                lines[first].globals |= below.globals
                lines[first].attributes |= below.attributes
                lines[first].builds_string |= below.builds_string
