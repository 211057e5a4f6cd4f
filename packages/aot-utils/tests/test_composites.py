"""An operator in `supported` reaches the compiler whole."""

import contextlib
import warnings

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from aot_utils import FallbackWarning, make_backend

from .support import aten

pytestmark = pytest.mark.filterwarnings("ignore::aot_utils.FallbackWarning")

PROGRAMS = {
    aten.upsample_nearest2d.vec: lambda x, w: F.interpolate(x * w, scale_factor=2),
    aten.upsample_nearest2d.default: lambda x, w: F.interpolate(x * w, scale_factor=2),
    aten.upsample_bilinear2d: lambda x, w: F.interpolate(x * w, scale_factor=2, mode="bilinear"),
    aten.scaled_dot_product_attention: lambda x, w: F.scaled_dot_product_attention(x, x * w, x),
    aten.layer_norm.default: lambda x, w: F.layer_norm(x, (4,), w[0]).mul_(2),
    aten.linear: lambda x, w: F.linear(x, w, w[0]),
    aten.matmul: lambda x, w: torch.einsum("...j,jk", x, w) + x @ w,
    aten.lstm_cell: lambda x, w: torch.lstm_cell(x[0, 0], (w, w), *[w.repeat(4, 1)] * 2)[0],
    aten.hardswish: lambda x, w: F.hardswish(x * w),
}


def noting(**settings):
    seen = set()

    def compiler(gm, example_inputs):
        for module in gm.modules():
            seen.update(node.target for node in module.graph.nodes)
            seen.update(getattr(node.target, "overloadpacket", None) for node in module.graph.nodes)
        return gm

    return make_backend(compiler, **settings), seen


def agree(program, backend, mode=torch.enable_grad, sizes=(2,), **settings):
    compiled = torch.compile(program, backend=backend, fullgraph=True, **settings)
    for size in sizes:
        inputs = [torch.randn(shape, requires_grad=True) for shape in ((size, 2, 4, 4), (4, 4))]
        found = []
        for function in (program, compiled):
            torch.manual_seed(size)
            with mode():
                y = function(*inputs)
            gradients = y.requires_grad and torch.autograd.grad(
                y, inputs, torch.randn(y.shape).to(y)
            )
            found.append((y, gradients))
        assert_close(*found)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("op", PROGRAMS, ids=str)
def test_it_is_whole_and_right(op, mode):
    backend, seen = noting(supported={op}, decompositions="core")
    agree(PROGRAMS[op], backend, mode)
    assert op in seen


@pytest.mark.parametrize("settings", [{}, {"simple": True}, {"recompute": True}], ids=str)
def test_with_dynamic_sizes_and_a_checkpoint(settings):
    def program(x, w):
        y = torch.utils.checkpoint.checkpoint(PROGRAMS[aten.linear], x, w, use_reentrant=False)
        return F.interpolate(F.layer_norm(y, y.shape[1:]), scale_factor=2)

    ops = {aten.linear, aten.layer_norm, aten.upsample_nearest2d}
    backend, seen = noting(supported=ops, **settings)
    agree(program, backend, sizes=(3, 5), dynamic=True)
    assert ops <= seen


def test_under_autocast():
    backend, seen = noting(supported={aten.linear})
    agree(PROGRAMS[aten.linear], backend, lambda: torch.autocast("cpu", torch.bfloat16))
    assert aten.linear in seen


def test_one_whose_parts_autocast_casts_is_decomposed():
    def program(x, w):
        return torch.einsum("...j,jk", F.layer_norm(x, (4,)), w)

    backend, seen = noting(supported={aten.einsum, aten.layer_norm})
    agree(program, backend, lambda: torch.autocast("cpu", torch.bfloat16))
    assert aten.layer_norm in seen and aten.einsum not in seen


def test_its_input_may_be_written_to_where_eager_allows_that():
    def program(x, w):
        h = x * w
        h += F.linear(h, w.detach())
        return h

    backend, seen = noting(supported={aten.linear})
    agree(program, backend)
    assert aten.linear in seen


@pytest.mark.parametrize(
    ("op", "program", "part"),
    [
        (aten.reshape, lambda x, w: x.reshape(-1, 4) @ w, "aten.view.default"),
        (aten.dropout, lambda x, w: F.dropout(x * w), "aten.native_dropout.default"),
    ],
    ids=["a view", "random"],
)
def test_one_that_cannot_be_kept_says_what_to_list(op, program, part):
    with warnings.catch_warnings(record=True, action="always") as caught:
        agree(program, noting(supported={op})[0])
    texts = [str(found.message) for found in caught if found.category is FallbackWarning]
    assert any(part in text and f"list it, as {op}.default is" in text for text in texts), texts


def test_aliases_writes_and_masks_keep_their_meaning():
    def program(x, w):
        y, mean = x * w, torch.zeros(2)
        y.type_as(x).mul_(2)
        y = F.batch_norm(y, mean, torch.ones(2), training=True)
        return F.scaled_dot_product_attention(y, y, y, dropout_p=0.5) + mean.sum()

    ops = {aten.type_as, aten.batch_norm, aten.scaled_dot_product_attention}
    backend, seen = noting(supported=ops)
    agree(program, backend, torch.no_grad)
    assert not ops & seen


def test_a_packet_still_arrives_as_its_main_overload():
    backend, seen = noting(supported={aten.where})
    agree(lambda x, w: torch.where(x > w, x * w, 0.0), backend)
    assert aten.where.self in seen and aten.where.ScalarOther not in seen


@pytest.mark.parametrize("strict", [False, True])
def test_torch_is_left_as_it_was(strict):
    ops = aten.linear.default, aten.upsample_nearest2d.vec
    before = [dict(op.py_kernels) for op in ops]
    with pytest.raises(Exception, match="is strict") if strict else contextlib.nullcontext():
        agree(PROGRAMS[ops[1]], noting(supported=set(ops), strict=strict)[0])
    assert [op.py_kernels for op in ops] == before
