"""Recording for callers that have a compiled function already."""

from __future__ import annotations

import operator
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from ._analysis.lengths import Lengths
from ._analysis.piece import Boxed
from ._analysis.recordable import check_devices, device_of, located, skip_for, tensors_in
from ._analysis.source import current_frame
from ._drivers import driver_for, has_driver
from ._drivers.base import Work
from ._options import parse_options
from ._replay.registry import GraphStats
from ._replay.runner import Runner
from ._report import Kind, Skip
from ._torch.basics import plain_execution


def npugraphify(
    boxed_fn: Boxed,
    static_input_idxs: Iterable[int] = (),
    *,
    mutated_input_idxs: Iterable[int] = (),
    kind: Kind = "inference",
    options: Mapping[str, object] | None = None,
) -> Boxed:
    """Record `boxed_fn` once for each shape of its inputs, and replay it from then on.

    Args:
        boxed_fn: Takes one list of tensors and numbers, and returns a list or tuple of them.
            Its Python code does not run in a replay. It runs without autograd and autocast.
        static_input_idxs: The inputs that keep their addresses, and so need no copy.
        mutated_input_idxs: The inputs that kernels outside torch's dispatcher write to.
        kind: Which of AOTAutograd's graphs it is.
        options: As for `torch.compile`.

    Returns a function of the same form, which empties the list that it is given.
    """
    if not callable(boxed_fn):
        raise TypeError(f"npugraphify needs a function, not {type(boxed_fn).__name__}")
    if kind not in ("inference", "forward", "backward"):
        raise ValueError(f"kind must be 'inference', 'forward' or 'backward', not {kind!r}")
    return recorded_function(boxed_fn, static_input_idxs, mutated_input_idxs, kind, options)


def recorded_function(
    boxed_fn: Boxed,
    static_input_idxs: Iterable[int],
    mutated_input_idxs: Iterable[int],
    kind: Kind,
    options: Mapping[str, object] | None,
    lengths: Lengths | None = None,
) -> Boxed:
    name = getattr(boxed_fn, "__name__", type(boxed_fn).__name__)

    def run(args: list[Any]) -> Sequence[Any]:
        outputs = boxed_fn(args)
        args.clear()
        if not isinstance(outputs, list | tuple):
            raise TypeError(f"{name} must return a list or tuple, not {type(outputs).__name__}")
        return list(outputs)

    static, written = (
        frozenset(map(operator.index, given)) for given in (static_input_idxs, mutated_input_idxs)
    )
    work = Work(run, static, written, lengths=lengths)
    return _Function(work, GraphStats(name, kind, parse_options(options)))


class _Function:
    """Has a runner for each device, since only the inputs tell which driver is needed."""

    def __init__(self, work: Work, stats: GraphStats) -> None:
        self._boxed_call = True
        self._work, self._stats = work, stats
        self._runners: dict[torch.device, Runner] = {}
        self._last: Runner | None = None
        self._lock = threading.Lock()

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        if type(args) is not list:
            raise TypeError(f"a boxed function takes one list, not {type(args).__name__}")
        if self._last is not None and (outputs := self._last.replay_last(args)) is not None:
            self._stats.replays += 1
            return outputs
        for index in self._work.static | self._work.written:
            if not 0 <= index < len(args):
                raise IndexError(f"input {index} was named, but the call has {len(args)} inputs")
        device = self._device_of(args)
        if isinstance(device, Skip):
            self._stats.skip(located(device, current_frame()))
            self._stats.unrecorded_calls += 1
            with plain_execution():
                return self._work.run(args)
        with self._lock:
            if device not in self._runners:
                self._runners[device] = Runner(self._work, driver_for(device), self._stats)
        self._last = runner = self._runners[device]
        return runner.run(args)

    def _device_of(self, args: list[Any]) -> torch.device | Skip:
        tensors = tensors_in(args)
        device = device_of(tensors)
        if all(tensor.is_cpu for tensor in tensors):
            return device
        if not has_driver(device):
            return skip_for("no_driver", f"there is no driver for {device.type} tensors")
        name = self._stats.name
        if any(tensor.is_cpu for tensor in tensors):
            # Not even `cpu_scalars` helps: compiled code expects its input where it was.
            return skip_for("cpu_node", f"{name} has an input on the CPU")
        return check_devices(name, tensors, [], cpu_scalars=False) or device
