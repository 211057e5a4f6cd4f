"""What is particular to device graphs and to the NPU, as seen from inside the fake NPU."""

import gc
import inspect
import sys
import warnings

import pytest
import torch
from torch import nn
from torch._inductor import compile_fx
from torch._inductor.cudagraph_utils import PlaceholderInfo
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import npugraph_backend
from npugraph_backend import SkipWarning, capture, npugraphify, report
from npugraph_backend._options import Options
from npugraph_backend._replay.partition import partition

pytestmark = [
    pytest.mark.fake_npu,
    pytest.mark.filterwarnings("error::npugraph_backend.SkipWarning"),
]
ops = torch.ops.npu


def ones(*shape):
    return torch.ones(shape, device="npu")


def randn(*shape):
    return torch.randn(shape, device="npu")


def test_the_fake_punishes_a_naive_driver(npu):
    x, pool, graphs, outputs = ones(2), npu.graph_pool_handle(), [], []
    for _ in range(2):
        graphs.append(npu.NPUGraph())
        with npu.stream(npu.Stream()):
            graphs[-1].capture_begin(pool, "thread_local")
            outputs.append((x * 2).sin().cos() if outputs else (x * 3 + 1) * 2)
            graphs[-1].capture_end()
    assert outputs[0].isnan().all()
    graphs[1].replay()
    assert_close(outputs[1], (x * 2).sin().cos())
    graphs[0].replay()
    assert outputs[0].tolist() == [8, 8] and outputs[1].tolist() == [4, 4]
    x.data = ones(2)
    with pytest.raises(AssertionError, match="freed"):
        graphs[0].replay()


def test_an_aclop_operator_is_cut_out_and_leaves_all_as_it_was(npu):
    def f(x):
        return ops.legacy(x.add_(1).sin()).cos() + torch.rand_like(x)

    def run(function):
        torch.manual_seed(0)
        x = ones(4)
        return [function(x) for _ in range(4)], x

    captured = capture(f, ones(4))
    with pytest.warns(SkipWarning, match="allow_internal_format = False"):
        assert_close(run(captured), run(f))
    (skip,) = report().skips
    assert (skip.cause, skip.line) == ("aclop", inspect.getsourcelines(f)[1] + 1)
    assert (report().recordings, report().replays) == (2, 4)
    assert npu.current_stream() is npu.default_stream() and not npu.is_current_stream_capturing()
    assert gc.isenabled()


def test_a_failed_capture_is_not_tried_again(npu):
    calls = []
    recorded = npugraphify(lambda a: calls.append(1) or [ops.legacy(a[0])])
    with pytest.warns(SkipWarning, match="aclop"):
        for x in randn(4, 2):
            assert_close(recorded([x])[0], x + 1)
    assert len(calls) == 5 and report().graphs[0].unrecorded_calls == 4


def test_task_queue(npu, monkeypatch):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    with pytest.warns(SkipWarning, match="Set TASK_QUEUE_ENABLE to 1 or 0"):
        assert capture(torch.neg, ones(1))(ones(1)) == -1
    assert not npu.graphs


def test_stream_budget_and_shared_pool(npu):
    recorded = npugraphify(lambda a: [a[0] + 1], options={"npu_stream_budget": 2})
    with pytest.warns(SkipWarning, match="npu_stream_budget=2"):
        for size in (1, 2, 3, 4, 1):
            recorded([ones(size)])
    assert len(npu.graphs) == 2 and len({graph.pool for graph in npu.graphs}) == 1
    npugraph_backend.reset()
    gc.collect()
    assert not npu.graphs


def test_warm_up_and_replays_are_ordered_between_streams(npu):
    seen = []
    recorded = npugraphify(lambda a: seen.append(npu.current_stream()) or [a[0] + 1])
    recorded([ones(1)])
    side = seen[0]
    assert side is not npu.default_stream()
    assert npu.default_stream() in side.waited_for and side in npu.default_stream().waited_for
    other = npu.Stream()
    with npu.stream(other):
        recorded([ones(1)])
    assert other.waited_for == [npu.default_stream()]


