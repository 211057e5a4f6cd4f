"""Turn Dynamo's messages on graph breaks, recompiles and failures into a reason and a line."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from .._common.frames import user_frame
from .._format.model import Compile, Failure, Frame, GraphBreak, Recompile
from .stacks import stack_in

_HEADLINE = re.compile(r"^(?:Graph Break Reason: )?(.+)\n\s+Explanation: (.+)", re.MULTILINE)
_EMPTY_HINTS = ("Please report an issue", "This graph break is fundamental", "This is likely to be")
_MAX_DETAILS = 20_000

GuardKind = Literal["shape", "mode", "dtype", "constant"]
# The first that matches decides.
_GUARD_KINDS: dict[GuardKind, str] = {
    "shape": r"(size|stride) mismatch",
    "mode": r"GLOBAL_STATE|requires_grad|\.training",
    "dtype": r"dtype mismatch",
    "constant": r" == ",
}


def graph_break(text: str) -> GraphBreak:
    message = text.split("\nTraceback (most recent call last)")[0].removesuffix("NoneType: None\n")
    explanation, _, stack = message.partition("User code traceback:")
    place: tuple[str | None, int | None] = (None, None)
    if frame := user_frame(stack_in(stack)):
        place = frame.file, frame.line
    elif match := re.search(r"in user code at (.+):(\d+)", explanation):
        place = match[1], int(match[2])
    own_part = explanation.split("*** While handling")[0]
    hints = re.findall(r"^\s+Hint: (.+)", own_part, re.MULTILINE)
    return GraphBreak(
        reason=_headline(explanation.partition("Graph Break Reason: ")[2] or explanation),
        file=place[0],
        line=place[1],
        details=explanation.strip()[:_MAX_DETAILS],
        hints=tuple(hint for hint in hints if not hint.startswith(_EMPTY_HINTS)),
    )


def recompile(compile: Compile, guards: Sequence[str], caller: Frame | None) -> Recompile:
    """`guards` has one failure for each earlier compile, the most recently used first."""
    first = guards[0] if guards else "Dynamo gave no reason"
    frame = user_frame(stack_in(first)) or caller
    return Recompile(
        reason=_guard(first),
        file=frame.file if frame else compile.file,
        line=frame.line if frame else compile.line,
        function=compile.function,
        compile_id=compile.id,
        guards=tuple(_guard(guard) for guard in guards),
    )


def failure(compile: Compile, metrics: Mapping[str, Any], blamed: Frame | None) -> Failure:
    message = str(metrics.get("fail_reason") or "")
    place = metrics.get("fail_user_frame_filename"), metrics.get("fail_user_frame_lineno")
    if frame := blamed or user_frame(stack_in(message.partition("from user code:")[2])):
        place = frame.file, frame.line
    elif not place[0]:
        place = compile.file, compile.line
    return Failure(
        reason=_headline(message),
        file=place[0],
        line=place[1],
        error=str(metrics["fail_type"]).removeprefix("<class '").removesuffix("'>").split(".")[-1],
        compile_id=compile.id,
        details=message[:_MAX_DETAILS],
    )


def guard_kind(guard: str) -> GuardKind | None:
    """What a failed guard, as in `Recompile.reason`, was about."""
    return next((kind for kind, pattern in _GUARD_KINDS.items() if re.search(pattern, guard)), None)


def _guard(text: str) -> str:
    line = re.sub(r"^!?[\d/]+: ", "", text.split("\n")[0])
    return re.split(r"\s{2,}# ", line)[0].strip()


def _headline(message: str) -> str:
    if match := _HEADLINE.search(message):
        return f"{match[1].strip()}: {match[2].strip()}"
    lines = [line.strip() for line in message.splitlines() if line.strip()] or ["no reason given"]
    if compiler_error := re.search(r"^.+?:\d+:\d+: (?:fatal )?error: (.+)", message, re.MULTILINE):
        return f"{lines[0]}: {compiler_error[1]}"
    # As in "backend='inductor' raised:", where the cause is on the next line.
    return " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
