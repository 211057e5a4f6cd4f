import dataclasses

import pytest
import torch

import npugraph_backend
from npugraph_backend._drivers import driver_for, in_use
from npugraph_backend._drivers.cuda import CudaDriver
from npugraph_backend._drivers.npu import NpuDriver

from . import simulated

CPU = torch.device("cpu")


@dataclasses.dataclass
class Target:
    name: str
    device: torch.device = CPU
    options: dict = dataclasses.field(default_factory=dict)


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    npugraph_backend.reset()
    torch.manual_seed(0)


@pytest.fixture
def npu(monkeypatch):
    """The NPU driver records CPU tensors, on the simulated device."""
    device = simulated.Device()
    simulated.install_torch_npu(monkeypatch, device)
    driver_for(CPU)
    monkeypatch.setitem(in_use, CPU, NpuDriver(CPU))
    yield device
    npugraph_backend.reset()


@pytest.fixture(
    params=[
        "cpu",
        "python-loop",
        "simulated-npu",
        "simulated-cuda",
        pytest.param("cuda", marks=pytest.mark.cuda),
    ]
)
def target(request, monkeypatch):
    name = request.param
    if name.startswith("simulated"):
        device = request.getfixturevalue("npu")
        if name == "simulated-cuda":
            in_use[CPU] = CudaDriver(CPU)
            in_use[CPU].api = device
            clear = lambda: device.events.append("workspaces")  # noqa: E731
            monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", clear, raising=False)
    if name == "cuda":
        return Target(name, torch.device("cuda", 0))
    return Target(name, options={"cpu_native": False} if name == "python-loop" else {})
