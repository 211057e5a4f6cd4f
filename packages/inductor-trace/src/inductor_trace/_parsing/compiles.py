"""Follow torch's structured records, and keep a `Compile` for each frame that they mention."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from .._common.frames import user_frame, user_frames
from .._format.model import Compile, FixedSize, Frame
from .._format.times import Span
from . import messages
from .phases import PhaseClock
from .stacks import function_name, variable

# Spans that begin a compile with no frame id: AOTInductor, and direct calls of Inductor.
AOT_SPAN = "compile_fx_aot"
_DIRECT_SPANS = ("create_aot_dispatcher_function", "inductor_compile")


@dataclass
class Context:
    """A compile, and what its graphs need to know of it."""

    compile: Compile
    is_recompile: bool = False
    callers: Sequence[Frame] = ()
    root_variable: str | None = None
    pre_grad_graph: str | None = None
    failed_guards: Sequence[str] | None = None
    traceback: str = ""
    spans: list[Span] = field(default_factory=list)

    @property
    def caller(self) -> Frame | None:
        return self.callers[-1] if self.callers else None

    def clock(self) -> PhaseClock:
        return PhaseClock(self.compile.phases, self.spans)

    def started(self, stack: Sequence[Frame]) -> None:
        """`stack` ends with the function to be compiled."""
        *callers, function = stack
        self.compile.function = function_name(function.function)
        self.compile.file, self.compile.line = function.file, function.line
        self.callers = user_frames(callers)
        if self.failed_guards is not None:  # Some versions of torch log those first.
            self.recompiled(self.failed_guards)

    def graph_break(self, text: str) -> None:
        new = messages.graph_break(text, self.callers)
        known = {(old.file, old.line, old.reason) for old in self.compile.graph_breaks}
        # Dynamo traces a frame again after a break, and may report it again.
        if (new.file, new.line, new.reason) not in known:
            self.compile.graph_breaks.append(new)

    def recompiled(self, guards: str | Sequence[str]) -> None:
        self.failed_guards = [guards] if isinstance(guards, str) else guards
        self.compile.recompile = messages.recompile(self.compile, self.failed_guards, self.callers)

    def size_fixed(self, sources: Sequence[str], stack: Sequence[Frame]) -> None:
        if frame := user_frame(stack):
            new = (FixedSize(variable(source), frame.file, frame.line) for source in sources)
            self.compile.fixed_sizes = list(dict.fromkeys([*self.compile.fixed_sizes, *new]))

    def raised(self, traceback: str) -> None:
        self.traceback = traceback

    def cache_bypassed(self, facts: object) -> None:
        self.compile.cache_bypass = self.compile.cache_bypass or messages.bypass_reason(facts)

    def inductor_failed(self, error: Exception, blamed: Frame | None) -> None:
        """`blamed` is the line of the node or kernel that Inductor failed on, if that is known."""
        metrics = {"fail_type": type(error).__name__, "fail_reason": str(error)}
        self.compile.failure = messages.failure(self.compile, metrics, blamed)

    def ended(self, metrics: Mapping[str, Any]) -> None:
        compile = self.compile
        if compile.failure and self.traceback:
            compile.failure = messages.with_traceback(compile.failure, self.traceback)
        if compile.failure or not metrics.get("fail_type"):
            return
        failure = messages.failure(compile, metrics, None, self.traceback)
        if compile.recompile and _is_recompile_limit(failure.error, failure.details):
            compile.recompile = replace(compile.recompile, hit_limit=True)
            compile.graph_breaks.clear()
        elif compile.graph_breaks and failure.error in _CANNOT_RESUME:
            compile.graph_breaks[-1] = replace(compile.graph_breaks[-1], runs_eager=True)
        else:
            compile.failure = failure


# What Dynamo raises to itself when it cannot resume after a graph break.
_CANNOT_RESUME = ("Unsupported", "SkipFrame", "StepUnsupported", "UserError")


def _is_recompile_limit(error: str, message: str) -> bool:
    return "RecompileLimit" in error or "recompile limit" in message.split("\n")[0].lower()


class Compiles:
    """Gives each compile a unique id, since torch's ids repeat after `torch.compiler.reset()`."""

    def __init__(self) -> None:
        self._latest: dict[str, Context] = {}
        self._taken: Counter[str] = Counter()

    def for_span(self, span: str, frame_id: str | None, now: float) -> Context | None:
        """The compile that an outermost span belongs to; a backward continues its forward's."""
        if frame_id is None and span != AOT_SPAN:
            return self.direct(now) if span in _DIRECT_SPANS else None
        if frame_id and span not in ("dynamo", AOT_SPAN) and _name(frame_id) in self._latest:
            return self._latest[_name(frame_id)]
        return self.begin(span, frame_id, now)

    def direct(self, now: float) -> Context:
        return self._latest.get("direct") or self.begin("", None, now)

    def begin(self, span: str, frame_id: str | None, now: float | None) -> Context:
        if span == AOT_SPAN:
            name, function = "aot", "AOTInductor"
        elif frame_id is None:
            name, function = "direct", "direct calls of Inductor"
        else:
            name, function = _name(frame_id), "a function first compiled before recording"
        compile = Compile(id=self.unique(name), function=function, started=now)
        frame, _, number = (frame_id or "").rpartition("/")
        is_recompile = span != AOT_SPAN and frame != "" and number != "0"
        context = Context(compile, is_recompile)
        # Past the recompile limit, torch does not say which function it is about.
        if is_recompile and (first := self._latest.get(_name(f"{frame}/0"))):
            known = first.compile
            compile.function, compile.file, compile.line = known.function, known.file, known.line
            context.callers = first.callers
        self._latest[name] = context
        return context

    def unique(self, name: str) -> str:
        self._taken[name] += 1
        return name if self._taken[name] == 1 else f"{name}.{self._taken[name]}"


def _name(frame_id: str) -> str:
    return frame_id.replace("/", "_").replace("!", "ca")
