"""The nodes of a printed post-grad graph, and the source line of each."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from .._format.model import Frame, Node, Origin
from .._parsing import operators, printed_graph, source_lines
from .._parsing.printed_graph import Statement

_TARGET = re.compile(r"([\w.]+)\((.*)\)")
_ITEM = re.compile(r"\w+\[\d+\]")
_NAME = re.compile(r"(?<![\w.'])[A-Za-z_]\w*+(?![.(]| = )")
_VALUE = re.compile(r"\w+\[[^\]]*\]")
_SYMBOLS = {"*": "mul", "+": "add", "-": "sub", "//": "floordiv", "/": "truediv", "%": "mod"}


class Nodes:
    def __init__(
        self,
        text: str,
        pre_grad: Mapping[str, Statement],
        to_pre_grad: Mapping[str, Sequence[str]],
        cached: bool,
    ) -> None:
        """`pre_grad` has the statements of Dynamo's graph, by name."""
        self.nodes: dict[str, Node] = {}
        self.users: dict[str, list[str]] = {}
        self.origins: dict[str, Origin | None] = {}
        self.statements: list[Statement] = []
        """Those that name a source line."""
        moved = _places_by_code(pre_grad) if cached else {}
        for graph in printed_graph.parse(text):
            prefix = f"{graph.path}." if graph.path else ""
            for statement in graph.statements:
                name = prefix + statement.name
                if name in self.nodes:
                    continue
                earlier = tuple(to_pre_grad.get(name, ()))
                if statement.frame:
                    now = moved.get((statement.frame.function, statement.code), statement.frame)
                    statement = replace(statement, frame=now)
                    self.statements.append(statement)
                frames = (pre_grad[n].frame for n in earlier if n in pre_grad)
                frame = statement.frame or next(filter(None, frames), None)
                self.origins[name] = Origin((frame,), pre_grad=earlier) if frame else None
                self._add(name, prefix, statement)
        source_lines.infer_missing(
            self.origins,
            list(self.nodes),
            lambda name: self.nodes[name].inputs,
            self.users.__getitem__,
            lambda name: self.nodes[name].op == "input",
        )

    def _add(self, name: str, prefix: str, statement: Statement) -> None:
        op, text = _operator(statement.expression)
        local = list(dict.fromkeys(n for n in _NAME.findall(text) if prefix + n in self.nodes))
        value = _VALUE.match(statement.annotation)
        node = Node(
            name,
            op,
            value[0] if value else "",
            tuple(prefix + n for n in local),
            arguments=operators.arguments(text, local),
        )
        self.nodes[name], self.users[name] = node, []
        for source in node.inputs:
            self.users[source].append(name)
            # An operator with several results is printed without a type.
            if op == "getitem" and not (whole := self.nodes[source]).value:
                self.nodes[source] = Node(
                    source, whole.op, node.value, whole.inputs, arguments=whole.arguments
                )


def _operator(expression: str) -> tuple[str, str]:
    """The operator as a recorded trace names it, and the text that has its arguments."""
    if not expression or expression.startswith("self."):
        return "input", ""
    if _ITEM.fullmatch(expression):
        return "getitem", expression
    if match := _TARGET.fullmatch(expression):
        parts = match[1].split(".")
        is_operator = parts[:2] == ["torch", "ops"] and len(parts) == 5
        return ".".join(parts[2:4]) if is_operator else parts[-1], match[2]
    words = expression.split()
    return _SYMBOLS.get(words[1], words[1]) if len(words) == 3 else "expression", expression


def _places_by_code(pre_grad: Mapping[str, Statement]) -> dict[tuple[str, str], Frame]:
    """A cached graph has the lines of the run that filled the cache; Dynamo's has this run's."""
    places: dict[tuple[str, str], set[Frame]] = {}
    for statement in pre_grad.values():
        if statement.frame and statement.code:
            places.setdefault((statement.frame.function, statement.code), set()).add(
                statement.frame
            )
    return {key: found.pop() for key, found in places.items() if len(found) == 1}
