"""On a device, what a forward saves stays in its pool. No order of calls may spoil it."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from npugraph_backend import report, reset

pytestmark = pytest.mark.filterwarnings("error::npugraph_backend.SkipWarning")


def agree(device, program, **settings):
    """`program` takes a model and a source of inputs. Gives the recordings of each kind."""
    ours = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.GELU()).to(device)
    eager = copy.deepcopy(ours)
    compiled = torch.compile(ours, backend="npugraph", **settings)
    for function in (compiled, eager):
        torch.manual_seed(0)
        program(function, lambda rows=8: torch.randn(rows, 64).to(device).requires_grad_())
    grads = [[p.grad for p in model.parameters()] for model in (ours, eager)]
    assert_close(*grads, rtol=1e-3, atol=1e-4)
    return {graph.kind: graph.recordings for graph in report().graphs}


def test_a_loop_of_forwards_has_a_bounded_number_of_recordings(device):
    def program(model, rand):
        for steps in (9, 9, 1):
            x = rand()
            for _ in range(steps):
                x = model(x) + x
            x.square().mean().backward()

    assert agree(device, program) == {"forward": 5, "backward": 5}


def test_a_retained_graph_keeps_its_activations(device):
    def program(model, rand):
        model(rand()).sum().backward()
        kept = model(rand()).square().sum()
        kept.backward(retain_graph=True)
        model(rand()).sum().backward()
        kept.backward()

    assert agree(device, program) == {"forward": 2, "backward": 2}


def test_activations_outlive_their_recording(device):
    def program(model, rand):
        model(rand()).sum().backward()
        loss = model(rand()).square().sum()
        reset()
        gc.collect()
        torch.get_device_module(device).empty_cache()
        model(rand()).sum().backward()
        loss.backward()

    agree(device, program)


def test_a_hook_gets_activations_of_its_own(device):
    def program(model, rand):
        model(rand()).sum().backward()
        seen = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t) or t, lambda t: t):
            loss = model(rand()).square().sum()
        assert seen and not any(hasattr(t.untyped_storage(), "npugraph_graph") for t in seen)
        model(rand()).sum().backward()
        loss.backward()

    assert agree(device, program) == {"forward": 2, "backward": 2}


@pytest.mark.parametrize("order", [1, -1], ids=["growing", "shrinking"])
def test_shapes_share_their_memory(device, order):
    held = []

    def program(model, rand):
        for rows in [*range(8192, 8200)][::order] * 2:
            model(rand(rows)).square().mean().backward()
            held.append(sum(graph.memory_bytes for graph in report().graphs))

    assert agree(device, program, dynamic=True) == {"forward": 8, "backward": 8}
    assert max(held) <= 1.5 * held[0]


def test_deterministic_mode_does_not_wipe_the_inputs(device, monkeypatch):
    def program(model, rand):
        for _ in range(3):
            model(rand()).sum().backward()

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        agree(device, program)
        assert torch.utils.deterministic.fill_uninitialized_memory
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.fake_npu
def test_a_step_copies_no_activation_and_batches_the_rest():
    from torch_npu.kernels import launches

    model = nn.Sequential(nn.Embedding(9, 8), *(nn.Linear(8, 8) for _ in range(6)), nn.Tanh()).npu()
    compiled, ids = torch.compile(model, backend="npugraph"), torch.arange(9).npu()
    for _ in range(2):
        model.zero_grad()
        with launches() as log:
            y = compiled(ids)
            y.backward(y.detach())
    copies = [one for one in log if "copy" in one.name and not one.replayed]
    weights = sum(p.nbytes for p in model.parameters())
    # In: ids; out: y. In: ids, y and its gradient; out: the weights' gradients.
    assert sum(one.nbytes for one in copies) == 2 * ids.nbytes + 3 * y.nbytes + weights
    assert len(copies) == 5
