"""What a replay copies and holds on a device, counted on the fake NPU. Nothing here is a time.

Usage: python3 tools/run.py bench:run devices
"""

from __future__ import annotations

import gc
import importlib
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

# Importing torch loads the fake from there.
sys.path.insert(0, str(Path(__file__).parents[2] / "tests/fake_npu"))

import torch
import transformers

import npugraph_backend

launches = importlib.import_module("torch_npu.kernels").launches
npu = importlib.import_module("torch_npu.npu")
COPIES = ("copy_", "_foreach_copy_")
LENGTHS = range(57, 65)


def llama(layers: int, **settings: Any) -> Any:
    torch.compiler.reset()
    gc.collect()
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 172}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=layers, num_attention_heads=4, **settings
    )
    return transformers.LlamaForCausalLM(config).to("npu")


def tokens(*shape: int) -> torch.Tensor:
    return torch.randint(1, 512, shape).to("npu")


def decoding() -> None:
    length, layers = 512, 2
    print("Whole-cache copies in a decoding step, for each cache tensor")
    for name in ("eager", "npugraph"):
        model = llama(layers, pad_token_id=0, eos_token_id=None).eval()
        forward = model.forward
        if name == "npugraph":
            forward = torch.compile(forward, backend="npugraph")
        cache = transformers.StaticCache(config=model.config, max_cache_len=length)
        with torch.no_grad():
            for count in (8, 1, 1, 1, 1):
                with launches() as log:
                    forward(tokens(1, count), past_key_values=cache)
        size = cache.layers[0].keys.nbytes
        # Attention itself scales the keys here, in eager too. That is no copy.
        moves = (one for one in log if one.name in (*COPIES, "index_copy"))
        whole = sum(one.nbytes // size for one in moves) / (2 * layers)
        print(f"  {name}: {whole:g}; {sum(one.nbytes for one in log):,} bytes written in the step")


def train(function: Callable[..., Any], model: Any, lengths: Sequence[int]) -> None:
    for length in lengths:
        ids = tokens(4, length)
        function(ids, labels=ids).loss.backward()
        model.zero_grad()


def saved_by_eager(model: Any) -> int:
    ids, before = tokens(4, max(LENGTHS)), npu.memory_reserved()
    loss = model(ids, labels=ids).loss
    saved: int = npu.memory_reserved() - before
    del loss
    return saved


def training_memory() -> None:
    print("Memory of training, beyond the weights")
    orders = {
        "one shape": [max(LENGTHS)],
        "eight shapes, longest first": LENGTHS[::-1],
        "eight shapes, shortest first": LENGTHS,
    }
    for name, lengths in orders.items():
        model = llama(4, use_cache=False)
        saved, before = saved_by_eager(model), npu.memory_reserved()
        peaks = []
        for function in (model, *[torch.compile(model, backend="npugraph")] * 3):
            npu.reset_peak_memory_stats()
            train(function, model, lengths)
            peaks.append(npu.max_memory_allocated() - before)
        gc.collect()
        held, (eager, recording, *_, replaying) = npu.memory_reserved() - before, peaks
        # Graphs of all shapes use one pool.
        graphs = npugraph_backend.report().graphs
        forward = max(graph.memory_bytes for graph in graphs if graph.kind == "forward")
        print(
            f"  {name}: over eager's saved activations, the forward's pool {forward / saved:.2f}x "
            f"and all that is held {held / saved:.2f}x; peak over eager's "
            f"{replaying / eager:.2f}x, and {recording / eager:.2f}x while it records"
        )
        del function


def training_copies() -> None:
    model = llama(4, use_cache=False)
    compiled, ids = torch.compile(model, backend="npugraph"), tokens(4, 64)
    train(compiled, model, [64, 64])
    with launches() as log:
        compiled(ids, labels=ids).loss.backward()
    copies = [one for one in log if one.name in COPIES and not one.replayed]
    print(
        f"Copies around a training step of {sum(one.replayed for one in log)} kernels: "
        f"{len(copies)} launches, {sum(one.tensors for one in copies)} tensors, "
        f"{sum(one.nbytes for one in copies):,} bytes"
    )


def dynamic_pieces() -> None:
    compiled = torch.compile(llama(2, use_cache=False).eval(), backend="npugraph", dynamic=True)
    with torch.no_grad():
        compiled(tokens(2, 9))
    print(f"Pieces of a Llama with dynamic=True: {npugraph_backend.report().recordings}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    for part in (decoding, training_memory, training_copies, dynamic_pieces):
        part()
