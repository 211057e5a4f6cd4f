"""The models, the work that they do, and the ways to compile them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import regional_inductor

from . import SMOLLM

PROMPT_TOKENS = 32
NEW_TOKENS = 16
Step = Callable[[], list[torch.Tensor]]


def llama(hidden: int, layers: int) -> Any:
    heads = max(4, hidden // 64)
    config = transformers.LlamaConfig(
        hidden_size=hidden,
        intermediate_size=hidden * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 2,
        vocab_size=hidden * 4,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def smollm() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)


def flux() -> Any:
    import diffusers

    torch.manual_seed(0)
    sizes = {"num_layers": 4, "num_single_layers": 8, "in_channels": 16, "num_attention_heads": 4}
    widths = {"attention_head_dim": 32, "joint_attention_dim": 64, "pooled_projection_dim": 64}
    return diffusers.FluxTransformer2DModel(**sizes, **widths, axes_dims_rope=(8, 12, 12))


def unet() -> Any:
    import diffusers

    torch.manual_seed(0)
    return diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(32, 64, 128),
        cross_attention_dim=64,
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
    )


MODELS: dict[str, Callable[[], Any]] = {
    "small": lambda: llama(128, 24),
    "shallow": lambda: llama(128, 4),
    "deep": lambda: llama(128, 48),
    "wide": lambda: llama(768, 8),
    "smollm": smollm,
    "flux": flux,
    "unet": unet,
}


def _prompt() -> torch.Tensor:
    return torch.randint(3, 512, (1, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0))


def prefill(model: Any) -> Step:
    ids = _prompt()
    model.eval()
    return torch.no_grad()(lambda: [model(ids).logits])


def generate(model: Any) -> Step:
    ids = _prompt()
    model.eval()
    length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    mask = torch.ones_like(ids)
    return lambda: [
        model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **length)
    ]


def train(model: Any) -> Step:
    ids = _prompt()
    parameters = list(model.train().parameters())

    def step() -> list[torch.Tensor]:
        loss = model(ids, labels=ids, use_cache=False).loss
        return [loss.detach(), *torch.autograd.grad(loss, parameters)]

    return step


def denoise(model: Any) -> Step:
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    inputs: tuple[torch.Tensor, ...] = random(2, 4, 16, 16), torch.tensor(10), random(2, 24, 64)
    if hasattr(model, "single_transformer_blocks"):
        states = random(1, 64, 16), random(1, 16, 64), random(1, 64)
        inputs = *states, torch.tensor([0.5]), random(64, 3), random(16, 3)
    model.eval()
    return torch.no_grad()(lambda: [model(*inputs).sample])


WORKLOADS: dict[str, Callable[[Any], Step]] = {
    "prefill": prefill,
    "generate": generate,
    "train": train,
    "denoise": denoise,
}


def whole(model: Any, **settings: Any) -> Any:
    # `generate` would bypass the wrapper that torch.compile(model) returns.
    model.forward = torch.compile(model.forward, **settings)
    return model


def each_layer(model: Any) -> Any:
    for layer in model.model.layers:
        layer.compile()
    return model


def accelerate(model: Any) -> Any:
    from accelerate.utils import compile_regions

    return compile_regions(model)


def repeated_blocks(model: Any) -> Any:
    model.compile_repeated_blocks(fullgraph=True)
    return model


def nested(model: Any) -> Any:
    layer = type(model.model.layers[0])
    layer.forward = torch.compiler.nested_compile_region(layer.forward)
    return whole(model)


CONTENDERS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda model: model,
    "whole": whole,
    "whole+cpp": partial(whole, options={"cpp_wrapper": True}),
    "layer.compile": each_layer,
    "accelerate": accelerate,
    "nested": nested,
    "diffusers": repeated_blocks,
    "regional": regional_inductor.compile,
    "regional+rest": partial(regional_inductor.compile, rest=True),
    "regional-cpp": partial(regional_inductor.compile, options={"cpp_wrapper": False}),
}
