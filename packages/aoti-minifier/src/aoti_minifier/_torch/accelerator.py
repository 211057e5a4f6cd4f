"""The machine's accelerator, whatever it is called. Nothing here starts one that is not in use."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch


def started_devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return []
    module = torch.get_device_module(accelerator)
    if not getattr(module, "is_initialized", module.is_available)():  # MPS needs no start
        return []
    return [torch.device(accelerator.type, index) for index in range(module.device_count())]


def wait_for_accelerator() -> None:
    if started_devices():
        torch.accelerator.synchronize()


def seed_generators() -> None:
    """Unlike `torch.manual_seed`, this leaves no seed waiting for a device that starts later."""
    torch.default_generator.manual_seed(0)
    if devices := started_devices():
        module = torch.get_device_module(devices[0])
        (getattr(module, "manual_seed_all", None) or module.manual_seed)(0)


def generator_states() -> list[bytes]:
    states = [torch.get_device_module(device).get_rng_state(device) for device in started_devices()]
    return [bytes(state[:64].tolist()) for state in (torch.get_rng_state(), *states)]


def keeping_generators() -> AbstractContextManager[None]:
    devices = started_devices()
    return torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cpu")


def hide_accelerator() -> None:
    """A compile starts any accelerator that it finds, and forked children cannot use it then."""
    if accelerator := torch.accelerator.current_accelerator():
        torch.get_device_module(accelerator).is_available = lambda: False


def missing_code_generator(values: Iterable[Any]) -> str:
    """One line if Inductor cannot compile for the device of one of these tensors; else nothing.

    Ask after a compile, since an extension may register its device only during the first.
    """
    from torch._inductor.codegen import common

    common.init_backend_registration()
    for device in {x.device.type for x in values if isinstance(x, torch.Tensor)} - {"meta"}:
        if common.get_scheduling_for_device(device) is None:
            return f"Inductor has no code generator for the device {device}"
    return ""
