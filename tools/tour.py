"""Show each package at work on small models with random weights."""

from __future__ import annotations

import argparse
import copy
import shlex
import subprocess
import sys
from pathlib import Path

import torch
import transformers

import aot_utils
import inductor_trace
import npugraph_backend
import regional_inductor

from .bench._timing import race

EXAMPLE = Path(__file__).parent.parent / "packages/aot-utils/examples/numpy_backend.py"
JOB = Path(__file__).with_name("bench") / "trace/jobs/diffusion.py"
TOKENS = torch.arange(16)[None]


class Logits(torch.nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        sizes = {"n_embd": 64, "n_head": 4, "n_layer": layers, "vocab_size": 256}
        config = transformers.GPT2Config(activation_function="relu", use_cache=False, **sizes)
        self.model = transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.model(tokens).logits
        return logits


def heading(text: str) -> None:
    print(f"\n\n{text}\n{'=' * len(text)}", flush=True)


def command(name: str, *args: object) -> None:
    words = list(map(str, args))
    print(f"$ {shlex.join([name, *words])}", flush=True)
    subprocess.run([sys.executable, "-m", name.replace("-", "_"), *words], check=True)


def regions_and_their_trace(folder: Path) -> None:
    heading("regional-inductor: twelve layers, one compile")
    eager = Logits(12)
    with inductor_trace.record(folder / "trace", profile=True, force=True):
        model = regional_inductor.compile(copy.deepcopy(eager))
        for _ in range(5):
            torch.testing.assert_close(model(TOKENS), eager(TOKENS))
    print(regional_inductor.report(model))
    heading("inductor-trace: what that compile made, and what it costs")
    command("inductor-trace", "show", folder / "trace")


def replay() -> None:
    heading("npugraph-backend: record once, replay")
    model = Logits(2)
    captured = npugraph_backend.capture(model, TOKENS)
    # On one thread, as in the benchmark. Eager's threads would wait for each other on a busy core.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    race("a call", {"eager": lambda: model(TOKENS), "replayed": lambda: captured(TOKENS)})
    torch.set_num_threads(threads)


def checker() -> None:
    heading("aot-utils: a backend onto NumPy, against eager")
    print(aot_utils.check_backend(f"{EXAMPLE}:backend", k="aliasing,lifetimes,layouts"))


def minifier(folder: Path) -> None:
    heading("aoti-minifier: a bug that is planted in relu, found again")
    torch.export.save(torch.export.export(Logits(2), (TOKENS,)), folder / "model.pt2")
    bug = "--config=cpp.inject_relu_bug_TESTING_ONLY=compile_error"
    command("aoti-minifier", "minify", folder / "model.pt2", "-o", folder / "repro", bug, "--force")


def tuning(folder: Path) -> None:
    heading("inductor-trace tune: what should a script run instead?")
    options = "-o", folder / "tune", "--force", "-k", "npugraph,regional"
    command("inductor-trace", "tune", *options, JOB)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("out/tour"), metavar="DIR")
    folder = parser.parse_args().output
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    regions_and_their_trace(folder)
    replay()
    checker()
    minifier(folder)
    tuning(folder)


if __name__ == "__main__":
    main()
