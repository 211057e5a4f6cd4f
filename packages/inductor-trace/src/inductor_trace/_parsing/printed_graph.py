"""Read an FX graph as `print_readable` writes it. Nothing in the text is run."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from .._format.model import Frame
from .stacks import function_name

_CLASS = re.compile(r"class (.+?)\(")
_PARAMETER = re.compile(r'(\w+)(?:: ?"([^"]*)"|: ?[\w.\[\]]+)?(?:, |\)|$)')
_STATEMENT = re.compile(r'(\w+)(?:: ?"([^"]*)"|: ?[\w.\[\]]+)? = (.*)')
_PLACE = re.compile(r"# (?:.*? )?File: (.+?):(\d+) in (.+?), code: ?(.*)")
_FREED = re.compile(r"; +(?:\w+ = )+None$")


@dataclass(frozen=True)
class Statement:
    name: str
    annotation: str = ""
    """Such as `f32[4, 8][8, 1]cpu` or `Sym(s0)`."""
    expression: str = ""
    """Empty for an input."""
    frame: Frame | None = None
    code: str = ""
    """The text of the line that `frame` names."""


@dataclass
class PrintedGraph:
    path: str
    """Empty for the outermost graph; for a subgraph, its attribute's dotted name."""
    statements: list[Statement] = field(default_factory=list)
    result: str = "()"


def parse(text: str) -> list[PrintedGraph]:
    graphs: list[PrintedGraph] = []
    scopes: list[str] = []
    frame, code, in_signature = None, "", False
    for raw in text.split("\n"):
        line = raw.strip()
        if match := _CLASS.match(line):
            scopes[(len(raw) - len(raw.lstrip())) // 4 :] = [match[1]]
            graphs.append(PrintedGraph(".".join(scopes[1:])))
            frame, code = None, ""
        elif not graphs or not line:
            continue
        elif in_signature or line.startswith("def forward("):
            # A long signature has one parameter a line, each with a comment.
            line = line.removeprefix("def forward(").partition("  #")[0].rstrip()
            in_signature = not line.endswith(":")
            parameters = _PARAMETER.findall(line.rstrip(",").partition(") ->")[0])
            graphs[-1].statements += [Statement(*p) for p in parameters if p[0] != "self"]
        elif match := _PLACE.match(line):
            frame, code = Frame(match[1], int(match[2][:9]), function_name(match[3])), match[4]
        elif line.startswith("# No stacktrace"):
            frame, code = None, ""
        elif line.startswith("return "):
            graphs[-1].result = line.removeprefix("return ")
        elif match := _STATEMENT.match(line):
            expression = _FREED.sub("", match[3]) if line.endswith("= None") else match[3]
            statement = Statement(match[1], match[2] or "", expression, frame, code)
            graphs[-1].statements.append(statement)
    return graphs
