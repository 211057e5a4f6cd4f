"""A direct callable for inference, without Dynamo in the path of a call."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn

from .._analysis.layouts import is_recordable, layout_of
from .._options import Options, parse_options
from .._replay.graph import Graph
from .._report import CaptureError
from .._torch.basics import ambient_modes, leaf_paths
from .arguments import Arguments, take_apart
from .stand_in import stand_in
from .traces import Trace, Traces

Function = TypeVar("Function", bound=Callable[..., Any])


@overload
def capture(fn_or_module: Function, /, *example_args: Any, **example_kwargs: Any) -> Function: ...
@overload
def capture(
    fn_or_module: torch.export.ExportedProgram | str | os.PathLike[str],
    /,
    *example_args: Any,
    **example_kwargs: Any,
) -> Callable[..., Any]: ...
def capture(
    fn_or_module: Any,
    /,
    *example_args: Any,
    options: Mapping[str, object] | None = None,
    **example_kwargs: Any,
) -> Any:
    """Trace `fn_or_module` for inference, and return a callable that replays it.

    Calls must have the examples' shapes, dtypes and devices, and their values where those are no
    tensors. With the option `dynamic` they may differ, and examples may be left out. Results have
    no gradient. Tracing touches no tensor; the first call records.

    When Python state that the function read has changed, the next call traces again. With
    `dynamic`, a module gives a module that can take its place. An `ExportedProgram`, or the path of
    a `.pt2` file, is not traced, and takes the shapes that it was exported for.

    Raises `CaptureError` if the function's control flow depends on a tensor's values, or if it has
    an effect that a replay could not repeat.
    """
    settings = parse_options(options, can_pad=True)
    call: Callable[..., Any]
    if isinstance(fn_or_module, str | os.PathLike | torch.export.ExportedProgram):
        from .exported import Exported

        call = Exported(fn_or_module, settings)
        eager = call.run_unrecorded
    elif callable(fn_or_module):
        call, eager = _Captured(fn_or_module, example_args, example_kwargs, settings), fn_or_module
    else:
        raise TypeError(f"capture needs a function or a module, not {type(fn_or_module).__name__}")
    if settings.pad:
        from .padding import Padded

        call = Padded(call, eager, settings.pad)
    # Otherwise it is no module, so that to store it in one adds nothing to that one's state_dict.
    is_module = isinstance(fn_or_module, nn.Module)
    if settings.dynamic and is_module and not isinstance(fn_or_module, torch.jit.ScriptModule):
        return stand_in(fn_or_module, call.__call__)
    return call


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
    return repr(value) if is_recordable(value) else f"a {type(value).__name__}"


def _signature_of(value: Any) -> Hashable:
    """What each call must share with the examples. Other strides only need another trace."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device
    return layout_of(value)


class _Examples:
    """Without the option `dynamic`, a call that differs from these is refused."""

    def __init__(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        leaves, self._structure, _ = take_apart(args, kwargs)
        self._name, self._paths = name, leaf_paths(args, dict(sorted(kwargs.items())))
        self._signatures = list(map(_signature_of, leaves))
        self._described = list(map(_describe, leaves))

    def check(self, given: Arguments, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if given.structure.containers != self._structure.containers:
            raise CaptureError(
                f"{self._name} was captured with ({', '.join(self._paths)}), but is called "
                f"with ({', '.join(leaf_paths(args, kwargs))}), or with other containers. "
                "Pass each argument as in the examples: by position, or by the same keyword."
            )
        for i, leaf in enumerate(given.leaves[: given.own]):
            if _signature_of(leaf) != self._signatures[i]:
                raise CaptureError(
                    f"{self._name} was captured with {self._described[i]} as {self._paths[i]}, "
                    f"but is called with {_describe(leaf)}. Capture it again, or pass "
                    'options={"dynamic": True}.'
                )


class _Captured:
    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: Options,
    ) -> None:
        self._traces = Traces(function, options)
        self.__name__ = self._traces.name
        self._forward = function.forward if isinstance(function, nn.Module) else None
        self._examples = None if options.dynamic else _Examples(self.__name__, args, kwargs)
        self._last: Trace | None = None
        if args or kwargs or not options.dynamic:
            self._last = self._traces.find(take_apart(args, kwargs), args, kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        last = self._last
        # The recording itself checks the layout of each tensor.
        if last and last.takes_only_tensors and not kwargs:
            runner = last.graph.whole
            if runner and last.guards.check() and ambient_modes() == last.modes:
                outputs = runner.replay_last([*args, *last.state])
                if outputs is not None:
                    last.stats.replays += 1
                    return outputs[0] if last.returns_leaf else last.finish(outputs, [])
        return self.run(args, kwargs)[0]

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Graph]:
        """The result, and the graph that gave it."""
        last, given = self._last, take_apart(args, kwargs)
        if self._examples:
            self._examples.check(given, args, kwargs)
        if last and (outputs := last.replay(self._traces.key_of(given), given)) is not None:
            return last.finish(outputs, given.caches), last.graph
        if self._forward and getattr(self._traces.function, "forward", None) is self:
            self._traces.function = self._forward  # To trace the module would come back here.
        self._last = last = self._traces.find(given, args, kwargs)
        return last.run(given), last.graph
