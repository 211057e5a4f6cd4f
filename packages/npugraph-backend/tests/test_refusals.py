"""A replay on the CPU refuses what eager refuses."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from npugraph_backend import capture, report

pytestmark = pytest.mark.parametrize("target", ["cpu", "python-loop"], indirect=True)


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("finish", [lambda x: x + 0, lambda x: x])
def test_a_misaligned_view(target, start, finish):
    def f(raw):
        return finish(raw[start : start + 16].view(torch.int32))

    raw = torch.arange(40, dtype=torch.uint8)
    captured = capture(f, raw[4 - start :][:20], options=target.options)
    for at in (4 - start, 8 - start):
        assert_close(captured(raw[at:][:20]), f(raw[at:][:20]))
    assert report().replays == 1
    with pytest.raises(RuntimeError, match=r"storage.offset"):
        captured(raw[2:][:20])


@pytest.mark.parametrize("f", [torch.Tensor.add_, torch.Tensor.copy_])
def test_a_write_that_overlaps_its_source(target, f):
    x = torch.arange(40.0)
    captured = capture(f, x[:20], x[20:], options=target.options)
    for _ in range(2):
        assert_close(captured(x[:20].clone(), x[20:]), f(x[:20].clone(), x[20:]))
    for pair in ((x[1:21], x[:20]), (x[:20], x[19:39])):
        with pytest.raises(RuntimeError, match="single memory location"):
            captured(*pair)
    assert_close(captured(y := x[:20].clone(), y), f(y := x[:20].clone(), y))


@pytest.mark.parametrize("bad", [3, -1])
@pytest.mark.parametrize(
    "f",
    [
        lambda i: nn.functional.one_hot(i, 3),
        lambda i: nn.functional.cross_entropy(torch.ones(2, 3), i),
        lambda i: nn.functional.embedding(i, torch.ones(3, 2)),
    ],
)
def test_a_class_out_of_range(target, f, bad):
    good = torch.tensor([0, 2])
    compiled = torch.compile(f, backend="npugraph", options=target.options)
    for function in (capture(f, good, options=target.options), compiled):
        assert_close([function(good), function(good)], [f(good)] * 2)
        with pytest.raises((RuntimeError, IndexError)):
            function(torch.tensor([0, bad]))
    assert not report().skips


def test_conjugate_views_inside_a_kernel_hold_in_the_call_that_records(target):
    z = torch.randn(4, 4, dtype=torch.complex64)
    captured = capture(torch.linalg.pinv, z, options=target.options)
    assert_close([captured(z), captured(z)], [torch.linalg.pinv(z)] * 2)
