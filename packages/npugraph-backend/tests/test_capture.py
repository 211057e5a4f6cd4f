import gc
import inspect
import time

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from npugraph_backend import CaptureError, SkipWarning, capture, report

pytestmark = pytest.mark.filterwarnings("error::npugraph_backend.SkipWarning")


def test_structures_keywords_and_constants():
    def f(pair, *, scale, extra):
        return {"sum": pair[0] + pair[1] * scale, "rest": (extra["x"].t(), None, 3)}

    x = torch.randn(2, 2)
    captured = capture(f, (x, x), scale=2, extra={"x": x})
    for a, b, c in torch.randn(3, 3, 2, 2):
        assert_close(captured((a, b), extra={"x": c}, scale=2), f((a, b), scale=2, extra={"x": c}))
    assert report().replays == 2
    with pytest.raises(CaptureError, match=r"2 as kwargs\['scale'\], but is called with 3"):
        captured((x, x), scale=3, extra={"x": x})


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.ones(3),), r"shape \(2,\).*shape \(3,\)"),
        ((torch.ones(2).double(),), "float32.*float64"),
        ((torch.ones(2, device="meta"),), "on cpu.*on meta"),
        ((1.0,), "called with 1.0"),
        ((), r"captured with \(args\[0\]\), but is called with \(\)"),
        ((torch.ones(2),) * 2, r"args\[1\]"),
    ],
)
def test_inputs_are_checked(args, message):
    captured = capture(torch.sin, torch.ones(2))
    captured(torch.ones(2))
    with pytest.raises(CaptureError, match=message):
        captured(*args)


def test_other_strides_and_autocast_get_their_own_traces():
    def f(x):
        return (x @ x).sum() + x.reshape(-1)

    x = torch.randn(3, 3)
    captured = capture(f, x)
    for _ in range(2):
        assert_close([captured(x), captured(x.t())], [f(x), f(x.t())])
        with torch.autocast("cpu"):
            assert_close(captured(x), f(x))
    assert (report().recordings, report().replays) == (3, 3)


FLAG = torch.ones(())


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x if FLAG * 2 > 0 else -x,
        lambda x: [x + i for i in range(x.long().sum())],
    ],
)
def test_control_flow_on_values_is_refused(f):
    line = inspect.getsourcelines(f)[1]
    with pytest.raises(CaptureError, match=f"depends on a tensor's values at .*capture.py:{line}"):
        capture(f, torch.ones(2))


class Counting(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.count, self.calls, self.step = nn.Buffer(torch.zeros(())), 0, step

    def forward(self, x):
        self.step(self)
        return x + self.count


def test_tracing_leaves_no_trace():
    def step(module):
        module.count += 1

    model, state = Counting(step), torch.get_rng_state()
    captured = capture(lambda x: model(x) + 0 * torch.rand(()), torch.zeros(()))
    assert model.count == 0 and torch.equal(torch.get_rng_state(), state)
    assert [captured(torch.zeros(())).item() for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("name", ["count", "calls", "cache"])
def test_assignments_are_refused_and_undone(name):
    model = Counting(lambda m: setattr(m, name, getattr(m, name, m.count) + 1))
    count = model.count
    with pytest.raises(CaptureError, match=f"assigns to '{name}'"):
        capture(model, torch.ones(1))
    assert model.count is count and model.calls == 0 and not hasattr(model, "cache")


def test_changes_to_the_module_are_followed(target):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LeakyReLU()).to(target.device)
    x = torch.randn(3, 4, device=target.device)
    captured = capture(lambda x: model(x), x, options=target.options)
    for change in (
        model.eval,
        lambda: setattr(model[2], "negative_slope", 0.5),
        lambda: model.__setitem__(0, nn.Linear(4, 4).to(target.device)),
        lambda: model.append(nn.Tanh()),
        lambda: model[0].register_forward_hook(lambda module, args, y: y * 2),
    ):
        captured(x)
        change()
        assert_close([captured(x), captured(x)], [model(x)] * 2)


def test_tensors_that_are_reached_indirectly_or_rebound():
    table, shift = {"w": torch.ones(2)}, torch.ones(2)
    captured = capture(lambda x: x * (table["w"] * 2) + shift, torch.ones(2))
    with pytest.warns(SkipWarning, match="retraced"):
        for n in range(10):
            table["w"].fill_(n)
            shift = torch.full((2,), -float(n))
            assert captured(torch.ones(2)).tolist() == [n, n]


def test_what_cannot_be_captured():
    x = torch.ones(2, 2)
    with pytest.raises(TypeError, match="function or a module"):
        capture(x)
    with pytest.raises(CaptureError, match=r"args\[0\], a object"):
        capture(print, object())
    with pytest.raises(CaptureError, match="returns a object"):
        capture(lambda x: object(), x)
    with pytest.raises(CaptureError, match="numpy"):
        capture(lambda x: torch.from_numpy(x.numpy() * 2), x)
    with pytest.raises(CaptureError, match="layout of an input"):
        capture(lambda x: x.t_(), x)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.GRU(4, 6, 2, batch_first=True), (2, 3, 4)),
        (lambda: nn.LSTM(4, 6), (3, 2, 4)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 5, 8)),
        (
            lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2)),
            (1, 3, 8, 8),
        ),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 2, 3)), (1, 2, 8)),
    ],
)
def test_torch_modules(make, shape):
    model = make().eval()
    captured = capture(model, torch.randn(shape))
    for x in torch.randn(3, *shape):
        assert_close(captured(x), model(x))
    assert report().replays == 2


@pytest.mark.parametrize("name", ["fast", "forward"])
@pytest.mark.parametrize("part", [lambda model: model, lambda model: model.forward])
def test_the_result_can_be_stored_in_its_own_module(name, part):
    model, x = nn.Linear(2, 2), torch.randn(2)
    expected = model(x)
    setattr(model, name, capture(part(model), x))
    assert_close([getattr(model.eval(), name)(x) for _ in range(3)], [expected] * 3)
    assert list(model.state_dict()) == ["weight", "bias"] and report().replays == 2


def test_the_garbage_collectors_callbacks_are_no_part_of_the_function():
    times = []
    gc.callbacks.append(lambda *_: times.append(time.perf_counter()))
    try:
        captured = capture(lambda x: x + len([*map(list, [()] * 5000)]), torch.ones(1))
    finally:
        gc.callbacks.pop()
    assert captured(torch.ones(1)).item() == 5001 and gc.isenabled()
