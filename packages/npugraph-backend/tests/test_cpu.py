"""The CPU driver's kernels, memory plan and build."""

import gc
import itertools
import math
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from npugraph_backend import SkipWarning, capture, npugraphify, report
from npugraph_backend._drivers.cpu import build
from npugraph_backend._drivers.cpu.plan import lay_out

pytestmark = pytest.mark.filterwarnings("error::npugraph_backend.SkipWarning")
aten = torch.ops.aten


def replayed(f, *args, own_kernels=True):
    """The result of a replay, which was recorded on other values."""
    recorded = npugraphify(lambda a: [f(*a)], options={"cpu_exact": not own_kernels})
    others = [torch.empty(a.untyped_storage().nbytes() // a.itemsize, dtype=a.dtype) for a in args]
    recorded(
        [o.fill_(1).as_strided(a.shape, a.stride()) for o, a in zip(others, args, strict=True)]
    )
    before = report().replays
    (result,) = recorded(list(args))
    assert report().replays == before + 1
    return result


@st.composite
def tensors(draw, *shape):
    """With its dimensions in any order in memory, and perhaps with gaps or expanded."""
    order = draw(st.permutations(range(len(shape))))
    step = draw(st.sampled_from([1, 1, 1, 2, 0]))
    stored = [shape[i] for i in order]
    x = torch.randn(*stored[:-1], stored[-1] * step or 1)
    x = x[..., ::step] if step else x.expand(stored)
    return x.permute([order.index(i) for i in range(len(shape))])


SIZES = st.sampled_from([1, 2, 5, 7, 8, 9, 16, 17, 31, 64, 70])
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-30, -1e-6, 88.5, 89, -87, -103, 1e10, -1e10]


@pytest.mark.parametrize(
    "f",
    [
        *(torch.exp, torch.tanh, torch.sigmoid, torch.relu, torch.neg, F.silu),
        *(lambda x: x**2, lambda x: x**3, lambda x: 2 - x, lambda x: x / 3, lambda x: x * 1e300),
        lambda x: torch.sub(x, x.flip(0), alpha=3),
        lambda x: aten.threshold_backward(x.flip(0), x, 0.5),
        lambda x: aten.sigmoid_backward(x.flip(0), x),
    ],
)
def test_pointwise_over_the_whole_range(f):
    x = torch.cat(
        [torch.linspace(-110, 110, 4001), torch.logspace(-8, 1, 999), torch.tensor(SPECIAL)]
    )
    assert_close(
        replayed(f, x),
        f(x),
        rtol=1e-6,
        atol=1e-36 if f.__name__ != "<lambda>" else 1e-4,
        equal_nan=True,
    )


@pytest.mark.parametrize(
    "f",
    [
        F.gelu,
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: aten.gelu_backward(x.cos(), x),
        lambda x: aten.tanh_backward(x, x.cos()),
    ],
)
def test_activations_against_float64(f):
    x = torch.linspace(-12, 12, 5001)
    assert_close(replayed(f, x), f(x.double()).float(), rtol=1e-6, atol=1e-6)


@settings(max_examples=120)
@given(st.data(), SIZES, SIZES, SIZES)
def test_matmul(data, m, n, k):
    a, b = data.draw(tensors(2, m, k)), data.draw(tensors(2, k, n))
    bias = data.draw(st.one_of(tensors(n), tensors(m, n), tensors(m, 1)))

    def f(a, b, bias):
        return torch.baddbmm(bias, a, b) + torch.addmm(bias, a[0], b[1]) + a[1] @ b[0] + a @ b

    assert_close(replayed(f, a, b, bias), f(a, b, bias), rtol=1e-4, atol=1e-4)


@settings(max_examples=40)
@given(st.data(), SIZES, SIZES, st.booleans())
def test_rows(data, rows, columns, affine):
    x = data.draw(tensors(rows, columns + 2))

    def f(x, dy, w):
        w = w if affine else None
        y, mean, scale = aten.native_layer_norm(x, x.shape[1:], w, w, 1e-3)
        mask = [True, affine, affine]
        grads = aten.native_layer_norm_backward(dy, x, x.shape[1:], mean, scale, w, w, mask)
        parts = [y, mean, x.softmax(-1), x.softmax(0), x.sum(0), *grads[: 1 + 2 * affine]]
        return torch.cat([part.flatten() for part in [*parts, torch.stack([x, dy], 1)]])

    args = x, torch.randn(x.shape), torch.randn(columns + 2)
    assert_close(replayed(f, *args), f(*args), rtol=1e-3, atol=1e-3)


@settings(max_examples=40)
@given(SIZES, SIZES, SIZES, st.sampled_from(["plain", "causal", "masked"]))
def test_attention(queries, keys, features, form):
    q, k, v, dy = (
        torch.randn(2, n, 3, features).transpose(1, 2) for n in (queries, keys, keys, queries)
    )
    mask = torch.randn(2, 1, queries, keys)
    mask[mask < -0.5] = mask[0, 0, 0] = -math.inf

    def f(q, k, v, dy, mask):
        rest, extra = (0.0, form == "causal"), {"attn_mask": mask if form == "masked" else None}
        y, sums = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, *rest, **extra)
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return torch.cat(
            [t.flatten() for t in (y, sums, *backward(dy, q, k, v, y, sums, *rest, **extra))]
        )

    assert_close(replayed(f, q, k, v, dy, mask), f(q, k, v, dy, mask), rtol=1e-3, atol=1e-4)


