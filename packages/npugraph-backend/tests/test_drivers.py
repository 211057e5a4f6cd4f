"""The self-test's cases, and the rest of the core, on every driver."""

import gc
import inspect
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from npugraph_backend import SkipError, SkipWarning, capture, npugraphify, report, reset
from npugraph_backend._selftest.cases import CASES
from npugraph_backend._selftest.run import check

pytestmark = pytest.mark.filterwarnings("error::npugraph_backend.SkipWarning")
ENGINES = {"cpu": "cpu, C++ loop", "python-loop": "cpu, Python loop", "npu": "npu"}


@pytest.mark.parametrize("name", CASES)
def test_case(name, target, monkeypatch):
    engines = set()

    def spy():
        engines.update(graph.driver for graph in report().graphs)
        return report()

    monkeypatch.setattr("npugraph_backend._selftest.run.report", spy)
    check(name, target.device, target.options)
    assert engines - {"cpu"} == {ENGINES.get(target.name, "cuda")}


def test_a_skip_is_told_once_with_its_line_and_strict_raises(target):
    def f(x):
        return x.sin()[x > 0].sum() + x.cos()

    line = inspect.getsourcelines(f)[1] + 1
    compiled = torch.compile(f, backend="npugraph", fullgraph=True, options=target.options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in torch.randn(3, 8, device=target.device):
            assert_close(compiled(x), f(x))
    (warning,) = (w for w in caught if w.category is SkipWarning)
    (skip,) = report().skips
    assert (warning.filename, warning.lineno) == (skip.file, skip.line) == (__file__, line)
    assert skip.cause == "data_dependent_shape" and "torch.where" in skip.remedy
    (graph,) = report().graphs
    assert 0 < graph.recorded_operators < graph.operators and graph.recordings == 2
    with pytest.raises(SkipError, match=f"test_drivers.py:{line}"):
        capture(f, x, options={"strict": True})


def test_report_and_reset(target):
    layer, x = nn.Linear(8, 8).to(target.device), torch.ones(2, 8, device=target.device)
    compiled = torch.compile(lambda x: layer(x).sin(), backend="npugraph", options=target.options)
    for forget in (reset, torch.compiler.reset):
        with torch.no_grad():
            for _ in range(3):
                compiled(x)
        (graph,) = report().graphs
        assert (graph.kind, graph.recordings, graph.replays) == ("inference", 1, 2)
        assert graph.memory_bytes >= x.nbytes and "2 replays" in str(report())
        forget()
        assert report().graphs == ()


def test_dropping_a_function_frees_its_place_and_its_weights(target):
    x = torch.ones(4, device=target.device)
    for _ in range(3):
        layer = nn.Linear(4, 4).to(target.device)
        captured = capture(layer, x, options=target.options | {"max_recordings": 1})
        assert_close([captured(x), captured(x)], [layer(x)] * 2)
        assert report().replays == 1
        weight = weakref.ref(layer.weight)
        del layer, captured
        gc.collect()
        assert weight() is None


def test_a_recording_keeps_no_input_alive(target):
    recorded = npugraphify(lambda a: [a[0] * a[1]], [1], options=target.options)
    args = [torch.ones(4, device=target.device) for _ in range(2)]
    storages = [StorageWeakRef(arg.untyped_storage()) for arg in args]
    recorded(args)
    assert args == [] and all(storage.expired() for storage in storages)


def test_npugraphify_finds_writes_and_closures(target):
    scale = torch.ones(3, device=target.device)

    def f(args):
        x, n = args
        return [x.mul_(scale) + n, None, n * 2]

    recorded = npugraphify(f, options=target.options)
    for n in (1, 1, 2.5, 1, 2.5):
        scale.add_(1)
        ours = torch.randn(3, device=target.device)
        theirs = ours.clone()
        assert_close((recorded([ours, n]), ours), (f([theirs, n]), theirs))
        assert ours._version > 0
    assert (report().recordings, report().replays) == (2, 3)


@pytest.mark.parametrize("read", [lambda x: x.sum().item(), lambda x: sum(x.tolist())])
def test_npugraphify_does_not_freeze_a_value(target, read):
    recorded = npugraphify(lambda a: [a[0] + read(a[0])], options=target.options)
    with pytest.warns(SkipWarning, match="on the host"):
        for x in torch.randn(3, 4, device=target.device):
            assert_close(recorded([x])[0], x + x.sum())
    assert [skip.file for skip in report().skips] == [__file__]


def test_offsets_into_a_storage(target):
    def f(args):
        return [args[0].as_strided((2,), (1,), 4) * 2]

    recorded = npugraphify(f, options=target.options)
    for start in (3, 3, 2, 2):
        x = torch.randn(10, device=target.device)[start : start + 5]
        assert_close(recorded([x]), f([x]))
    assert report().replays == 2


def test_special_tensors_run_unrecorded(target):
    recorded = npugraphify(lambda a: [a[0] * 2], options=target.options)
    z = torch.randn(2, 2, dtype=torch.complex64, device=target.device)
    recorded([z])
    with pytest.warns(SkipWarning, match="plain dense"):
        # An NPU has no sparse tensors.
        for x in (z.conj(), *([] if target.device.type == "npu" else [z.to_sparse()])):
            assert_close(recorded([x])[0], x * 2)


def test_changing_a_saved_parameter_is_noticed(target):
    layer = nn.Linear(4, 4).to(target.device)
    compiled = torch.compile(layer, backend="npugraph", options=target.options)
    for _ in range(2):
        y = compiled(torch.ones(2, 4, device=target.device, requires_grad=True))
        layer.weight.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            y.sum().backward()


@pytest.mark.parametrize("f", [lambda x: x.exp(), lambda x: (y := x * 2, y.view(4).sin())])
def test_changing_a_saved_output_is_noticed(target, f):
    compiled = torch.compile(f, backend="npugraph", options=target.options)
    for _ in range(2):
        outputs = compiled(torch.ones(2, 2, device=target.device, requires_grad=True))
        outputs[0].detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            outputs[-1].sum().backward()


def test_past_a_few_shapes_only_those_that_recur_are_recorded(target):
    def call(size):
        x = torch.randn(size, device=target.device)
        torch.testing.assert_close(function([x]), [x.neg()])

    function = npugraphify(lambda a: [a[0].neg()], options=target.options)
    with pytest.warns(SkipWarning, match="over 16 shapes") as caught:
        for size in range(1, 41):
            call(size)
    assert (len(caught), report().recordings) == (1, 16)
    for _ in range(3):
        call(40)
    assert (report().recordings, report().replays) == (17, 1)

    reset()
    function = npugraphify(lambda a: [a[0].neg()], options=target.options | {"strict": True})
    for size in range(1, 21):
        call(size)
    assert report().recordings == 20


def test_the_cap_names_the_graph_that_fills_it(target):
    def greedy(args):
        return [args[0].neg()]

    options = target.options | {"max_recordings": 2}
    first, second = npugraphify(greedy, options=options), npugraphify(lambda a: a, options=options)
    for size in (1, 2):
        first([torch.ones(size, device=target.device)])
    with pytest.warns(SkipWarning, match=r"inputs of greedy, which holds the most.*reset"):
        second([torch.ones(1, device=target.device)])


@pytest.mark.parametrize("recompute", [False, True])
def test_a_float32_part_under_autocast_has_a_float32_backward(target, recompute):
    def route(x, weight):
        with torch.autocast(target.device.type, enabled=False):
            return (x @ weight).softmax(-1)

    def f(x, weight):
        return checkpoint(route, x, weight, use_reentrant=False) if recompute else route(x, weight)

    x, weight = (torch.randn(8, 8, device=target.device, requires_grad=True) for _ in range(2))
    found = []
    for function in [torch.compile(f, backend="npugraph", options=target.options)] * 2 + [f]:
        with torch.autocast(target.device.type):
            scores = function(x, weight)
        found.append(torch.autograd.grad(scores.square().sum(), weight))
    assert_close(found[:2], found[2:] * 2)


def test_a_clone_is_saved_before_its_source_is_written_to(target):
    def f(x, weight):
        y = x.clone() * weight
        x.mul_(3)
        return y

    compiled = torch.compile(f, backend="npugraph", options=target.options)
    weight = torch.ones(4, device=target.device, requires_grad=True)
    for x in torch.randn(2, 4, device=target.device):
        assert_close(torch.autograd.grad(compiled(x.clone(), weight).sum(), weight), (x,))


def test_a_float_that_changes_is_followed(target):
    warnings.simplefilter("ignore", SkipWarning)
    layer = nn.LeakyReLU()

    def f(x):
        return layer(x).clamp(max=layer.negative_slope) * layer.negative_slope

    compiled = torch.compile(f, backend="npugraph", options=target.options)
    for layer.negative_slope in (0.1, 0.2, 0.3, 0.1):
        x = torch.randn(8, device=target.device)
        assert_close(compiled(x), f(x))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.eps, self.scale = 0.5, 2.0

    def forward(self, x):
        return (x * self.scale + self.eps * self.scale).sin() / self.eps * (x > self.eps)


def test_dynamic_floats_cut_the_graph_only_once_they_change(device):
    def check():
        for x in torch.randn(3, 8, device=device):
            x.requires_grad_()
            assert_close(*((y := f(x), torch.autograd.grad(y.sum(), x)) for f in (compiled, model)))

    model = Scaled()
    compiled = torch.compile(model, backend="npugraph", dynamic=True)
    check()
    assert (report().recordings, report().replays) == (2, 4)
    with pytest.warns(SkipWarning, match="on the CPU"):
        for model.scale, model.eps in ((3.0, 0.5), (-0.0, 0.5), (2.0, 0.25), (2.0, 0.5)):
            check()


def test_a_wrapped_operator_that_is_unsafe_to_capture_is_cut_out(device):
    @torch.library.custom_op(
        "driver_tests::unsafe", mutates_args=("xs",), tags=(torch.Tag.cudagraph_unsafe,)
    )
    def unsafe(xs: list[torch.Tensor]) -> None:
        xs[0].add_(len(calls))
        calls.append(None)

    def f(x):
        unsafe([y := x.sin()])
        return y

    calls, x, compiled = [], torch.zeros(2, device=device), torch.compile(f, backend="npugraph")
    with pytest.warns(SkipWarning, match="unsafe.default cannot be recorded"):
        assert_close([compiled(x) for _ in range(3)], [x, x + 1, x + 2])
