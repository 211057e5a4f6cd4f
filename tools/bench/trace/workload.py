"""The program that is traced: training steps of a Hugging Face model with random weights.

It knows nothing of tracing, and prints its own costs as JSON.
"""

from __future__ import annotations

import json
import resource
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

WIDTH, HEADS, VOCABULARY, BATCH, TOKENS = 256, 4, 2048, 4, 128


def training_step(
    name: str, layers: int, options: dict[str, Any] | None = None
) -> Callable[[], None]:
    """One compiled forward and backward of the model `name`."""
    torch.manual_seed(0)
    tokens = torch.randint(1, VOCABULARY, (BATCH, TOKENS))
    inputs = {"input_ids": tokens, "labels": tokens}
    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": HEADS}
    if name == "llama":
        model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))
    elif name == "vit":
        model = hf.ViTForImageClassification(hf.ViTConfig(image_size=128, **sizes))
        inputs = {"pixel_values": torch.randn(BATCH, 3, 128, 128), "labels": tokens[:, 0] % 2}
    else:
        config = hf.T5Config(vocab_size=VOCABULARY, d_model=WIDTH, d_ff=3 * WIDTH, use_cache=False)
        config.num_layers = config.num_decoder_layers = layers
        config.num_heads, config.decoder_start_token_id = HEADS, 0
        model = hf.T5ForConditionalGeneration(config)
    compiled = torch.compile(model.train(), options=options)

    def step() -> None:
        compiled(**inputs).loss.backward()
        model.zero_grad()

    return step


def cpu_seconds() -> float:
    """Of this process and of the compilers that it has run."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def count_calls(function: Callable[[], None]) -> int:
    """The Python and C functions that `function` calls: unlike a time, this has no noise."""
    events: list[str] = []
    sys.setprofile(lambda _frame, event, _argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return sum(event in ("call", "c_call") for event in events)


def main(name: str, layers: str) -> None:
    step = training_step(name, int(layers))
    start = cpu_seconds()
    step()
    compile_seconds = cpu_seconds() - start
    step()
    costs = {"compile_seconds": compile_seconds, "calls_in_step": count_calls(step)}
    print(json.dumps(costs | {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3}))


if __name__ == "__main__":
    main(*sys.argv[1:])
