"""Trace a training step of distilgpt2, and print the summary and the report's path."""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

import torch
import transformers

import inductor_trace

MODEL = "distilbert/distilgpt2"
BATCH, TOKENS, STEPS = 2, 128, 4


def load_model() -> torch.nn.Module:
    try:
        model: torch.nn.Module = transformers.GPT2LMHeadModel.from_pretrained(MODEL)
    except Exception as error:  # The hub's client has many kinds of error for being offline.
        reason = str(error).split("\n")[0]
        print(f"Could not load {MODEL} ({reason})")
        print("Using the same architecture with random weights instead.")
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    return model.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("out/demo"), metavar="DIR")
    folder = parser.parse_args().output

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = load_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    tokens = torch.randint(50_000, (BATCH, TOKENS))

    print(
        f"Compiling {MODEL} and training for {STEPS} steps; a cold compile takes a minute or two.\n"
    )
    sys.stdout.flush()
    with inductor_trace.record(folder, profile=True, force=True):
        compiled = torch.compile(model)
        for _ in range(STEPS):
            compiled(tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    subprocess.run([sys.executable, "-m", "inductor_trace", "show", folder], check=True)


if __name__ == "__main__":
    try:
        main()
    except inductor_trace.TraceError as error:
        sys.exit(f"error: {error}")
