"""A direct callable for inference, without Dynamo in the path of a call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._analysis.layouts import is_recordable, layout_of
from .._analysis.recordable import located
from .._options import Options, parse_options
from .._replay.graph import Graph
from .._replay.registry import GraphStats
from .._report import CaptureError, Skip
from .._torch.basics import ambient_modes, flatten, leaf_paths, unflatten
from .trace import Traced, trace

Result = TypeVar("Result")

_MOST_TRACES = 8


def capture(
    fn_or_module: Callable[..., Result],
    /,
    *example_args: Any,
    options: Mapping[str, object] | None = None,
    **example_kwargs: Any,
) -> Callable[..., Result]:
    """Trace `fn_or_module` for inference, and return a callable that replays it.

    Calls must have the examples' shapes, dtypes and devices, and their values where those are no
    tensors. Results have no gradient. Tracing touches no tensor; the first call records.

    When Python state that the function read has changed, the next call traces again.

    Raises `CaptureError` if the function's control flow depends on a tensor's values, or if it has
    an effect that a replay could not repeat.
    """
    if not callable(fn_or_module):
        raise TypeError(f"capture needs a function or a module, not {type(fn_or_module).__name__}")
    return _Captured(fn_or_module, example_args, example_kwargs, parse_options(options))


def _flatten(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
    return flatten((args, dict(sorted(kwargs.items()))))


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
    return repr(value) if is_recordable(value) else f"a {type(value).__name__}"


def _signature_of(value: Any) -> Hashable:
    """What each call must share with the examples. Other strides only need another trace."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device
    return layout_of(value)


class _Trace:
    def __init__(self, traced: Traced, key: Hashable, given: int, stats: GraphStats) -> None:
        self.key, self.state, self.stats, self.modes = key, traced.state, stats, ambient_modes()
        self.state_layouts = list(map(layout_of, traced.state))
        self.guards, self._assignments = traced.guards(), traced.assignments
        self.graph = Graph(traced.module, range(given, given + len(traced.state)), stats)
        self._structure = traced.output_structure
        self.returns_leaf = self._structure.is_leaf() and not self._assignments

    def fits(self, key: Hashable) -> bool:
        return (
            key == self.key
            and self.guards.hold()
            and self.state_layouts == list(map(layout_of, self.state))
        )

    def finish(self, outputs: Sequence[Any]) -> Any:
        returned = len(outputs) - len(self._assignments)
        for guard, tensor in zip(self._assignments, outputs[returned:], strict=True):
            guard.write(tensor)
        return unflatten(outputs[:returned], self._structure)


class _Captured:
    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: Options,
    ) -> None:
        self._function, self._options = function, options
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        leaves, self._structure = _flatten(args, kwargs)
        self._paths = leaf_paths(args, dict(sorted(kwargs.items())))
        for path, leaf in zip(self._paths, leaves, strict=True):
            if not is_recordable(leaf):
                raise CaptureError(
                    f"cannot capture {self.__name__}: {path}, a {type(leaf).__name__}, is neither "
                    "a plain dense tensor nor a constant"
                )
        self._signatures = list(map(_signature_of, leaves))
        self._examples = list(map(_describe, leaves))
        self._all_positional = not kwargs and all(isinstance(arg, Tensor) for arg in args)
        self._traces: list[_Trace] = []
        self._times_traced = 0
        self._lock = threading.RLock()
        self._last = self._trace_for(leaves)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        last = self._last
        runner = last.graph.whole
        outputs = None
        if self._all_positional and not kwargs:
            inputs = [*args, *last.state]
        else:
            inputs = [*self._tensors(self._check(args, kwargs)), *last.state]
        # The recording itself checks the layout of each tensor.
        if runner and last.guards.check() and ambient_modes() == last.modes:
            outputs = runner.replay_last(inputs)
        if outputs is None:
            leaves = self._check(args, kwargs)
            self._last = last = self._trace_for(leaves)
            outputs = last.graph([*self._tensors(leaves), *last.state])
            last.guards.speed_up()
        else:
            last.stats.replays += 1
        return outputs[0] if last.returns_leaf else last.finish(outputs)

    @staticmethod
    def _tensors(leaves: list[Any]) -> list[Tensor]:
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def _check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        leaves, structure = _flatten(args, kwargs)
        if structure != self._structure:
            raise CaptureError(
                f"{self.__name__} was captured with ({', '.join(self._paths)}), but is called "
                f"with ({', '.join(leaf_paths(args, kwargs))}), or with other containers. "
                "Pass each argument as in the examples: by position, or by the same keyword."
            )
        for i, leaf in enumerate(leaves):
            if _signature_of(leaf) != self._signatures[i]:
                raise CaptureError(
                    f"{self.__name__} was captured with {self._examples[i]} as {self._paths[i]}, "
                    f"but is called with {_describe(leaf)}. Capture it again, or use "
                    'torch.compile(backend="npugraph"), which records each shape.'
                )
        return leaves

    def _trace_for(self, leaves: list[Any]) -> _Trace:
        key = (ambient_modes(), *map(layout_of, leaves))
        with self._lock:
            found = next((known for known in self._traces if known.fits(key)), None)
            return found or self._trace(key, leaves)

    def _trace(self, key: Hashable, leaves: list[Any]) -> _Trace:
        stats = GraphStats(self.__name__, "inference", self._options)
        self._times_traced += 1
        if self._times_traced == _MOST_TRACES + 1:
            reason = "its Python state, or its inputs' strides, keep changing, so it is retraced"
            stats.skip(Skip("retraced", reason, "Update tensors in place"), permanent=True)
        with torch.inference_mode(False):
            traced = trace(self._function, self.__name__, leaves, self._structure)
        if frame := traced.reads.prints:
            skip = Skip("prints", "a replay does not print", "Print outside the captured function")
            stats.skip(located(skip, frame), permanent=True)
        if traced.dropped_write:
            reason = (
                f"a replay does not update {traced.dropped_write!r}, which no result depends on"
            )
            stats.skip(Skip("scratch_state", reason, "Return it, if you need it"), permanent=True)
        # A flag may be switched back. But an old trace must not keep replaced weights alive.
        reached = set(map(id, traced.reads.state.tensors))
        kept = [known for known in self._traces if reached.issuperset(map(id, known.state))]
        new = _Trace(traced, key, len(self._tensors(leaves)), stats)
        self._traces = [new, *kept][:_MOST_TRACES]
        return new
