import pytest
import torch

from .support import heard


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    heard.clear()
