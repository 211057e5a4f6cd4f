"""The cases, read from their source: listing them needs no torch, and each can be printed whole.

A case is a function of `compile` and `rand` in `cases/`. It is run once with a `compile` that does
nothing and once with the backend, and what the two runs return must be the same. A mismatch under a
key that starts with "ideally" is a warning. The docstring is the likely cause of a mismatch.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .._common.text import search_words

# The files in `cases/`, in the order that they run. `modes` is first, because a backend may change
# one of torch's global settings only once, and a later case would not see that.
MODULES = ("modes", "values", "training", "memory", "special")

_DRIVER = """\
for how in ("eager", "compiled"):
    def compile(function, fullgraph=True, **settings):
        if how == "eager":
            return function
        return torch.compile(function, backend=backend, fullgraph=fullgraph, **settings)

    def rand(*size, requires_grad=False, **options):
        values = torch.randn(*size, generator=generator, **options)
        return values.to({device!r}).requires_grad_(requires_grad)

    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(1)
    print(how, {call})
"""


@dataclass(frozen=True)
class Case:
    module: str
    function: str
    behaviour: str
    cause: str
    source: str
    """The function, after what it uses of its module."""

    @property
    def name(self) -> str:
        return f"{self.behaviour}.{self.function}"

    def program(self, loading: str, device: str, key: str | None) -> str:
        """`loading` is code that sets `backend`; `key` is the observation to print."""
        call = f"{self.function}(compile, rand)" + ("" if key is None else f"[{key!r}]")
        head = "from __future__ import annotations\n"
        return f"{head}{self.source}\n\n\n{loading}\n{_DRIVER.format(device=device, call=call)}"


@cache
def cases() -> tuple[Case, ...]:
    folder = Path(__file__).parent / "cases"
    return tuple(case for module in MODULES for case in _read(folder / f"{module}.py"))


def select(words: str | None) -> list[Case]:
    """The cases whose names contain one of `words`, which commas or `or` separate."""
    wanted = search_words(words)
    for word in wanted:
        if not any(word in case.name for case in cases()):
            known = ", ".join(dict.fromkeys(case.behaviour for case in cases()))
            raise ValueError(f"no check has {word!r} in its name; the behaviours are {known}")
    return [case for case in cases() if any(word in case.name for word in wanted)]


def _read(file: Path) -> Iterator[Case]:
    text = file.read_text("utf-8")
    lines, body = text.split("\n"), ast.parse(text).body

    def source(statement: ast.stmt, decorated: bool) -> str:
        marks = getattr(statement, "decorator_list", []) if decorated else []
        first = min(part.lineno for part in (statement, *marks))
        return "\n".join(lines[first - 1 : statement.end_lineno])

    shared = [s for s in body[1:] if not _behaviour(s) and not _is_for_the_checker(s)]
    for case in body:
        if (behaviour := _behaviour(case)) and isinstance(case, ast.FunctionDef):
            needed = _needed(case, shared)
            imports = [
                source(s, True) for s in needed if isinstance(s, ast.Import | ast.ImportFrom)
            ]
            others = [source(s, True) for s in needed[len(imports) :]]
            head = "\n".join(dict.fromkeys(["import torch", *imports]))
            whole = "\n\n\n".join([head, *others, source(case, False)])
            cause = " ".join((ast.get_docstring(case) or "").split())
            yield Case(file.stem, case.name, behaviour, cause, whole)


def _behaviour(statement: ast.stmt) -> str | None:
    for mark in getattr(statement, "decorator_list", ()):
        if isinstance(mark, ast.Call) and ast.unparse(mark.func) == "case":
            return str(ast.literal_eval(mark.args[0]))
    return None


def _is_for_the_checker(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and bool(
        statement.level or statement.module == "__future__"
    )


def _needed(case: ast.FunctionDef, shared: list[ast.stmt]) -> list[ast.stmt]:
    """The statements that define, or register something on, a name that the case reaches."""

    def names(statement: ast.stmt) -> set[str]:
        return {part.id for part in ast.walk(statement) if isinstance(part, ast.Name)}

    def subject(statement: ast.stmt) -> set[str]:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            return {alias.asname or alias.name for alias in statement.names}
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            return {statement.name}
        return {re.split(r"\W", ast.unparse(statement))[0]}

    reached = set().union(*map(names, case.body))
    while True:
        needed = [statement for statement in shared if subject(statement) & reached]
        if (wider := reached.union(*map(names, needed))) == reached:
            return needed
        reached = wider