def test_inside_the_callers_own_capture(npu):
    x, graph = ones(2), npu.NPUGraph()
    captured = capture(torch.neg, x)
    captured(x)
    with npu.stream(npu.Stream()):
        graph.capture_begin(npu.graph_pool_handle(), "thread_local")
        y = captured(x)
        graph.capture_end()
    x.fill_(3)
    graph.replay()
    assert y.tolist() == [-3, -3]


def test_lengths_are_updated_in_one_recording(npu):
    def f(x, n):
        y = ops.npu_fused_infer_attention_score(x.sin(), actual_seq_lengths_kv=[n, n + 1])
        return ops.npu_fused_infer_attention_score(y, actual_seq_lengths_kv=[2 * n])

    compiled = torch.compile(f, backend="npugraph", dynamic=True)
    for n in range(2, 7):
        x = randn(11)
        assert_close(compiled(x, n), f(x, n))
    assert (report().recordings, report().replays) == (1, 4)
    (graph,) = npu.graphs
    assert graph.graph_dispatch_mode.update_stream.waited_for == [npu.default_stream()] * 4


def test_a_length_that_is_also_an_operand_needs_its_own_recording(npu):
    def f(x, n):
        return ops.npu_fused_infer_attention_score(x + (n + 1), actual_seq_lengths_kv=[n + 1])

    compiled, x = torch.compile(f, backend="npugraph", dynamic=True), randn(11)
    for n in (2, 3, 2, 3):
        assert_close(compiled(x, n), f(x, n))
    assert report().recordings == 2


def compile_for(function, *examples):
    return torch.compile(function, backend="npugraph", fullgraph=True)


@pytest.mark.parametrize("way", [capture, compile_for])
def test_lengths_in_a_host_tensor(npu, way):
    def decode(query, cache, lengths):
        out = torch.empty_like(query)
        torch.ops.atb._npu_paged_attention(query * 2, cache, cache, 1, 1, 1.0, cache, lengths, out)
        return out + 1

    function = way(decode, ones(2), ones(2), torch.tensor([1, 2]))
    for n in range(3):
        assert function(ones(2), ones(2), torch.tensor([n, 2])).tolist() == [2 * n + 6] * 2
    assert report().replays == 2


def attend(x, lengths):
    return ops.npu_fusion_attention_v3(x.sin(), "TND", lengths).cos()


def test_lengths_stay_on_the_host_in_training(npu):
    compiled = torch.compile(attend, backend="npugraph")
    for n in (2, 3, 4):
        x, lengths = randn(4).requires_grad_(), torch.tensor([n, 4])
        found = [(y := f(x, lengths), torch.autograd.grad(y.sum(), x)) for f in (compiled, attend)]
        assert_close(*found)
    assert (report().recordings, report().replays) == (2, 4)


def test_an_old_cann_leaves_out_only_the_attention(npu, monkeypatch):
    monkeypatch.setattr(sys.modules["torch_npu.npu.utils"], "_is_gte_cann_version", lambda _: False)
    compiled, x = torch.compile(attend, backend="npugraph"), randn(4)
    with pytest.warns(SkipWarning, match="attention_v3.default reads a tensor on the CPU"):
        for n in (2, 3):
            assert_close(compiled(x, torch.tensor([n])), attend(x, torch.tensor([n])))
    assert (report().recordings, report().replays) == (2, 2)


def test_trees_do_not_get_attention_with_constant_lengths(npu):
    def f(x):
        return ops.npu_fused_infer_attention_score(x, actual_seq_lengths_kv=[3])

    compiled = torch.compile(f, backend="npugraph", options={"trees": True})
    with pytest.warns(SkipWarning, match="no graph-tree manager"):
        assert_close([compiled(ones(2)) for _ in range(2)], [ones(2) * 3] * 2)
    assert report().graphs[0].driver == "npu"


