"""What cannot be recorded, why not, and what the user can do about it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._operators import base_name
from ._torch.basics import Operator, leaves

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


class Obstacle(NamedTuple):
    cause: str
    reason: str
    special_remedy: str = ""

    @property
    def remedy(self) -> str:
        return self.special_remedy or _REMEDIES[self.cause]


def operator_obstacle(op: Operator, named: Mapping[str, Any], on_cpu: bool) -> Obstacle | None:
    """Judge one call, whose tensors may be real or fake."""
    name = base_name(op)
    if torch.Tag.data_dependent_output in op.tags or (name in _SYNCING and not on_cpu):
        return Obstacle("host_sync", f"{op} reads a tensor's value on the host")
    if name in _INDEXING:
        masked = any(
            index is not None and index.dtype in (torch.bool, torch.uint8)
            for index in named["indices"]
        )
        if masked and (name == "index" or not on_cpu):
            return Obstacle("data_dependent_shape", f"{op} selects by a mask")
    elif torch.Tag.dynamic_output_shape in op.tags and named.get("output_size") is None:
        return shape_obstacle(op)
    unsafe = torch.Tag.cudagraph_unsafe in op.tags
    if unsafe or name in _INCOMPATIBLE or op.namespace in ("profiler", "inductor", "streams"):
        return Obstacle("incompatible", f"{op} cannot be recorded")
    if on_cpu and "c10d" in op.namespace:
        return Obstacle("incompatible", f"the collective {op} cannot be recorded on the CPU")
    if named.get("generator") is not None:
        return Obstacle("incompatible", f"{op} has a generator of its own", "Use torch.manual_seed")
    return None


def shape_obstacle(op: object) -> Obstacle:
    return Obstacle("data_dependent_shape", f"a size in {op} depends on a tensor's values")


def device_obstacle(
    op: object, inputs: Sequence[Tensor], results: Sequence[Tensor], cpu_scalars: bool
) -> Obstacle | None:
    """Judge a call in a graph that uses an accelerator."""
    devices = {tensor.device for tensor in (*inputs, *results)}
    accelerators = {device for device in devices if device.type != "cpu"}
    if len(accelerators) > 1:
        return Obstacle("several_devices", f"{op} uses {' and '.join(sorted(map(str, devices)))}")
    if devices == accelerators:
        return None
    if not accelerators:
        return Obstacle("cpu_node", f"{op} runs on the CPU, in a graph that uses a device")
    if any(tensor.is_cpu for tensor in results):
        return Obstacle("host_sync", f"{op} copies to the host")
    if any(tensor.is_cpu and tensor.dim() for tensor in inputs):
        return Obstacle("cpu_node", f"{op} reads a tensor on the CPU")
    return None if cpu_scalars else Obstacle("cpu_scalar", f"{op} reads a scalar on the CPU")


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
