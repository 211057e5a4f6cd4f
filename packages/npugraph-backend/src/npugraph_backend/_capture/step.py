"""A whole training step as one recording."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._analysis.layouts import layout_of
from .._options import Options, parse_options
from .._replay.registry import GraphStats
from .._report import CaptureError
from .._torch import tracing, training
from .._torch.basics import ambient_modes
from .arguments import Arguments, take_apart
from .trace import Traced
from .traces import Trace, Traces
from .training import TrainingInputs

Result = TypeVar("Result")


def capture_step(
    step: Callable[..., Result],
    /,
    *example_args: Any,
    options: Mapping[str, object] | None = None,
    **example_kwargs: Any,
) -> Callable[..., Result]:
    """Trace a training step, with its backward and its optimizers, and return what replays it.

    Capturing takes no step. After each call, parameters, buffers, gradients and optimizer state
    are as `step` would have left them. Results have no gradient. Arguments of other shapes get a
    trace of their own. A call that makes an optimizer's state runs `step` itself.

    Raises `CaptureError` as `capture` does.
    """
    if not callable(step):
        raise TypeError(f"capture_step needs a function, not {type(step).__name__}")
    settings = parse_options(options)
    if settings.trees:
        raise ValueError("capture_step does not take the option 'trees'")
    return _CapturedStep(step, example_args, example_kwargs, settings)


class _StepTrace(Trace):
    def __init__(self, traced: Traced, key: Hashable, given: Arguments, stats: GraphStats) -> None:
        assert isinstance(traced.mode, TrainingInputs)
        self.effects = effects = traced.mode.effects
        owners = {id(old): param for param, old in effects.read}
        # Each call brings its own old gradients. A parameter stands for its gradient until then.
        self._gradients = [
            (i, owners[id(t)]) for i, t in enumerate(traced.state) if id(t) in owners
        ]
        self._read = [(param, layout_of(old)) for param, old in effects.read]
        for i, param in self._gradients:
            traced.state[i] = param
        effects.read = []
        self._forms = [settings.form() for settings in effects.settings]
        super().__init__(traced, key, given, stats)
        self._outputs = len(self.graph.uncut.outputs) - len(effects.assigned)

    def static_inputs(self, first: int) -> Sequence[int]:
        moving = {first + i for i, _ in self._gradients}
        return [i for i in super().static_inputs(first) if i not in moving]

    def fits(self, key: Hashable, given: Arguments) -> bool:
        return super().fits(key, given) and self.optimizers_fit()

    def optimizers_fit(self) -> bool:
        return [settings.form() for settings in self.effects.settings] == self._forms and all(
            layout_of(param.grad) == layout for param, layout in self._read
        )

    def prepare(self, inputs: list[Any]) -> list[Any]:
        first = len(self.positions)
        for i, param in self._gradients:
            inputs[first + i] = param.grad
        for settings in self.effects.settings:
            settings.update()
        for steps, counts in self.effects.counts:
            counts.copy_(torch.stack(steps), non_blocking=True)
        return inputs

    def inputs(self, given: Arguments) -> list[Any]:
        return self.prepare(super().inputs(given))

    def finish(self, outputs: Sequence[Any], caches: list[Any]) -> Any:
        effects = self.effects
        for param, gradient in zip(effects.assigned, outputs[self._outputs :], strict=True):
            param.grad = gradient
        for param in effects.cleared:
            param.grad = None
        for steps, _ in effects.counts:
            training.count_steps(steps)
        return outputs[0] if self.returns_leaf else super().finish(outputs, caches)


class _StepTraces(Traces):
    kind = "step"

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        super().__init__(function, options)
        self._kept: dict[Any, Any] = {}

    def mode(self, *arguments: Any) -> TrainingInputs:
        return TrainingInputs(*arguments, keep=self._keep)  # type: ignore[misc]

    def _keep(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._kept:
            with tracing.with_real_tensors():
                self._kept[key] = make()
        return self._kept[key]

    def load(self, traced: Traced, key: Hashable, given: Arguments, stats: GraphStats) -> Trace:
        self._kept = {}
        return _StepTrace(traced, key, given, stats)

    def is_alive(self, known: _StepTrace, reached: set[int]) -> bool:
        effects = known.effects
        own = [*(one.tensor for one in effects.settings), *(one for _, one in effects.counts)]
        return not effects.lacks_state and super().is_alive(known, reached.union(map(id, own)))


class _CapturedStep:
    def __init__(
        self,
        step: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: Options,
    ) -> None:
        self._traces = _StepTraces(step, options)
        self.__name__ = self._traces.name
        self._last, _ = self._find(args, kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        last = self._last
        runner = last.graph.whole
        if (
            runner
            and last.takes_only_tensors
            and not kwargs
            and len(args) == len(last.positions)
            and not any(getattr(arg, "requires_grad", True) for arg in args)
            and last.guards.check()
            and ambient_modes() == last.modes
            and last.optimizers_fit()
            and (outputs := runner.replay_last(last.prepare([*args, *last.state]))) is not None
        ):
            last.stats.replays += 1
            return last.finish(outputs, [])
        last, given = self._find(args, kwargs)
        self._last = last
        if not last.effects.lacks_state:
            return last.run(given)
        last.stats.register()
        last.stats.unrecorded_calls += 1
        return tracing.detached(self._traces.function(*args, **kwargs))

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_StepTrace, Arguments]:
        given = take_apart(args, kwargs)
        if any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in given.leaves):
            raise CaptureError(
                f"an argument of {self.__name__} requires a gradient, which a replay would not "
                "give it. Detach it, or let the step reach it as it does its parameters."
            )
        return self._traces.find(given, args, kwargs), given
