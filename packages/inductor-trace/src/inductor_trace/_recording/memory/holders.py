"""Which tensors Python holds right now, and as what."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from ..._format.times import Role

Address = tuple[str, int]
"""A device, and the start of a storage on it."""


class Held(NamedTuple):
    bytes: int
    role: Role


def held_tensors() -> dict[Address, Held]:
    roles: dict[Role, list[Any]] = {
        "temporary": [],
        "gradient": [],
        "optimizer state": [],
        "weight": [],
    }
    kinds = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)
    with torch._C.DisableTorchFunction():
        # Not `isinstance`, which would ask every proxy object for its class.
        for item in [item for item in gc.get_objects() if issubclass(type(item), kinds)]:
            if isinstance(item, torch.nn.Module):
                for group in ("_parameters", "_buffers"):
                    roles["weight"] += _values(vars(item).get(group))
            elif isinstance(item, torch.optim.Optimizer):
                for state in _values(vars(item).get("state")):
                    roles["optimizer state"] += _values(state)
            elif type(item) in (torch.Tensor, torch.nn.Parameter):
                is_weight = item.is_leaf and item.requires_grad
                roles["weight" if is_weight else "temporary"].append(item)
                roles["gradient"] += [item.grad] if is_weight else []
        return {
            address: Held(storage.nbytes(), role)
            for role, tensors in roles.items()
            for tensor in tensors
            for address, storage in storages(tensor)
            # Memory from NumPy or a mapped file is not the allocator's, but weights always count.
            if role != "temporary" or storage.resizable()
        }


def storages(tensor: Any) -> Iterator[tuple[Address, Any]]:
    """Nothing for what has no memory of its own, such as a fake or a sparse tensor."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        with suppress(RuntimeError, NotImplementedError):
            storage = tensor.untyped_storage()
            if storage.device.type != "meta" and not torch._is_functional_tensor(tensor):
                yield (str(storage.device), storage.data_ptr()), storage


def _values(container: object) -> list[Any]:
    return list(container.values()) if isinstance(container, dict) else []
