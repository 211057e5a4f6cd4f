"""Torch's OpInfo database. Importing it changes torch's state, so only a worker process does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .basics import default_tolerances, overloads

# Some of torch's tests allow 0.7 in half precision, with which zeros would pass for `deg2rad`.
_LARGEST_ATOL = {torch.float16: 2e-3, torch.bfloat16: 3e-2}


@functools.cache
def _database() -> dict[str, Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    # The import forbids setting flags such as `torch.backends.mkldnn.enabled`, as a backend may.
    torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True
    return {info.full_name: info for info in op_db}


def operators(device: str) -> dict[str, set[str]]:
    """Each operator's dtypes. OpInfo gives those of the CPU for a device that it does not know."""
    kind = torch.device(device).type
    return {
        name: {str(dtype).removeprefix("torch.") for dtype in info.supported_dtypes(kind)}
        for name, info in sorted(_database().items())
    }


def argument_names(function: str, position: int) -> set[str]:
    """What ATen's overloads call that argument of `torch.topk`, `x.topk` or the like."""
    packet = getattr(torch.ops.aten, function.rpartition(".")[2], None)
    position += not function.startswith("torch.")
    schemas = (operator._schema for operator in overloads(packet))
    return {s.arguments[position].name for s in schemas if position < len(s.arguments)}


class Info:
    """One operator, in one dtype."""

    def __init__(self, name: str, dtype: str, device: str) -> None:
        from torch.testing._internal.opinfo import core

        self._info = info = _database()[name]
        self._dtype: torch.dtype = getattr(torch, dtype)
        self._device = device
        self.function: Callable[..., Any] = info.op
        self.is_binary = isinstance(info, core.BinaryUfuncInfo)
        self.is_elementwise = self.is_binary or isinstance(info, core.UnaryUfuncInfo)
        self.is_reduction = isinstance(info, core.ReductionOpInfo)
        self.divides = self.is_binary and bool(info.rhs_make_tensor_kwargs.get("exclude_zero"))
        self.is_arbitrary = bool(getattr(info, "has_nondeterministic_output", False))
        self.is_arbitrary |= "empty" in name or name.startswith("resize_")
        self.reads_memory = name.startswith(("as_strided", "resize_"))
        # For NaN, torch's polynomials return a variable that they never set.
        self.takes_nan = "_polynomial" not in name

    def samples(self) -> list[tuple[Sequence[Any], Mapping[str, Any]]]:
        """Positional and keyword arguments. They are the same in each process."""
        info, dtype = self._info, self._dtype
        trains = info.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
        trains = trains and dtype in info.supported_backward_dtypes(torch.device(self._device).type)
        torch.manual_seed(0)
        # An embedding's options are left out of the samples with gradients, since a numerical
        # gradient would disagree. Here the reference is eager.
        is_embedding = "embedding" in info.name
        samples = list(
            info.sample_inputs_func(info, self._device, dtype, trains and not is_embedding)
        )
        for sample in samples if trains and is_embedding else ():
            for value in (sample.input, *sample.kwargs.values()):
                if torch.is_tensor(value) and value.is_floating_point():
                    value.requires_grad_()
        return [((sample.input, *sample.args), sample.kwargs) for sample in samples]

    @functools.cached_property
    def tolerance(self) -> tuple[float, float]:
        """Relative and absolute: the dtype's, or the widest that one of torch's tests allows it."""
        from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride

        rtol, atol = default_tolerances(self._dtype)
        for entry in self._info.decorators:
            applies = (
                getattr(entry, "active_if", True)
                and getattr(entry, "device_type", None) in (None, torch.device(self._device).type)
                and self._dtype in (getattr(entry, "dtypes", None) or [self._dtype])
            )
            for decorator in getattr(entry, "decorators", [entry]) if applies else ():
                if isinstance(decorator, toleranceOverride) and self._dtype in decorator.d:
                    given = decorator.d[self._dtype]
                    rtol, atol = max(rtol, given.rtol), max(atol, given.atol)
                elif isinstance(decorator, precisionOverride):
                    atol = max(atol, decorator.d.get(self._dtype, 0))
        return rtol, min(atol, _LARGEST_ATOL.get(self._dtype, atol))
