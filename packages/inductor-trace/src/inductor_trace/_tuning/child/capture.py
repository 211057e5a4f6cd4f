"""Watch a script in eager mode, find the model that takes most of its time, and stop it."""

from __future__ import annotations

import atexit
import inspect
import math
import os
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from types import FrameType
from typing import Any, NoReturn

import torch
from msgspec.structs import replace

from ..._common.text import error_line
from ..._format import storage
from ..._format.storage import TraceError
from ..._recording.timing.stacks import user_place
from ..result import Workload
from . import job as jobs
from .job import Mode, Sample
from .naming import find_name
from .sampler import Sampler, differentiated

# Each of these is enough: calls and seconds since the first call.
_ENOUGH = ((5000, 0.0), (200, 3.0), (4, 10.0), (2, 30.0))
_OTHERS_NOTED = 0.1


@dataclass
class _Model:
    sampler: Sampler
    name: tuple[str, str, int] | None
    seconds: float = 0.0
    """In its calls and their backward."""
    marks: list[tuple[float, float]] = field(default_factory=list)
    """The script's clock and `seconds`, at the start of its second call and of its latest."""
    generating: FrameType | None = None


class Capture:
    def __init__(self, path: str) -> None:
        self._path, self._pid = Path(path), os.getpid()
        self._models: dict[int, _Model] = {}
        self._thread: int | None = None
        self._inside = False  # A model call, or a backward, which can call checkpointed modules.
        self._uses_accelerator = False
        self._latest: Sample | None = None
        self._reached: list[_Model] = []
        self._own_seconds = self._first = 0.0
        self._compiles: dict[str, None] = {}

    def start(self) -> None:
        hooks = torch.nn.modules.module
        self._call = hooks.Module._call_impl
        self._backward = torch.autograd.backward

        def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self._inside or not self._is_watched():
                return self._call(module, *args, **kwargs)
            return self._outermost_call(module, args, kwargs)

        hooks.Module._call_impl = call  # type: ignore[assignment,method-assign]
        torch.autograd.backward = self._timed_backward
        torch.compile = self._uncompiled
        atexit.register(self._finish)

    def _is_watched(self) -> bool:
        is_ours = os.getpid() == self._pid and self._thread in (None, threading.get_ident())
        return is_ours and not torch.compiler.is_compiling()

    def _uncompiled(self, model: Any = None, **_settings: Any) -> Any:
        file, line = user_place(sys._getframe())
        self._compiles[f"{Path(file).name}:{line}"] = None
        return jobs.uncompiled(model)

    def _now(self) -> float:
        if self._uses_accelerator:
            torch.accelerator.synchronize()
        return perf_counter() - self._own_seconds

    def _outermost_call(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        arrived, frame = self._now(), sys._getframe()
        if (model := self._models.get(id(module))) is None:
            if next(module.parameters(), None) is None:
                return self._call(module, *args, **kwargs)
            model = self._models[id(module)] = _Model(Sampler(module), find_name(module, frame))
            self._uses_accelerator |= model.sampler.device not in ("cpu", "meta")
            self._thread = threading.get_ident()
            self._first = self._first or arrived
        sample, generating = None, _generate_frame(module, frame)
        if generating is None or generating is not model.generating:
            if model.sampler.calls:
                model.marks[1:] = [(arrived, model.seconds)]
            self._stop_if_enough(model, arrived)
            positional, named = (args, kwargs) if generating is None else _arguments(generating)
            method = "__call__" if generating is None else "generate"
            mode = Mode.now(module, method, model.sampler.device)
            sample = model.sampler.add(positional, named, mode)
            model.generating, self._latest = generating, sample
        elif self._latest:
            self._latest.seconds = model.seconds / model.sampler.calls
        self._own_seconds = perf_counter() - arrived
        self._inside = True
        try:
            result = self._call(module, *args, **kwargs)
        finally:
            self._inside = False
        took = (ended := self._now()) - arrived
        model.seconds += took
        if sample and generating is None:
            sample.seconds = min(sample.seconds or math.inf, took * (3 if sample.mode.grad else 1))
            self._watch_gradients(model, sample, jobs.tensors_in(result))
        self._own_seconds = perf_counter() - ended
        return result

    def _watch_gradients(self, model: _Model, sample: Sample, outputs: list[torch.Tensor]) -> None:
        reached: set[int] = set()
        ranks = [output.ndim for output in outputs]

        def note(index: int) -> None:
            reached.add(index)
            sample.backward = differentiated(ranks, reached)
            self._reached.append(model)

        for index, output in enumerate(outputs):
            if output.grad_fn is not None:
                output.register_hook(lambda _, index=index: note(index))  # type: ignore[no-untyped-call]

    def _timed_backward(self, *args: Any, **kwargs: Any) -> None:
        """Its time is shared equally by the models that it reaches."""
        start, self._reached = self._now(), []
        outer, self._inside = self._inside, True
        try:
            self._backward(*args, **kwargs)
        finally:
            self._inside = outer
        models = {id(model): model for model in self._reached}.values()
        for model in models:
            model.seconds += (self._now() - start) / len(models)

    def _stop_if_enough(self, model: _Model, now: float) -> None:
        calls, seconds = model.sampler.calls, now - (self._first or now)
        is_main = model is max(self._models.values(), key=lambda it: it.seconds)
        if is_main and any(calls >= count and seconds >= time for count, time in _ENOUGH):
            self._finish()
            self._exit()

    def _exit(self) -> NoReturn:
        # No handler of the script's runs, so none saves a half-trained checkpoint.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)

    def _finish(self) -> None:
        if os.getpid() != self._pid or not self._models:
            return
        torch.nn.Module._call_impl = self._call  # type: ignore[method-assign]
        try:
            storage.write(self._path.with_suffix(".json"), self._workload())
        except Exception as error:
            reason = str(error) if isinstance(error, TraceError) else error_line(error)
            self._path.with_suffix(".error").write_text(storage.printable(reason), "utf-8")

    def _workload(self) -> Workload:
        model, *others = sorted(self._models.values(), key=lambda it: -it.seconds)
        work = model.sampler.write(self._path)
        notes = list(work.notes)
        for other in others:
            if other.seconds > _OTHERS_NOTED * model.seconds:
                name = other.name[0] if other.name else type(other.sampler.model).__name__
                ratio = other.seconds / model.seconds
                notes.append(f"{name} takes {ratio:.0%} as long as this model, and was not tuned.")
        if self._compiles:
            places = ", ".join(self._compiles)
            notes.append(f"The script's own torch.compile ({places}) was off. Take it out too.")
        share = None
        if len(model.marks) == 2:
            (start, before), (end, after) = model.marks
            share = min((after - before) / (end - start), 1.0)
        if model.name is None:
            notes.append(
                f"No variable of the script holds this {work.model}; `model` stands for it."
            )
            return replace(work, share=share, notes=tuple(notes))
        expression, file, line = model.name
        return replace(
            work, expression=expression, file=file, line=line, share=share, notes=tuple(notes)
        )


def _generate_frame(module: torch.nn.Module, frame: FrameType | None) -> FrameType | None:
    """The call of `module.generate` that is running."""
    found = None
    while frame is not None:
        if frame.f_code.co_name == "generate" and frame.f_locals.get("self") is module:
            found = frame
        frame = frame.f_back
    return found


def _arguments(generate: FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A decorator such as `no_grad` still has them as given. The function may have changed them."""
    caller, own = generate.f_back, inspect.getargvalues(generate)
    if caller and caller.f_code.co_name == "decorate_context":
        return caller.f_locals["args"][1:], caller.f_locals["kwargs"]
    named = {name: own.locals[name] for name in own.args[1:] if name in own.locals}
    return (), named | (own.locals.get(own.keywords, {}) if own.keywords else {})
