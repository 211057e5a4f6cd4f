"""What cannot be recorded, why not, and what the user can do about it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._common.frames import Frame
from .._report import Skip
from .._torch.basics import Operator, leaves
from .operators import base_name

_REMEDIES = {
    "host_sync": "Keep the value in a tensor, or read it outside the compiled code",
    "data_dependent_shape": "Keep the size fixed, with torch.where or a mask",
    "cpu_node": "Create the tensor on the device, or move it there before the call",
    "cpu_scalar": 'Pass options={"cpu_scalars": True}, or put the tensor on the device',
    "several_devices": "Move the tensors to one device before the call",
    "no_driver": "Use a CPU, CUDA or NPU device, or another backend",
    "incompatible": "Move it out of the compiled code, if the cut costs too much",
    "unsupported_input": "Pass dense tensors and numbers",
    "moving_parameter": "Update it in place, with copy_",
    "moving_cache": "Keep the tensor, and pass the same one each time",
    "many_shapes": "Pad inputs to a few shapes; in generate(), use a static cache",
    "failed": "Run `npugraph-backend selftest --device DEVICE` to check the driver",
}
_INCOMPATIBLE = {
    "_fused_moving_avg_obs_fq_helper",
    "_fused_moving_avg_obs_fq_helper_functional",
    "_efficientzerotensor",
    "_print",
    "resize_",
    "resize_as_",
    "set_",
}
# On a device these read a value back, though no tag says so.
_SYNCING = {"_linalg_check_errors", "_ctc_loss", "_ctc_loss_backward"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def skip_for(cause: str, reason: str, remedy: str = "") -> Skip:
    """A skip with the usual remedy for its cause, unless one is given."""
    return Skip(cause, reason, remedy or _REMEDIES[cause])


def located(skip: Skip, frame: Frame | None) -> Skip:
    return replace(skip, file=frame.file, line=frame.line) if frame else skip


def check_operator(op: Operator, named: Mapping[str, Any], on_cpu: bool) -> Skip | None:
    """Judge one call, whose tensors may be real or fake."""
    name = base_name(op)
    if torch.Tag.data_dependent_output in op.tags or (name in _SYNCING and not on_cpu):
        return skip_for("host_sync", f"{op} reads a tensor's value on the host")
    if name in _INDEXING:
        masked = any(
            index is not None and index.dtype in (torch.bool, torch.uint8)
            for index in named["indices"]
        )
        if masked and (name == "index" or not on_cpu):
            return skip_for("data_dependent_shape", f"{op} selects by a mask")
    elif torch.Tag.dynamic_output_shape in op.tags and named.get("output_size") is None:
        return data_dependent_shape(op)
    unsafe = torch.Tag.cudagraph_unsafe in op.tags
    if unsafe or name in _INCOMPATIBLE or op.namespace in ("profiler", "inductor", "streams"):
        return skip_for("incompatible", f"{op} cannot be recorded")
    if on_cpu and "c10d" in op.namespace:
        return skip_for("incompatible", f"the collective {op} cannot be recorded on the CPU")
    if named.get("generator") is not None:
        return skip_for("incompatible", f"{op} has a generator of its own", "Use torch.manual_seed")
    return None


def data_dependent_shape(op: object) -> Skip:
    return skip_for("data_dependent_shape", f"a size in {op} depends on a tensor's values")


def check_devices(
    op: object, inputs: Sequence[Tensor], results: Sequence[Tensor], cpu_scalars: bool
) -> Skip | None:
    """Judge a call in a graph that uses an accelerator."""
    devices = {tensor.device for tensor in (*inputs, *results)}
    accelerators = {device for device in devices if device.type != "cpu"}
    if len(accelerators) > 1:
        return skip_for("several_devices", f"{op} uses {' and '.join(sorted(map(str, devices)))}")
    if devices == accelerators:
        return None
    if not accelerators:
        return skip_for("cpu_node", f"{op} runs on the CPU, in a graph that uses a device")
    if any(tensor.is_cpu for tensor in results):
        return skip_for("host_sync", f"{op} copies to the host")
    if any(tensor.is_cpu and tensor.dim() for tensor in inputs):
        return skip_for("cpu_node", f"{op} reads a tensor on the CPU")
    return None if cpu_scalars else skip_for("cpu_scalar", f"{op} reads a scalar on the CPU")


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    """The accelerator that any of them is on, or else the host."""
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]
