"""The CPU driver's products, convolutions and reductions, their fusion, and its other builds."""

import math
import os
import platform
import subprocess
import sys

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from npugraph_backend import capture, npugraphify, report
from npugraph_backend._drivers.cpu import driver
from npugraph_backend._drivers.cpu.tape import Kernel

pytestmark = pytest.mark.filterwarnings("error::npugraph_backend.SkipWarning")
aten = torch.ops.aten
SIZES = st.sampled_from([1, 2, 3, 4, 7, 12, 16, 17, 33, 49, 64, 65, 130, 260])
EXTREMES = [math.nan, math.inf, -math.inf]


def planned(f, *args):
    """The results of a replay that was recorded on other values, and the names of its steps."""
    plans, make_plan = [], driver.make_plan
    recorded = npugraphify(lambda a: [*f(*a)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "make_plan", lambda *a: plans.append(make_plan(*a)) or plans[0])
        recorded([torch.empty_strided(a.shape, a.stride()).fill_(1) for a in args])
    before = report().replays
    results = recorded(list(args))
    assert report().replays == before + 1
    calls = [step.call for step in plans[0].steps]
    return results, [call.kernel if isinstance(call, Kernel) else "torch" for call in calls]


def check(f, *args, tolerance=1e-4):
    results, steps = planned(f, *args)
    assert_close(results, [*f(*args)], rtol=tolerance, atol=tolerance, equal_nan=True)
    return steps


def among_nans(*shape):
    """A kernel that reads beyond this tensor, and uses what it read, gives NaN."""
    memory = torch.full([math.prod(shape) + 200], math.nan)
    return memory[99:-101].view(shape).normal_()


def statistics(channels):
    return [torch.randn(channels), torch.rand(channels) + 0.1, *torch.randn(2, channels)]


@settings(max_examples=200)
@given(SIZES, SIZES, SIZES, st.booleans(), st.booleans(), st.sampled_from([0.0, *EXTREMES]))
def test_each_form_of_product(m, n, depth, a_transposed, b_transposed, extreme):
    a = among_nans(depth, m).T if a_transposed else among_nans(m, depth)
    b = among_nans(n, depth).T if b_transposed else among_nans(depth, n)
    a[-1, 0] = b[-1, 0] = extreme
    # In float64, since a library may multiply an infinity by the zeros that it pads with.
    (result,), steps = planned(lambda *x: [torch.addmm(*x)], bias := among_nans(n), a, b)
    expected = (a.double()[:, :, None] * b).sum(1) + bias
    assert_close(result, expected.float(), rtol=1e-4, atol=1e-4, equal_nan=True)
    assert steps == ["matmul"]


AXES = st.tuples(
    st.sampled_from([1, 2, 3, 6, 8, 15, 16, 17, 33, 49]),  # Size.
    st.sampled_from([1, 1, 2, 3, 3, 5]),  # Taps.
    st.sampled_from([1, 1, 2]),  # Stride.
    st.sampled_from([0, 1, 2, 4, "same", "same"]),  # Padding.
    st.sampled_from([1, 1, 2, 9]),  # Dilation.
)
# Groups, and the channels of each: inputs and outputs.
CHANNELS = st.sampled_from([(1, 1, 1), (9, 1, 1), (4, 1, 2), (1, 3, 17), (2, 8, 5), (1, 20, 50)])


@settings(max_examples=300)
@given(st.lists(AXES, min_size=1, max_size=2), CHANNELS, st.integers(1, 2), st.booleans())
def test_convolution(axes, channels, batch, biased):
    axes = [(n, k, s, d * (k // 2) if p == "same" else p, d) for n, k, s, p, d in axes]
    assume(all(n + 2 * p > d * (k - 1) for n, k, _, p, d in axes))
    (sizes, taps, *rest), (groups, inputs, outputs) = zip(*axes, strict=True), channels
    x, weight = (
        among_nans(batch, groups * inputs, *sizes),
        among_nans(groups * outputs, inputs, *taps),
    )
    x.view(-1)[x.numel() // 2] = math.nan if biased else math.inf

    def f(x, weight, bias):
        return [aten.convolution(x, weight, bias if biased else None, *rest, False, [0], groups)]

    assert check(f, x, weight, among_nans(groups * outputs)) == ["convolution"]


@pytest.mark.parametrize(
    "f",
    [
        lambda x, w: F.conv2d(x, w, stride=3),
        lambda x, w: F.conv2d(x.transpose(2, 3), w),
        lambda x, w: F.conv2d(x, w.contiguous(memory_format=torch.channels_last)),
        lambda x, w: F.conv2d(x[:0], w),
        lambda x, w: F.conv2d(x.double(), w.double()),
        lambda x, w: F.conv3d(x[:, :, None], w[:, :, None]),
        lambda x, w: F.conv_transpose2d(x, w),
    ],
)
def test_other_convolutions_are_torchs(f):
    args = torch.randn(2, 4, 9, 9), torch.randn(4, 4, 3, 3)
    assert "convolution" not in check(lambda *a: [f(*a)], *args)


@settings(max_examples=40)
@given(SIZES, st.sampled_from([(), (1,), (7,), (6, 6)]), st.booleans())
def test_batch_norm(channels, pixels, affine):
    x, (mean, variance, *rest) = among_nans(2, channels, *pixels), statistics(channels)
    x.view(-1)[0], x.view(-1)[-1] = math.nan, -math.inf

    def f(x, mean, variance, weight, bias):
        weight, bias = (weight, bias) if affine else (None, None)
        return aten.native_batch_norm(x, weight, bias, mean, variance, False, 0.1, 1e-3)

    assert check(f, x, mean, variance, *rest) == ["batch_norm"]


def in_place_on_half(y, norm):
    y[:, :2].relu_()
    return [y]


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize(
    ("after", "steps"),
    [
        (lambda y, norm: [F.relu6(norm(y))], 1),
        (lambda y, norm: [norm(y).relu_()], 1),
        (lambda y, norm: [y.clamp(max=0.5)], 1),
        (lambda y, norm: [norm(y.relu()).relu()], 2),
        (lambda y, norm: [norm(norm(y))], 2),
        (lambda y, norm: [y.clamp(-1, 1).relu()], 2),
        (lambda y, norm: [norm(y), y], 2),
        (lambda y, norm: [y.relu() + y], 3),
        (lambda y, norm: [(z := norm(y)).relu(), z], 2),
        (lambda y, norm: [y.transpose(2, 3).relu()], 2),
        (lambda y, norm: [norm(y.view(2, 4, 25))], 2),
        (in_place_on_half, 2),
    ],
)
def test_fusion_keeps_what_else_is_used(after, steps, groups):
    def f(x, weight, bias, *rest):
        return after(F.conv2d(x, weight, bias, 1, 1, 1, groups), lambda y: F.batch_norm(y, *rest))

    x, weight = torch.randn(2, 4, 5, 5) * 3, torch.randn(4, 4 // groups, 3, 3)
    x[0, 0, 0, 0] = math.nan
    found = check(f, x, weight, torch.randn(4), *statistics(4))
    assert len(found) == steps and "torch" not in found


@torch.no_grad()
def test_updated_weights_and_statistics_are_followed():
    layers = nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.Conv1d(8, 8, 3, groups=8)
    model = nn.Sequential(*layers, nn.BatchNorm1d(8), nn.Linear(16, 40)).eval()
    x = torch.randn(2, 4, 20)
    captured = capture(model, x)
    captured(x)
    for tensor in filter(torch.is_floating_point, [*model.parameters(), *model.buffers()]):
        before = captured(x)
        tensor.data.add_(0.25)  # It bumps no version.
        assert not torch.equal(captured(x), before)
        assert_close(captured(x), model(x), rtol=1e-4, atol=1e-4)
    assert report().recordings == 1
    exact = capture(model, x, options={"cpu_exact": True})
    assert all(torch.equal(exact(x), model(x)) for _ in range(2))


@settings(max_examples=60)
@given(SIZES, SIZES, st.sampled_from([0.0, 1e30, *EXTREMES]))
def test_reductions_and_losses(rows, columns, extreme):
    assume(2 * rows * columns <= 1 << 16)
    x, y = among_nans(2, rows, columns), among_nans(2, rows, columns)
    x[0, 0, 0] = extreme

    def f(x, y, gradient):
        yield from (x.mean(), x.mean(-1), x.mean((2, 1), True), x.sum(), x.sum(-1), x.sum((0, 1)))
        yield from (torch.linalg.vector_norm(x), torch.linalg.vector_norm(x.flatten(0, 1).T.T))
        for reduction in (1, 2):
            yield aten.mse_loss(x, y, reduction)
            yield aten.mse_loss_backward(gradient, x, y, reduction)

    assert "torch" not in check(f, x, y, torch.randn(()), tolerance=1e-3)


def test_reductions_that_are_torchs():
    def f(x, y):
        yield from (x.mean(0), x.T.mean(-1), x.sum(dtype=torch.float64), x[:0].mean())
        yield from (torch.linalg.vector_norm(x, 1), torch.linalg.vector_norm(x, dim=0))
        yield from (aten.mse_loss(x, y[0]), aten.mse_loss(x, y, 0), aten.mse_loss(x.T, y.T))

    assert set(check(f, torch.randn(3, 4), torch.randn(3, 4))) == {"torch"}


def test_a_long_sum_is_as_exact_as_torchs():
    x = torch.full([1 << 16], 0.1)
    check(lambda x: [x.sum(), x.mean()], x, tolerance=1e-6)


@pytest.mark.parametrize(
    "f",
    [
        *(torch.rsqrt, F.elu, F.relu6, F.hardtanh, lambda x: F.elu(x, 0.3)),
        *(lambda x: x.clamp(min=-2), lambda x: x.clamp(1, -1), lambda x: x.clamp(math.nan, 1)),
        lambda x: aten.elu_backward(x.flip(0), 0.3, 1, 1, False, x.nan_to_num()),
    ],
)
def test_activations(f):
    special = torch.tensor([0.0, -0.0, -1e-6, -1e-30, 1e30, -1e30, *EXTREMES])
    x = torch.cat([torch.linspace(-80, 80, 2001), special])
    assert_close(planned(lambda x: [f(x)], x)[0], [f(x)], rtol=1e-6, atol=1e-36, equal_nan=True)


@settings(max_examples=30)
@given(st.sampled_from([1, 2, 5]), SIZES, st.sampled_from([1, 2, 6]))
def test_attention_with_shared_heads(queries, keys, shared):
    q, (k, v) = among_nans(2, 6, queries, 32), among_nans(2, 2, shared, keys, 32)
    mask = torch.randn(2, 6, queries, keys)
    mask[mask < -0.5] = -math.inf

    def f(q, k, v, mask):
        return [F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)]

    assert check(f, q, k, v, mask) == ["attention"]


@pytest.mark.parametrize("causal", [False, True])
def test_the_backward_of_attention_on_a_chunk_of_its_keys(causal):
    gradient, q, k, v = among_nans(4, 2, 3, 9, 20)
    out, sums = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=causal)

    def f(gradient, q, k, v, out, sums):
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return backward(gradient, q, k[:, :, :4], v[:, :, :4], out, sums, 0.0, causal)

    assert check(f, gradient, q, k, v, out, sums) == ["attention_backward"]


@pytest.mark.parametrize(
    "use",
    [
        lambda b, y: b.slice_scatter(y, 0, 0, 2),
        lambda b, y: b.select_scatter(y[0], 0, 1),
        lambda b, y: b.view(2, 4).diagonal_scatter(y),
        lambda b, y: b.as_strided_scatter(y, (2,), (1,), 1),
        lambda b, y: aten.as_strided_copy(b, (2,), (1,), 1),
        lambda b, y: aten.copy(b, y[0].double()),
    ],
)
@pytest.mark.parametrize("is_constant", [False, True])
def test_an_operator_that_uses_a_whole_storage_sees_no_other_buffer(use, is_constant):
    def f(x, y):
        a = x * 2 + torch.arange(8.0)
        return [use(torch.arange(8.0) + 5 if is_constant else x + 1, y), a.sin()]

    args = torch.randn(8), torch.randn(2)
    results, _ = planned(f, *args)
    assert_close(results, f(*args))
    assert results[0].untyped_storage().nbytes() <= 8 * 4


def test_statistics_are_updated_though_no_result_is_used():
    def f(x, mean, variance):
        torch.batch_norm_update_stats(x, mean, variance, 0.5)
        return [x + 1]

    args = torch.randn(4, 3), torch.zeros(3), torch.ones(3)
    expected = [x.clone() for x in args]
    f(*expected), planned(f, *args)
    assert_close(list(args), expected)


def test_no_result_depends_on_the_number_of_threads():
    def f(x, w, image, filters):
        yield from (x[:rows] @ w.T for rows in (1, 12, 70))
        yield from (x[:1] @ w, w.T @ w, x.view(7, 10, 512) @ x.view(7, 512, 10))
        yield from (w.tanh(), w[:, :500].exp())
        yield F.scaled_dot_product_attention(image, image, image)
        for batch in (image, image[:1]):
            yield F.conv2d(batch, filters, stride=2)
            yield F.conv2d(batch, filters[0, :, None], padding=1, groups=30)

    shapes = (70, 512), (512, 512), (3, 30, 40, 40), (20, 30, 3, 3)
    args, before, results = [*map(torch.randn, shapes)], torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found, steps = planned(f, *args)
            results.append(found)
    finally:
        torch.set_num_threads(before)
    assert "torch" not in steps
    assert all(map(torch.equal, *results))
    assert_close(results[1], [*f(*args)], rtol=1e-3, atol=1e-3)


@settings(max_examples=60)
@given(*[st.lists(st.integers(0, 12), min_size=4, max_size=4)] * 2)
def test_a_replay_needs_the_overlaps_that_were_recorded(first, second):
    def f(args):
        return [args[0].add_(1) + args[2], args[1].mul_(2) + args[3]]

    def overlaps(starts):
        distances = {(w, i): starts[i] - starts[w] for w in (0, 1) for i in range(4)}
        return {pair: distance for pair, distance in distances.items() if abs(distance) < 2}

    recorded, before = npugraphify(f), report().replays
    for starts in (first, second):
        ours, eager = torch.arange(14.0), torch.arange(14.0)
        assert_close(
            recorded([ours[i : i + 2] for i in starts]), f([eager[i : i + 2] for i in starts])
        )
        assert_close(ours, eager)
    assert report().replays - before == (overlaps(first) == overlaps(second))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx"])
def test_narrower_vectors(flag):
    env = {**os.environ, "CXX": f"{os.environ.get('CXX', 'c++')} {flag}"}
    files = [__file__, __file__.replace("test_kernels", "test_cpu")]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", "-k", "not soak", *files]
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-3000:]
