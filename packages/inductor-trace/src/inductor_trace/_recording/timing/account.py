"""Account for all of one thread's wall time.

Clocks time the spans that torch marks: a compile, a compiled function, a graph, an optimizer's
step, a batch. Each moment counts for the innermost span. What a clock cannot tell apart, such as
eager model code from other Python, is divided by samples of the stack. Nothing is put into modules,
since Dynamo and other tracers would take it for a part of the model.
"""

from __future__ import annotations

import sys
import threading
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from time import perf_counter_ns, sleep
from types import FrameType
from typing import Any, Literal, get_args

import torch

from ..._format.gaps import Missing
from ..._format.times import LineTime, Marker, Part, RunTime
from ..session import Session
from .stacks import NOWHERE, Place, doing, user_place
from .steps import Arrivals, Sightings, StepFinder

_PART = Missing.RUN_TIME.part()
_SAVE_NS = 5 * 10**9
# A sample is taken when the sampler gets the GIL. With Python's 5 ms, that would nearly always be
# inside the next operator, and never in the code between operators.
_SWITCH_SECONDS = 20e-6
_LINES = 20
_OTHER_CALLS = 1.5

_Kind = Part | Literal["compiled function"]
_Key = tuple[_Kind, Place]
_OUTSIDE: _Key = ("other", NOWHERE)
_SAMPLED = ("other", "optimizer", "compiled function")
_RANGES: dict[str, tuple[Part, Marker | None]] = {
    "Optimizer.step": ("optimizer", "optimizer step"),
    "Optimizer.zero_grad": ("optimizer", None),
    "enumerate(DataLoader)": ("data", "batch"),
}


class Span:
    __slots__ = ("_account", "key", "own_ns", "owner")

    def __init__(self, account: Account, key: _Key, owner: int = 0) -> None:
        self._account, self.key, self.owner, self.own_ns = account, key, owner, 0

    def __enter__(self) -> None:
        self._account.enter(self)

    def __exit__(self, *_: object) -> None:
        self._account.leave(self)

    def keep_only(self, microseconds: float) -> None:
        """Count the rest of a graph's span as overhead."""
        if (rest := self.own_ns - round(microseconds * 1e3)) > 0:
            self._account.clocks[self.key] -= rest
            self._account.clocks["overhead", NOWHERE] += rest


