"""What compiling needs to know of tensors and of torch's state, to set up in another process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch

_CONFIGS = "torch._dynamo.config", "torch._inductor.config", "torch._functorch.config"
# Each is read by `torch._C._get_NAME` and written by `torch._C._set_NAME`, if this torch has it.
_FLAGS = (
    *("mkldnn_enabled", "cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"),
    *("float32_matmul_precision", "cublas_allow_fp16_accumulation"),
    *(f"cublas_allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")),
)
_ATTENTION = "flash", "mem_efficient", "math", "cudnn"


@dataclass(frozen=True)
class Blank:
    """A tensor without its values."""

    address: int
    storage: tuple[int, int]
    layout: tuple[int, tuple[int, ...], tuple[int, ...]]
    dtype: torch.dtype
    device: torch.device
    is_parameter: bool
    is_inference: bool
    requires_grad: bool
    is_leaf: bool
    marks: dict[str, Any]

    @classmethod
    def like(cls, tensor: torch.Tensor) -> Blank:
        storage = tensor.untyped_storage()
        return cls(
            id(tensor),
            (storage._cdata, storage.nbytes()),
            (int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()),
            tensor.dtype,
            tensor.device,
            isinstance(tensor, torch.nn.Parameter),
            tensor.is_inference(),
            tensor.requires_grad,
            tensor.is_leaf,
            dict(vars(tensor)),
        )

    def make(self, storages: dict[int, torch.UntypedStorage]) -> torch.Tensor:
        """Tensors that shared memory share it again, through `storages`."""
        key, size = self.storage
        if key not in storages:
            storages[key] = torch.UntypedStorage(size, device=self.device)
        with torch.inference_mode(self.is_inference):
            tensor = torch.empty(0, dtype=self.dtype, device=self.device)
            tensor.set_(storages[key], *self.layout)
            if self.is_parameter:
                tensor = torch.nn.Parameter(tensor, self.requires_grad)
            elif self.is_leaf:
                tensor.requires_grad_(self.requires_grad)
            else:
                _Computed.apply(tensor, torch.zeros((), requires_grad=True))
        vars(tensor).update(self.marks)
        return tensor


class _Computed(torch.autograd.Function):
    """Gives a tensor a history, and leaves its layout as it is."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, _source: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(tensor)
        return tensor


def current_state() -> dict[str, Any]:
    """If something is missing here, the code will fail its guards. It will not be wrong."""
    devices = torch._C._autocast_supported_devices()  # type: ignore[attr-defined]
    flags = {name: getattr(torch._C, f"_get_{name}", None) for name in _FLAGS}
    return {
        "grad": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "autocast": {
            d: (torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices
        },
        "autocast_cache": torch.is_autocast_cache_enabled(),
        "dtype": torch.get_default_dtype(),
        "threads": torch.get_num_threads(),
        "deterministic": torch.get_deterministic_debug_mode(),
        "flags": {name: get() for name, get in flags.items() if get},
        "matmul_precision": torch.backends.cuda.matmul.fp32_precision,
        "attention": {n: getattr(torch.backends.cuda, f"{n}_sdp_enabled")() for n in _ATTENTION},
        "configs": {name: import_module(name)._get_dict(skip_default=True) for name in _CONFIGS},
    }


@contextmanager
def in_state(state: dict[str, Any]) -> Iterator[None]:
    """Only for a process that exists to compile: not all of this is undone."""
    torch.set_default_dtype(state["dtype"])
    torch.set_num_threads(state["threads"])
    torch.set_deterministic_debug_mode(state["deterministic"])
    for name, value in state["flags"].items():
        if getattr(torch._C, f"_get_{name}")() != value:  # Setting one may change others.
            getattr(torch._C, f"_set_{name}")(*value if isinstance(value, tuple) else [value])
    torch.backends.cuda.matmul.fp32_precision = state["matmul_precision"]
    for name, is_on in state["attention"].items():
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(is_on)
    for device, (is_on, dtype) in state["autocast"].items():
        torch.set_autocast_enabled(device, is_on)
        torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_cache_enabled(state["autocast_cache"])
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(state["inference"]))
        stack.enter_context(torch.set_grad_enabled(state["grad"]))
        for name, changes in state["configs"].items():
            stack.enter_context(import_module(name).patch(changes))
        yield
