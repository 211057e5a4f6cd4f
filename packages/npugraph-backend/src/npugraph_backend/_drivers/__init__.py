"""The driver of each device."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .base import Driver
from .cpu import build
from .cpu.driver import CpuDriver
from .cuda import CudaDriver
from .npu import NpuDriver

DRIVERS: dict[str, type[Driver]] = {"cpu": CpuDriver, "cuda": CudaDriver, "npu": NpuDriver}
in_use: dict[torch.device, Driver] = {}


def has_driver(device: torch.device) -> bool:
    return device.type in DRIVERS


def driver_for(device: torch.device) -> Driver:
    if device not in in_use:
        in_use.setdefault(device, DRIVERS[device.type](device))
    return in_use[device]


def mark_step() -> None:
    Driver.step += 1
    for driver in list(in_use.values()):
        driver.mark_step()


def reset() -> None:
    Driver.step = 0
    for driver in list(in_use.values()):
        driver.reset()


def native_guard_check() -> Callable[..., Callable[[], bool]] | None:
    """The C++ form of `capture`'s guard check, if a driver has already built it."""
    return getattr(build.loaded(), "GuardCheck", None)
