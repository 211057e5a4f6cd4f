"""Requests of varied lengths, through the libraries that a server would call."""

from __future__ import annotations

import argparse
import random
import time
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import npugraph_backend

from .._timing import race
from . import peers
from .models import MINILM, build

_WORDS = "how does the compiler fuse two loops into one kernel on a small machine"
_NAMES = ("input_ids", "attention_mask", "token_type_ids")
DYNAMIC: dict[str, Any] = {"dynamic": True}


class _Positional(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor, types: Tensor) -> Any:
        return self.model(**dict(zip(_NAMES, (ids, mask, types), strict=True)))[0]


def _use_onnx_runtime(model: Any) -> None:
    from transformers.modeling_outputs import BaseModelOutput

    examples = [torch.ones(1, 8, dtype=torch.long) for _ in _NAMES]
    shapes = [{1: torch.export.Dim("length", max=512)}] * len(_NAMES)
    onnx = peers.to_onnx(
        _Positional(model).eval(), *examples, input_names=_NAMES, dynamic_shapes=shapes
    )
    session = peers.onnx_session(onnx)

    def forward(**features: Any) -> Any:
        found = session.run(None, {name: features[name].numpy() for name in _NAMES})
        return BaseModelOutput(last_hidden_state=torch.from_numpy(found[0]))

    model.forward = forward


def encode(args: argparse.Namespace) -> None:
    """Each request goes to each contender in turn, and every one after the warm-up is timed."""
    from sentence_transformers import SentenceTransformer

    names = ("eager", "capture", "capture, no warm_up", "npugraph", "ONNX Runtime")
    models: dict[str, Any] = {name: SentenceTransformer(MINILM, device="cpu") for name in names}
    for name in names[1:3]:
        models[name][0].model = npugraph_backend.capture(models[name][0].model, options=DYNAMIC)
    inner = models["npugraph"][0].model
    inner.forward = torch.compile(inner.forward, backend="npugraph", dynamic=True, options=DYNAMIC)
    _use_onnx_runtime(models["ONNX Runtime"][0].model)

    draw, lengths = random.Random(0), range(4, 25)
    queries = [" ".join(draw.choices(_WORDS.split(), k=draw.choice(lengths))) for _ in range(1000)]
    for name, model in models.items():
        start = time.process_time()
        model.encode(_WORDS)
        if name in ("capture", "npugraph"):
            npugraph_backend.warm_up(model.encode, ["a " * length for length in lengths])
        print(f"encode, {name}: warm-up {time.process_time() - start:.1f} CPU-s", flush=True)
    times: dict[str, list[float]] = {name: [] for name in models}
    for query in queries:
        results = {}
        for name in draw.sample(names, len(names)):
            start = time.process_time()
            results[name] = models[name].encode(query)
            times[name].append(time.process_time() - start)
        for name, result in results.items():
            np.testing.assert_allclose(result, results["eager"], atol=1e-4, err_msg=name)
    eager = np.array(times["eager"])
    print(f"encode, eager: mean {eager.mean() * 1e3:.2f} ms")
    for name in names[1:]:
        ours = np.array(times[name])
        print(
            f"encode, {name}: {eager.sum() / ours.sum():.2f}x; over eager's, p99 "
            f"{np.quantile(ours, 0.99) / np.quantile(eager, 0.99):.2f}, "
            f"slowest {ours.max() / eager.max():.2f}"
        )


def decoding(args: argparse.Namespace) -> None:
    """Greedy, with a prompt of 16 tokens and 64 new ones."""
    model, compiled = (build("llama", args.device)[0].get_submodule("model") for _ in range(2))
    torch.compiler.reset()
    compiled.forward = torch.compile(compiled.forward, backend="npugraph")
    ids = torch.randint(3, 1000, (1, 16), device=args.device)
    settings = {"max_new_tokens": 64, "min_new_tokens": 64, "do_sample": False, "use_cache": True}
    static = {"cache_implementation": "static", "disable_compile": True}
    contenders: dict[str, Any] = {
        "eager": (model, {}),
        "eager, static cache": (model, static),
        "capture": (npugraph_backend.capture(model, options=DYNAMIC), static),
        "npugraph": (compiled, static),
    }
    calls = {n: partial(m.generate, ids, **settings, **more) for n, (m, more) in contenders.items()}
    race("decoding", calls, args.device)
