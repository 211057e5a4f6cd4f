"""Hands operators the graph's inputs in place of the real tensors that a function reaches."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._analysis.checks import CHECKED_IN_CAPTURE
from .._analysis.layouts import layout_of
from .._analysis.source import current_frame
from .._report import CaptureError
from .._torch import tracing
from .._torch.basics import kernel_settings, map_tensors
from .guards import Computed, Guard
from .reads import Reads


class FakeInputs(TorchFunctionMode):
    def __init__(self, real: Sequence[Tensor], fake: Sequence[Tensor], reads: Reads) -> None:
        super().__init__()
        self.reads, self._settings = reads, kernel_settings()
        self._fakes = dict(zip(map(id, real), fake, strict=True))
        self._reals = dict(zip(map(id, fake), real, strict=True))
        self.external: list[Tensor] = []
        self.used: dict[int, Tensor] = {}
        self._asked_for_grad: dict[int, Tensor] = {}

    def around_the_call(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    def more_outputs(self) -> list[Tensor]:
        """What the graph returns after the function's own results."""
        return []

    def guards(self, inputs: Sequence[Tensor]) -> list[Guard]:
        """On what tensors are like. A recording checks the layouts of its own `inputs`."""
        others = self.used.keys() - map(id, inputs)
        facts = [partial(layout_of, self.used[key]) for key in others]
        facts += [partial(getattr, t, "requires_grad") for t in self._asked_for_grad.values()]
        return [Computed(fact, None, "") for fact in facts]

    def fake(self, tensor: Tensor) -> Tensor:
        if tracing.is_fake(tensor):
            return tensor
        self.used[id(tensor)] = tensor
        if id(tensor) not in self._fakes:
            self.external.append(tensor)
            self._fakes[id(tensor)] = fake = tracing.to_fake(tensor)
            self._reals[id(fake)] = tensor
        return self._fakes[id(tensor)]

    def real(self, value: Any) -> Any:
        return self._reals.get(id(value), value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.reads.paused():
            if kernel_settings() != self._settings:
                raise CaptureError(
                    "it changes torch's matmul precision or determinism, which a replay would not. "
                    "Set them around the call."
                )
            tracing.note_frame(current_frame())
            # So that `self.count += 1` assigns the tensor that was there.
            return self.real(self.call(func, args, kwargs or {}))

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if getattr(func, "__name__", "") == "__set__" and not tracing.is_fake(args[0]):
            raise CaptureError("it assigns to an attribute of a tensor; write to it with copy_")
        if func == Tensor.requires_grad.__get__ and not tracing.is_fake(args[0]):  # type: ignore[attr-defined]
            self._asked_for_grad[id(args[0])] = args[0]
        args, kwargs = map_tensors(self.fake, (args, kwargs))
        return CHECKED_IN_CAPTURE.get(func, func)(*args, **kwargs)
