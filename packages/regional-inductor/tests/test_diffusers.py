"""A diffusion transformer and a UNet, alone and under the wrappers that cache or offload blocks."""

import copy

import pytest
import torch
from torch.testing import assert_close

import regional_inductor
from regional_inductor import report

diffusers = pytest.importorskip("diffusers")


def flux():
    sizes = {"num_layers": 3, "num_single_layers": 2, "in_channels": 4, "num_attention_heads": 2}
    widths = {"attention_head_dim": 8, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    model = diffusers.FluxTransformer2DModel(**sizes, **widths, axes_dims_rope=(2, 2, 4))
    shapes = (1, 6, 4), (1, 3, 16), (1, 16), (1,), (6, 3), (3, 3)
    return model.eval(), [torch.rand(shape) for shape in shapes]


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16, 24),
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=8,
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
    )
    return model.eval(), [torch.randn(2, 4, 8, 8), torch.tensor(10), torch.randn(2, 5, 8)]


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("build", "sizes"), [(flux, [3, 2]), (unet, [5, 5])])
def test_matches_eager(build, sizes, backend, pair, compiles):
    model, inputs = build()
    model, eager = pair(model, backend=backend)
    assert [len(group.members) for group in report(model).groups] == sizes
    with torch.no_grad():
        assert_close(model(*inputs).sample, eager(*inputs).sample, atol=1e-4, rtol=1e-4)
    assert sum(compiles(model)) <= 3


def test_without_the_hint_a_unets_single_blocks_stay_eager():
    model, _ = unet()
    model._repeated_blocks = []
    assert all(len(g.members) > 1 for g in report(regional_inductor.compile(model)).groups)


@pytest.mark.parametrize("first", ["compile", "cache"])
def test_a_cache_that_wraps_the_blocks(first, compiles):
    model, inputs = flux()
    eager = copy.deepcopy(model)
    if first == "compile":
        regional_inductor.compile(model, backend="eager")
    for net in (model, eager):
        net.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.05))
    if first == "cache":
        regional_inductor.compile(model, backend="eager")

    def check(time):
        inputs[3] = torch.tensor([time])
        with torch.no_grad(), model.cache_context("cond"), eager.cache_context("cond"):
            assert_close(model(*inputs).sample, eager(*inputs).sample)

    for time in (1.0, 0.9995, 0.5):
        check(time)
    assert compiles(model) == [1, 1]
    assert report(model).groups[0].compiled_calls == 3 + 1 + 3
    regional_inductor.restore(model)
    check(0.2)


def test_accelerates_hooks_stay_outside_the_compiled_code(compiles):
    hooks = pytest.importorskip("accelerate.hooks")
    model, inputs = flux()
    with torch.no_grad():
        expected = model(*inputs).sample
        for block in model.transformer_blocks:
            hooks.add_hook_to_module(block, hooks.AlignDevicesHook("cpu"))
        regional_inductor.compile(model, backend="eager")
        assert_close(model(*inputs).sample, expected)
    assert compiles(model) == [1, 1]