class Account:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._sampler: threading.Thread | None = None
        self._stopped = not session.options.profile
        self._begun: Literal["eager", "compiled"] | None = None
        self._reset(threading.get_ident(), threading.get_native_id())

    def _reset(self, thread: int, native_thread: int) -> None:
        self._thread, self._native_thread = thread, native_thread
        self._stack = [Span(self, _OUTSIDE)]
        self.clocks: Counter[_Key] = Counter()
        self._samples: defaultdict[_Key, Counter[tuple[Part, Place]]] = defaultdict(Counter)
        self._steps, self._compiled_shapes, self._eager_shapes = (
            StepFinder(),
            Arrivals(),
            Arrivals(),
        )
        self._sightings = Sightings()
        self._waited_ns = _waited_for_core_ns(native_thread)
        self._since = perf_counter_ns()

    def start(self) -> None:
        self._stopped, self._since = False, perf_counter_ns()
        self._switch_seconds = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._sampler = threading.Thread(target=self._sample, name="inductor-trace", daemon=True)
        self._sampler.start()

    def stop(self) -> None:
        if not self._stopped:
            self._tick()
        self._stopped = True
        if sampler := self._sampler:
            sampler.join()
            self._sampler = None
            if sys.getswitchinterval() <= _SWITCH_SECONDS:
                sys.setswitchinterval(self._switch_seconds)

    def save(self) -> None:
        if self._begun:
            with self._session.guard(_PART):
                self._session.save_measured(self._run_time())

    def span(self, kind: Part) -> Span:
        self._begin("compiled")
        return Span(self, (kind, NOWHERE))

    def own_work(self) -> Span:
        return Span(self, ("profiling", NOWHERE))

    def enter(self, span: Span) -> None:
        if self._is_followed() and self._stack[-1].key[0] != "compile":
            self._tick()
            self._stack.append(span)

    def leave(self, span: Span) -> None:
        if span in self._stack:
            self._tick()
            del self._stack[self._stack.index(span) :]

    def compiling(self, begins: bool) -> None:
        if begins:
            self._begin("compiled")
            self.enter(Span(self, ("compile", NOWHERE), threading.get_ident()))
        else:
            self._leave_owned(threading.get_ident())

    def enter_compiled(self, wrapper: FrameType) -> None:
        if "fn" not in wrapper.f_code.co_freevars:
            return  # Dynamo's context manager, which is not one call.
        with self.span("profiling"):
            if not any(span.key[0] == "compiled function" for span in self._stack):
                given = wrapper.f_locals
                self.note_compiled_call(wrapper, given.get("args"), given.get("kwargs"))
        # Torch sets the callback once on the way in, and once on the way out.
        self.enter(Span(self, ("compiled function", NOWHERE), -id(wrapper)))

    def leave_compiled(self, wrapper: FrameType) -> None:
        if (span := self._stack[-1]).owner == -id(wrapper):
            span.owner = id(wrapper)
        elif span.owner == id(wrapper):
            self.leave(span)

    def note_compiled_call(self, frame: FrameType, args: Any, kwargs: Any) -> None:
        if self._is_followed() and self._stack[-1].key[0] != "compile":
            place = user_place(frame)
            self._mark("compiled call", place)
            self._compiled_shapes.add(place, args, kwargs)

    def enter_range(self, annotation: Any, caller: FrameType) -> None:
        if known := _RANGES.get(str(getattr(annotation, "name", "")).partition("#")[0]):
            (part, marker), place = known, user_place(caller)
            self._begin("eager")
            # An optimizer may call the step of another that it wraps.
            if marker and self._is_followed() and self._stack[-1].key[0] not in (part, "compile"):
                self._mark(marker, place)
            self.enter(Span(self, (part, place), id(annotation)))

    def leave_range(self, annotation: Any) -> None:
        self._leave_owned(id(annotation))

    def _leave_owned(self, owner: int) -> None:
        if span := next((span for span in self._stack if span.owner == owner), None):
            self.leave(span)

    def _begin(self, how: Literal["eager", "compiled"]) -> None:
        """Until something is compiled, the account is that of an eager program."""
        if self._stopped or self._begun in (how, "compiled"):
            return
        if how == "eager" and threading.get_ident() != self._thread:
            return
        self._begun = how
        if not _is_in_backward():
            self._reset(threading.get_ident(), threading.get_native_id())
        if self._sampler is None:  # In a forked child.
            self.start()

    def _is_followed(self) -> bool:
        if self._stopped:
            return False
        # On an accelerator, the backward runs in another thread, which this one waits for.
        if threading.get_ident() == self._thread or _is_in_backward():
            return True
        if self._begun == "compiled":
            self._session.gap(_PART, "several threads ran the model, and only the first is counted")
        return False

    def _tick(self) -> None:
        now, span = perf_counter_ns(), self._stack[-1]
        span.own_ns += now - self._since
        self.clocks[span.key] += now - self._since
        self._since = now

    def _mark(self, marker: Marker, place: Place) -> None:
        now = self._since if self._stack[-1].key[0] == "profiling" else perf_counter_ns()
        now -= self.clocks["profiling", NOWHERE]
        self._steps.mark(marker, place, now, self.clocks["compile", NOWHERE])

    def _sample(self) -> None:
        last = saved = perf_counter_ns()
        with self._session.guard(_PART):
            while not self._stopped:
                sleep(self._sightings.pause_ns() / 1e9)
                now, key = perf_counter_ns(), self._stack[-1].key
                if key[0] not in ("compile", "data") and not self._stopped:
                    self._look(key, now - last)
                if now - saved > _SAVE_NS and key[0] != "compile":
                    self.save()
                    saved = now = perf_counter_ns()
                last = now

    def _look(self, key: _Key, weight: int) -> None:
        if (frame := sys._current_frames().get(self._thread)) is None:
            return
        found = doing(frame, key[0] == "compiled function")
        if self._begun is None:
            if found.model_call is None and found.part != "kernels":
                return
            self._begun = "eager"
            self._reset(self._thread, self._native_thread)
        if key[0] == "optimizer" and found.part in ("optimizer", "other"):
            found = found._replace(part="optimizer", place=key[1])
        if key[0] in _SAMPLED:
            self._samples[key][found.part, found.place] += weight
        if found.part not in ("compile", "data"):
            self._see_model_call(found.model_call, weight)

    def _see_model_call(self, call: FrameType | None, weight: int) -> None:
        # This flag marks a call as seen. Holding its frame would keep its tensors alive.
        if call is not None and call.f_trace_lines:
            call.f_trace_lines = False
            self._sightings.new_call()
            place, given = user_place(call), call.f_locals
            self._mark("model call", place)
            self._eager_shapes.add(place, given.get("args"), given.get("kwargs"))
        self._sightings.add(weight, in_call=call is not None)

    def _run_time(self) -> RunTime:
        clocks = self.clocks.copy()
        if not self._stopped:
            clocks[self._stack[-1].key] += max(perf_counter_ns() - self._since, 0)
        parts = dict.fromkeys(get_args(Part), 0.0)
        lines: defaultdict[tuple[Part, Place], float] = defaultdict(float)
        between = 0.0
        for (kind, place), time in clocks.items():
            own: Part = "overhead" if kind == "compiled function" else kind
            samples = dict(self._samples.get((kind, place)) or {(own, place): 1})
            for (part, where), weight in samples.items():
                share_us = max(time, 0) / 1e3 * weight / sum(samples.values())
                parts[part] += share_us
                between += share_us * (kind == "compiled function" and part == "model")
                if where != NOWHERE and part not in ("compile", "kernels"):
                    lines[part, where] += share_us
        largest = sorted(lines.items(), key=lambda item: -item[1])[:_LINES]
        markers = set(get_args(Marker))
        shapes = self._compiled_shapes if self._compiled_shapes.calls else self._eager_shapes
        calls = sorted([self._compiled_shapes.calls, self._eager_shapes.calls])
        if not self._sightings.follow_calls:
            markers.remove("model call")
        elif self._sightings.seen_again > 1 and calls[1] > _OTHER_CALLS * calls[0]:
            # What is compiled is not the model, but its blocks or a helper.
            markers.remove("compiled call")
            shapes = self._eager_shapes
        waited = _waited_for_core_ns(self._native_thread) - self._waited_ns
        on_cpu = min(max(1 - waited / max(clocks.total(), 1), 0.0), 1.0)
        return RunTime(
            parts=parts,
            lines=tuple(LineTime(part, *where, time) for (part, where), time in largest),
            between_graphs_us=between,
            steps=self._steps.steps(markers, on_cpu),
            shapes=shapes.listed(),
            other_shapes=shapes.unlisted,
        )


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _waited_for_core_ns(native_thread: int) -> int:
    """Only Linux tells this."""
    with suppress(OSError):
        return int(Path(f"/proc/self/task/{native_thread}/schedstat").read_text().split()[1])
    return 0