@pytest.mark.parametrize(("other_users", "recordings"), [([], 1), (["add"], 3)])
def test_install_follows_inductors_update_plan(npu, other_users, recordings):
    name = "npu_fused_infer_attention_score"

    def call(args):
        x, n = args
        return [getattr(ops, name)(x + n * len(other_users), actual_seq_lengths_kv=[n])]

    source = {"kind": "list", "items": [{"kind": "input", "index": 1}]}
    call._torch_npu_aclgraph_update_plan = [
        {"op": f"{name}.default", "updates": {"actual_seq_lengths_kv": source}}
    ]
    users = [PlaceholderInfo(user, None, [], None) for user in (name, *other_users)]
    placeholders = [PlaceholderInfo(f"arg{i}", None, users, None) for i in range(2)]
    npugraph_backend.install()
    try:
        recorded = compile_fx.cudagraphify(
            call, device_index=0, is_backward=False, is_inference=True, placeholders=placeholders
        )
    finally:
        npugraph_backend.uninstall()
    for n in (2, 3, 4, 2):
        assert_close(recorded([ones(2), n]), call([ones(2), n]))
    assert report().recordings == recordings


def test_an_operator_that_fails_twice_is_cut_out_everywhere(npu):
    def f(x):
        for _ in range(12):
            x = ops.legacy(x.sin())
        return x

    captured = capture(f, ones(2))
    with pytest.warns(SkipWarning, match="aclop"):
        assert_close([captured(ones(2)) for _ in range(4)], [f(ones(2))] * 4)
    assert report().recordings == 12


def test_private_formats_are_never_taken_for_strided_memory(npu, monkeypatch):
    def shared(args):
        return [y := args[0] * 2, y[0]]

    monkeypatch.setattr("torch_npu.get_npu_format", lambda tensor: 29 if tensor.dim() else 2)
    monkeypatch.delattr("torch_npu._C._construct_storage_from_data_pointer")
    alone, both = npugraphify(lambda a: [a[0] * 2]), npugraphify(shared)
    with pytest.warns(SkipWarning, match="private format"):
        for x in randn(3, 2, 2):
            assert_close(alone([x]) + both([x]), [x * 2, x * 2, x[0] * 2])
    assert report().replays == 2


@pytest.mark.parametrize("device", ["cuda-on-fake"], indirect=True)
def test_a_capture_starts_with_no_cache_and_no_workspace(npu, device):
    def f(args):
        npu.events.append("captured" if npu.is_current_stream_capturing() else "warm-up")
        return [args[0] + 1]

    npugraphify(f)([ones(2)])
    assert npu.events == ["warm-up", "empty cache", "workspaces", "captured", "workspaces"]


@pytest.mark.parametrize("most", [1, 2], ids=["backward unrecorded", "recorded"])
def test_attention_finds_its_seed_where_cuda_reads_it(npu, most):
    warnings.filterwarnings("ignore", ".*max_recordings")
    aten, right = torch.ops.aten, []

    def forward(q, k, v, *_, **__):
        where = q.device if npu.is_current_stream_capturing() else "cpu"
        seeds = [torch.zeros((), dtype=torch.int64, device=where) for _ in range(2)]
        return (q + k + v).transpose(1, 2).contiguous().transpose(1, 2), ones(2, 2, 32), *seeds

    def backward(grad, q, k, v, bias, out, lse, seed, *_, **__):
        right.append(seed.is_cpu != npu.is_current_stream_capturing())
        return *(grad.transpose(1, 2).contiguous().transpose(1, 2) * 1 for _ in range(3)), None

    def f(x):
        return aten._scaled_dot_product_efficient_attention(x * 2, x * 3, x * 4, None, True, 0.1)[0]

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", forward, "PrivateUse1")
        library.impl("_scaled_dot_product_efficient_attention_backward", backward, "PrivateUse1")
        compiled = torch.compile(f, backend="npugraph", options={"max_recordings": most})
        for _ in range(3):
            compiled(randn(2, 2, 8, 8).requires_grad_()).sum().backward()
    assert right == [True] * (4 - most) and report().recordings == most


