"""Regions on an accelerator, whatever it is called. They need no code generator for it."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.parametrize(
    "device",
    [pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("npu", marks=pytest.mark.npu)],
)


def blocks(device):
    layers = (nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.25)) for _ in range(3))
    return nn.Sequential(*layers).to(device), torch.randn(4, 8, device=device)


def test_training_with_dropout_and_two_forwards(pair, compiles, same_gradients, device):
    model, x = blocks(device)
    model, eager = pair(model, backend="aot_eager")
    for net in (model, eager):
        torch.manual_seed(1)
        sum(net(x.detach().requires_grad_() + n).square().sum() for n in range(2)).backward()
    same_gradients(model, eager)
    assert compiles(model) == [1]


def test_the_devices_autocast_gets_code_of_its_own(pair, compiles, device):
    model, x = blocks(device)
    model, eager = pair(model.eval(), backend="aot_eager")
    with torch.no_grad():
        for enabled in (False, True, False):
            with torch.autocast(device, torch.float16, enabled=enabled):
                assert_close(model(x), eager(x))
    assert compiles(model) == [3]  # Under autocast, the later blocks get half precision.


def test_decoding(llama, pair, compiles, device):
    model, eager = pair(llama(2).to(device), backend="aot_eager")
    prompt = torch.tensor([[1, 5, 9]], device=device)
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False}
    assert_close(model.generate(prompt, **options), eager.generate(prompt, **options))
    assert len(compiles(model)) == 1
