import dataclasses
import gc

import pytest
import torch

import npugraph_backend
from npugraph_backend._drivers import in_use
from npugraph_backend._drivers.cuda import CudaDriver


@dataclasses.dataclass
class Target:
    name: str
    device: torch.device
    options: dict = dataclasses.field(default_factory=dict)


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    npugraph_backend.reset()
    torch.manual_seed(0)


@pytest.fixture
def npu():
    """`torch.npu` of the fake NPU, with no event noted yet."""
    gc.collect()
    torch.npu.events.clear()
    yield torch.npu
    npugraph_backend.reset()


def use_cuda_driver(monkeypatch, device):
    """On the fake NPU."""
    from torch_npu import memory

    driver = CudaDriver(device)
    driver.api = torch.npu
    monkeypatch.setitem(in_use, device, driver)
    for name, function in {
        "_cuda_clearCublasWorkspaces": lambda: torch.npu.events.append("workspaces"),
        "_cuda_endAllocateToPool": lambda index, pool: None,
        "_cuda_releasePool": lambda index, pool: None,
        "_construct_CUDA_Tensor_From_Storage_And_Metadata": memory.tensor_from_metadata,
    }.items():
        monkeypatch.setattr(torch._C, name, function, raising=False)


DEVICES = [
    pytest.param("npu", marks=pytest.mark.npu),
    pytest.param("cuda-on-fake", marks=pytest.mark.fake_npu),
    pytest.param("cuda", marks=pytest.mark.cuda),
]


def target_for(name, monkeypatch):
    if name in ("cpu", "python-loop"):
        return Target(name, torch.device("cpu"), {} if name == "cpu" else {"cpu_native": False})
    device = torch.device("cuda" if name == "cuda" else "npu", 0)
    if name == "cuda-on-fake":
        use_cuda_driver(monkeypatch, device)
    return Target(name, device)


@pytest.fixture(params=["cpu", "python-loop", *DEVICES])
def target(request, monkeypatch):
    """Each driver."""
    return target_for(request.param, monkeypatch)


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    """A device of each driver that captures streams."""
    return target_for(request.param, monkeypatch).device