def test_static_kernels_wrap_the_warm_up_on_request_and_leave_no_folder(npu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for options in ({}, {"npu_static_kernels": True}):
        recorded = npugraphify(lambda a: [a[0] + 1], options=options)
        for _ in range(3):
            recorded([ones(1)])
    ((_, capturing, folder),) = (event for event in npu.events if event[0] == "dump")
    assert not capturing and not folder.exists() and not any(tmp_path.iterdir())


def test_zero_copy_reuses_memory_that_other_graphs_leave_alone(npu):
    x = ones(2)
    first, second = (capture(f, x, options={"copy_outputs": False}) for f in (torch.neg, torch.exp))
    first(x), second(x)
    y = first(x)
    second(x)
    assert y.tolist() == [-1, -1]
    assert first(x * 2).data_ptr() == y.data_ptr()


def test_parameters_are_used_in_place_until_they_keep_moving(npu):
    recorded, x = npugraphify(lambda a: [a[0] * a[1]], [1]), ones(1024)
    recorded([x, ones(1024)])
    assert report().graphs[0].memory_bytes == 2 * x.nbytes  # One input's copy, and the result.
    with pytest.warns(SkipWarning, match="keeps moving"):
        for n in range(12):
            assert recorded([x, x * n])[0][0] == n
    assert report().recordings == 1 and report().replays == 9


def test_trees_are_told_the_kind_of_each_graph(npu):
    compiled = torch.compile(nn.Linear(2, 2).npu(), backend="npugraph", options={"trees": True})
    compiled(ones(1, 2)).sum().backward()
    with torch.no_grad():
        compiled(ones(1, 2))
    kinds = [(settings["is_backward"], settings["is_inference"]) for _, _, settings in npu.events]
    assert kinds == [(False, False), (True, False), (False, True)]
    assert len(npu.events[0][1]) == 2 and not npu.graphs
    npugraph_backend.mark_step_begin()
    torch.compiler.reset()
    assert npu.events[3:] == ["step", "reset trees"]


def test_install_is_reversible(npu):
    original = compile_fx.cudagraphify
    npugraph_backend.install()
    npugraph_backend.install()
    try:
        assert npu.events[:2] == ["dynamo", "inductor"]
        settings = dict.fromkeys(inspect.signature(original).parameters, ())
        settings.update(model=lambda a: [a[0] * a[1]], static_input_idxs=[0, 1], device_index=0)
        settings.update(is_backward=True, is_inference=False)
        backward, weight = compile_fx.cudagraphify(**settings), nn.Parameter(ones(2))
        saved = randn(4, 2)
        assert_close([backward([weight, x])[0] for x in saved], list(saved))
        (graph,) = report().graphs
        assert (graph.kind, graph.recordings, graph.replays) == ("backward", 1, 3)
    finally:
        npugraph_backend.uninstall()
    assert compile_fx.cudagraphify is original


@pytest.mark.parametrize(
    ("other", "options", "causes"),
    [
        (lambda: torch.empty(4, device="cuda:0"), {}, []),
        (lambda: torch.empty(()), {}, ["cpu_scalar"]),
        (lambda: torch.empty(()), {"cpu_scalars": True}, []),
        (lambda: torch.empty(4), {"cpu_scalars": True}, ["cpu_node"]),
        (lambda: torch.empty(4, device="cuda:1"), {}, ["several_devices"]),
    ],
)
def test_graphs_on_mixed_devices_are_cut(other, options, causes):
    aten = torch.ops.aten
    with FakeTensorMode():
        graph = make_fx(lambda x, y: aten.cos(aten.copy(aten.sin(x), y) if y.dim() else x))(
            torch.empty(4), torch.empty(4)
        ).graph
        # The devices are set afterwards, since tracing would start CUDA.
        for node in graph.nodes:
            if node.op != "output":
                node.meta["val"] = (
                    other() if node.name == "y_1" else torch.empty(4, device="cuda:0")
                )
    parts = partition(graph, Options(**options), {})
    assert [skip.cause for skip in parts.skips.values()] == causes
    recorded = [device is not None for _, device in parts.pieces]
    assert recorded == ([True, False, True] if causes else [True])
