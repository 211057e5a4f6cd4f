"""Turn Dynamo's messages on graph breaks, recompiles and failures into a reason and a line."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from .._common.frames import is_users, user_frame
from .._format.model import Compile, Failure, Frame, GraphBreak, Recompile
from .stacks import stack_in

_HEADLINE = re.compile(r"^(?:Graph Break Reason: )?(.+)\n\s+Explanation: (.+)", re.MULTILINE)
_EMPTY_HINTS = ("Please report an issue", "This graph break is fundamental", "This is likely to be")
_OWN_BACKEND = re.compile(r"backend='(?!inductor')")
_MAX_DETAILS = 20_000

_SIZE_GUARD = re.compile(r"tensor '(.+)' size mismatch at index (\d+)")
_VALUES = re.compile(r"\. expected .*|(?<= ==) .*")


def graph_break(text: str, callers: Sequence[Frame] = ()) -> GraphBreak:
    message = text.split("\nTraceback (most recent call last)")[0].removesuffix("NoneType: None\n")
    explanation, _, stack = message.partition("User code traceback:")
    place: tuple[str | None, int | None] = (None, None)
    if (frames := stack_in(stack)) and (frame := user_frame([*callers, *frames])):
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


def recompile(compile: Compile, guards: Sequence[str], callers: Sequence[Frame]) -> Recompile:
    """`guards` has one failure for each earlier compile, the most recently used first."""
    first = guards[0] if guards else "Dynamo gave no reason"
    frame = user_frame([*callers, *stack_in(first)])
    return Recompile(
        reason=_guard(first),
        file=frame.file if frame else compile.file,
        line=frame.line if frame else compile.line,
        function=compile.function,
        compile_id=compile.id,
        guards=tuple(_guard(guard) for guard in guards),
    )


def failure(
    compile: Compile, metrics: Mapping[str, Any], blamed: Frame | None, traceback: str = ""
) -> Failure:
    message = str(metrics.get("fail_reason") or "")
    place = metrics.get("fail_user_frame_filename"), metrics.get("fail_user_frame_lineno")
    frame = blamed or user_frame(stack_in(message.partition("from user code:")[2]))
    if frame is None and _OWN_BACKEND.match(message):
        frame = _raised_in(traceback)
    if frame:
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
        traceback=traceback[-_MAX_DETAILS:],
    )


def with_traceback(found: Failure, traceback: str) -> Failure:
    return replace(found, traceback=traceback[-_MAX_DETAILS:])


def _raised_in(traceback: str) -> Frame | None:
    """The user's innermost frame under Dynamo's call of the backend."""
    frames = stack_in(traceback.rpartition("in _call_user_compiler\n")[2])
    return next((frame for frame in reversed(frames) if is_users(frame.file)), None)


def bypass_reason(facts: object) -> str | None:
    reason = facts.get("cache_bypass_reason") if isinstance(facts, dict) else None
    return _headline(str(reason)) if reason else None


def guard_subject(guard: str) -> str:
    """A failed guard, as in `Recompile.reason`, without the values that it met."""
    return _VALUES.sub("", guard)


def guarded_size(guard: str) -> str | None:
    """The size that a guard failed on, as `FixedSize.source` has it."""
    return f"{found[1]}.size()[{found[2]}]" if (found := _SIZE_GUARD.match(guard)) else None


def is_break_of_optimizer(found: GraphBreak) -> bool:
    """Torch's optimizers and schedulers break the graph on purpose, which a user cannot change."""
    if "graph_break()" in found.reason:
        return "/torch/optim/optimizer.py" in found.details
    return "/torch/optim/lr_scheduler.py" in found.reason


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