def test_exact_is_bit_for_bit_and_own_kernels_bypass_torch():
    model = nn.Sequential(nn.Linear(33, 65), nn.GELU(), nn.LayerNorm(65), nn.Softmax(-1))
    x = torch.randn(9, 33)
    for exact in (True, False):
        captured = capture(model, x, options={"cpu_exact": exact})
        captured(x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            y = captured(x)
        assert any(event.name.startswith("aten::") for event in profile.events()) == exact
        assert torch.equal(y, model(x)) or not exact


def test_arguments_of_each_type_reach_torch():
    def f(x, i):
        image = x.view(1, 1, 4, 4).contiguous(memory_format=torch.channels_last)
        parts = [
            F.interpolate(image, scale_factor=1.5, mode="bilinear"),
            F.max_pool2d(image, 2),
            torch.div(x, 0.3, rounding_mode="floor"),
            x[:, i] + True,
            (x * 1j).abs(),
            i * 2**40,
            x.to(torch.float16) * 1.5,
            *torch._foreach_mul([x, x], [2, 0.5]),
            torch.tensor([1.0, 2.0]).add_(x[0, 0]),
            torch.arange(4).cumsum(0) * i[0],
            *x.sort(),
        ]
        return torch.cat([part.flatten().double() for part in parts])

    args = torch.randn(4, 4), torch.tensor([3, 0])
    assert torch.equal(replayed(f, *args, own_kernels=False), f(*args))


def test_an_error_in_a_replay_is_eagers_and_does_no_harm():
    table = nn.Embedding(4, 2)
    captured = capture(table, torch.tensor([0]))
    captured(torch.tensor([0]))
    with pytest.raises(IndexError):
        captured(torch.tensor([9]))
    assert_close(captured(torch.tensor([3])), table.weight[3:])


def test_a_custom_operator_may_keep_its_argument():
    kept = []

    @torch.library.custom_op("npugraph_test::keep", mutates_args=())
    def keep(x: torch.Tensor) -> torch.Tensor:
        kept.append(x)
        return inner([x])[0]

    inner, outer = (
        npugraphify(lambda a: [a[0] * 2 + 1]),
        npugraphify(lambda a: [keep(a[0] + 1) + 1]),
    )
    assert [outer([torch.tensor(float(n))])[0].item() for n in range(3)] == [4, 6, 8]
    assert [x.item() for x in kept] == [1, 2, 3]


def test_work_outside_the_dispatcher_is_not_frozen():
    def f(args):
        with torch._C._DisableTorchDispatch():
            y = args[0] * 2
        return [y + 1]

    recorded = npugraphify(f)
    with pytest.warns(SkipWarning, match="outside torch's operators"):
        assert [recorded([torch.tensor(n)])[0].item() for n in range(3)] == [1, 3, 5]


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 5), st.integers(1, 300)), max_size=20))
def test_live_buffers_never_overlap(blocks):
    lives = {i: (first, first + length, n) for i, (first, length, n) in enumerate(sorted(blocks))}
    offsets, size = lay_out(lives)
    assert all(offsets[i] % 64 == 0 and offsets[i] + lives[i][2] <= size for i in lives)
    for a, b in itertools.combinations(lives, 2):
        if lives[b][0] <= lives[a][1]:
            assert offsets[a] + lives[a][2] <= offsets[b] or offsets[b] + lives[b][2] <= offsets[a]


def test_a_long_chain_needs_two_buffers():
    x = torch.ones(1024)
    captured = capture(nn.Sequential(*[nn.Tanh()] * 20), x)
    captured(x)
    assert report().graphs[0].memory_bytes == 2 * x.nbytes


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_without_a_compiler_the_python_loop_runs_and_says_so(compiler, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("NPUGRAPH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(build, "load", build.load.__wrapped__)
    captured = capture(torch.neg, torch.ones(1))
    with pytest.warns(SkipWarning, match=f"could not be built.*{compiler}"):
        assert [captured(torch.ones(1) * n).item() for n in range(3)] == [0, -1, -2]
    assert report().graphs[0].driver == "cpu, Python loop" and report().replays == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_soak():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    model = nn.Sequential(nn.Linear(16, 16), nn.Softplus(), nn.Linear(16, 16))
    x = torch.ones(4, 16)
    captured, compiled = capture(model, x), torch.compile(model, backend="npugraph")

    @torch.no_grad()
    def run(calls):
        for _ in range(calls // 2):
            compiled(captured(x))

    run(2000)
    references, grown = sys.getrefcount(x), []
    for _ in range(5):
        before = resident()
        run(20_000)
        grown.append(resident() - before)
    # A leak shows in every stretch, and a cache that fills up only in the first.
    assert sorted(grown)[2] < 200_000  # Ten bytes a call.
    assert sys.getrefcount(x) == references and report().replays == 101_998
    tracemalloc.start()
    traced = []
    for _ in range(2):
        run(2000)
        # Python's cache of attribute names keeps up to 4096 strings that Dynamo's calls make.
        sys._clear_type_cache()
        gc.collect()
        traced.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert traced[1] - traced[0] < 16_000
