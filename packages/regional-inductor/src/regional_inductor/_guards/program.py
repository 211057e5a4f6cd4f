"""Turns many expressions into one straight program, in which each part is evaluated once."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any


@dataclass(frozen=True)
class Step:
    """`name = text`. `node` is the same as a tree, whose leaves are constants and earlier names."""

    name: str
    text: str
    node: ast.expr

    def __str__(self) -> str:
        return f"{self.name} = {self.text}"

    @functools.cached_property
    def inputs(self) -> frozenset[str]:
        """The earlier steps that it reads."""
        names = (node.id for node in ast.walk(self.node) if isinstance(node, ast.Name))
        return frozenset(name for name in names if name[0] == "v" and name[1:].isdecimal())


class Program(ast.NodeTransformer):
    """For each expression, the steps that no earlier one has taken, and the name of its value."""

    def __init__(self, expressions: Iterable[str]) -> None:
        self._names: dict[str, str] = {}
        self._new: list[Step] = []
        self.parts: list[tuple[list[Step], str]] = []
        for expression in expressions:
            self._new = []
            value = self._named(self.visit(ast.parse(expression, mode="eval").body))
            self.parts.append((self._new, value.id))

    def visit_Attribute(self, node: ast.Attribute) -> ast.Name:
        node.value = self.visit(node.value)
        return self._named(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.Name:
        node.value, node.slice = self.visit(node.value), self.visit(node.slice)
        return self._named(node)

    def visit_Call(self, node: ast.Call) -> ast.Name:
        if isinstance(node.func, ast.Attribute):  # A method is not worth a step of its own.
            node.func.value = self.visit(node.func.value)
        node.args = [self.visit(argument) for argument in node.args]
        return self._named(node)

    def _named(self, node: ast.expr) -> ast.Name:
        if isinstance(node, ast.Name):
            return node
        text = _text(node)
        if text not in self._names:
            self._names[text] = f"v{len(self._names)}"
            self._new.append(Step(self._names[text], text, node))
        return ast.Name(self._names[text], ast.Load())

    def read(self, namespace: dict[str, Any], call: Any) -> Iterator[Any]:
        """The value of each expression in turn, with `call` as `L`."""
        return FunctionType(self._reader, namespace)(call)  # type: ignore[no-any-return]

    @functools.cached_property
    def _reader(self) -> CodeType:
        lines = ["yield from ()"]
        for steps, value in self.parts:
            lines += [*map(str, steps), f"yield {value}"]
        return define(tuple(lines))


@functools.lru_cache(maxsize=64)
def define(lines: tuple[str, ...]) -> CodeType:
    """The code of a function of `L`."""
    source = "\n ".join(["def guards(L):", *lines])
    constants = compile(source, "<guards of a block>", "exec").co_consts
    return next(constant for constant in constants if isinstance(constant, CodeType))


def _text(node: ast.expr) -> str:
    """`ast.unparse`, with shorter ways for most steps, since loading a file waits for this."""
    match node:
        case ast.Attribute(ast.Name(parent), name):
            return f"{parent}.{name}"
        case ast.Subscript(ast.Name(parent), ast.Constant(str() | int() as key)):
            return f"{parent}[{key!r}]"
    return ast.unparse(node)
