"""Usage: probe (device | Inductor) DEVICE. Exits with 2 if it cannot be used."""

from __future__ import annotations

import importlib
import platform
import sys
import traceback

import torch


def describe(device: str) -> str:
    if device == "npu":
        importlib.import_module("torch_npu")
    torch.ones(1, device=device).add(1).cpu()
    if device == "cpu":
        name = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    else:
        name = torch.get_device_module(device).get_device_name()
    return f"{name}, torch {torch.__version__}"


def compile_a_kernel(device: str) -> str:
    x = torch.randn(8, device=device)
    torch.testing.assert_close(torch.compile(lambda x: x.sin() + 1)(x), x.sin() + 1)
    return f"it compiles for {device}"


def fail(error: Exception, code: int) -> None:
    """Ends with the error's first line, since torch's own last lines are general advice."""
    traceback.print_exception(error)
    error = getattr(error, "inner_exception", error)
    first = str(error).strip().partition("\n")[0]
    print(f"{type(error).__name__}: {first}", file=sys.stderr)
    sys.exit(code)


if __name__ == "__main__":
    what, device = sys.argv[1:]
    try:
        print(describe(device) if what == "device" else compile_a_kernel(device))
    except Exception as error:
        fail(error, 2)
