"""The driver of each device."""

from __future__ import annotations

import torch

from .._ledger import ledger
from .base import Driver
from .cpu.driver import CpuDriver
from .cuda import CudaDriver
from .npu import NpuDriver

DRIVERS: dict[str, type[Driver]] = {"cpu": CpuDriver, "cuda": CudaDriver, "npu": NpuDriver}


def has_driver(device: torch.device) -> bool:
    return device.type in DRIVERS


def driver_for(device: torch.device) -> Driver:
    if device not in ledger.drivers:
        ledger.drivers.setdefault(device, DRIVERS[device.type](device))
    return ledger.drivers[device]
