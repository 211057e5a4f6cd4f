"""The benchmark's models, all at batch 1 but the small policy."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

# The time of these in eager goes mostly to launching operators.
SMALL = ("mlp", "lstm", "gpt2", "bert")
# The mean over these is the headline. GPT-2 would count BERT's kind of model twice.
NINE = ("mlp", "lstm", "bert", "policy", "llama", "minilm12", "minilm64", "spotter", "mobilenet")
TRAINED = ("small-policy", "mlp", "lstm", "bert")
NAMES = (*NINE, "gpt2", "small-policy")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_TOKENS = {"llama": 4, "minilm12": 12, "minilm64": 64, "distilgpt2": 128}


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(32, 64)

    def forward(self, steps: Tensor) -> Tensor:
        hidden = cell = steps.new_zeros(1, 64)
        for step in steps.unbind(0):
            hidden, cell = self.cell(step, (hidden, cell))
        return hidden


class FirstOutput(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Any:
        return self.model(tokens)[0]


def build(name: str, device: str = "cpu") -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    model: nn.Module
    if name == "mlp":
        model = nn.Sequential(*(m for _ in range(12) for m in (nn.Linear(64, 64), nn.ReLU())))
        example = torch.randn(1, 64)
    elif name == "lstm":
        model, example = Recurrent(), torch.randn(16, 1, 32)
    elif name == "policy":
        hidden = (m for a, b in pairwise((48, 512, 256, 128)) for m in (nn.Linear(a, b), nn.ELU()))
        model, example = nn.Sequential(*hidden, nn.Linear(128, 12)), torch.randn(1, 48)
    elif name == "small-policy":
        layers = nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6)
        model, example = nn.Sequential(*layers), torch.randn(64, 17)
    elif name == "spotter":
        model, example = _with_statistics(_spotter(), 40, 49), torch.randn(1, 40, 49)
    elif name == "mobilenet":
        model, example = _with_statistics(_mobilenet(), 3, 96, 96), torch.randn(1, 3, 96, 96)
    else:
        model = FirstOutput(_transformer(name))
        example = torch.randint(1000, (1, _TOKENS.get(name, 16)))
    return model.eval().to(device), example.to(device)


def _spotter() -> nn.Module:
    """A keyword spotter: five depthwise-separable blocks on 49 frames of 40 features."""

    def unit(inputs: int, size: int, groups: int = 1) -> list[nn.Module]:
        convolution = nn.Conv1d(inputs, 64, size, padding=size // 2, groups=groups, bias=False)
        return [convolution, nn.BatchNorm1d(64), nn.ReLU()]

    blocks = (layer for _ in range(5) for layer in (*unit(64, 9, groups=64), *unit(64, 1)))
    head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 12)
    return nn.Sequential(*unit(40, 3), *blocks, *head)


def _mobilenet() -> nn.Module:
    import transformers as hf

    config = hf.MobileNetV2Config(depth_multiplier=0.35, tf_padding=False, num_labels=1000)
    return FirstOutput(hf.MobileNetV2ForImageClassification(config))


def _with_statistics(model: nn.Module, *shape: int) -> nn.Module:
    """With its first statistics every output is near zero, and any contender would pass."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        model.train()(torch.randn(8, *shape))
    return model


def _transformer(name: str) -> Any:
    import transformers as hf

    if name == "distilgpt2":
        return hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    if name.startswith("minilm"):
        return hf.AutoModel.from_pretrained(MINILM, add_pooling_layer=False)
    if name == "llama":
        widths = {"hidden_size": 256, "intermediate_size": 688, "vocab_size": 1000}
        heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
        llama = hf.LlamaConfig(**widths, **heads, num_hidden_layers=4, use_cache=False)
        return hf.LlamaForCausalLM(llama)
    sizes = {"num_hidden_layers": 4, "hidden_size": 128, "num_attention_heads": 4}
    if name == "bert":
        config = hf.BertConfig(**sizes, intermediate_size=512, vocab_size=1000)
        return hf.BertModel(config, add_pooling_layer=False)
    tokens = {"vocab_size": 1000, "bos_token_id": 0, "eos_token_id": 0}
    return hf.GPT2Model(hf.GPT2Config(**sizes, **tokens, n_positions=512, use_cache=False))
