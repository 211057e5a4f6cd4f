"""The benchmark's models, all at batch 1."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

# The time of these in eager goes mostly to launching operators.
SMALL = ("mlp", "lstm", "gpt2", "bert")
NAMES = (*SMALL, "minilm", "mobilenet")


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
    elif name == "mobilenet":
        model, example = _mobilenet(), torch.randn(1, 3, 96, 96)
    else:
        model = FirstOutput(_transformer(name))
        example = torch.randint(1000, (1, 128 if name == "distilgpt2" else 16))
    return model.eval().to(device), example.to(device)


def _mobilenet() -> nn.Module:
    import transformers as hf

    config = hf.MobileNetV2Config(depth_multiplier=0.35, tf_padding=False, num_labels=1000)
    model = FirstOutput(hf.MobileNetV2ForImageClassification(config))
    # With its first statistics every output is zero, and any contender would pass as right.
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        model.train()(torch.randn(8, 3, 96, 96))
    return model


def _transformer(name: str) -> Any:
    import transformers as hf

    if name == "distilgpt2":
        return hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    if name == "minilm":
        return hf.AutoModel.from_pretrained(
            "sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False
        )
    sizes = {"num_hidden_layers": 4, "hidden_size": 128, "num_attention_heads": 4}
    if name == "bert":
        config = hf.BertConfig(**sizes, intermediate_size=512, vocab_size=1000)
        return hf.BertModel(config, add_pooling_layer=False)
    tokens = {"vocab_size": 1000, "bos_token_id": 0, "eos_token_id": 0}
    return hf.GPT2Model(hf.GPT2Config(**sizes, **tokens, n_positions=512, use_cache=False))
