"""A direct callable for inference, without Dynamo in the path of a call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._analysis.layouts import is_recordable, layout_of
from .._drivers import native_guard_check
from .._options import Options, parse_options
from .._replay.graph import Graph
from .._replay.registry import GraphStats
from .._report import CaptureError, Skip
from .._torch.basics import ambient_modes, flatten, leaf_paths, unflatten
from . import guards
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

    Raises `CaptureError` if the function's control flow depends on a tensor's values.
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
    def __init__(self, traced: Traced, given: int, stats: GraphStats) -> None:
        self.state, self.stats, self.modes = traced.state, stats, ambient_modes()
        self.state_layouts = list(map(layout_of, traced.state))
        self.entries, self.sizes = traced.guards.entries, traced.guards.sizes
        self.graph = Graph(traced.module, range(given, given + len(traced.state)), stats)
        self.structure = traced.output_structure
        self.returns_leaf = self.structure.is_leaf()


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
        self._unchanged: Callable[..., bool] = guards.unchanged
        self._traces: dict[Hashable, _Trace] = {}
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
        if runner and self._unchanged(last.entries, last.sizes) and ambient_modes() == last.modes:
            outputs = runner.replay_last(inputs)
        if outputs is None:
            leaves = self._check(args, kwargs)
            self._last = last = self._trace_for(leaves)
            outputs = last.graph([*self._tensors(leaves), *last.state])
            self._unchanged = native_guard_check() or self._unchanged
        else:
            last.stats.replays += 1
        return outputs[0] if last.returns_leaf else unflatten(outputs, last.structure)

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
            found = self._traces.get(key)
            if (
                found is not None
                and self._unchanged(found.entries, found.sizes)
                and found.state_layouts == list(map(layout_of, found.state))
            ):
                return found
            if found is not None or len(self._traces) >= _MOST_TRACES:
                self._traces.clear()
            stats = GraphStats(self.__name__, "inference", self._options)
            self._times_traced += 1
            if self._times_traced == _MOST_TRACES + 1:
                reason = "its attributes, or its inputs' strides, keep changing, so it is retraced"
                stats.skip(Skip("retraced", reason, "Update tensors in place"), permanent=True)
            with torch.inference_mode(False):
                traced = trace(self._function, self.__name__, leaves, self._structure)
            self._traces[key] = _Trace(traced, len(self._tensors(leaves)), stats)
            return self._traces[key]
