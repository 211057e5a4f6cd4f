"""npugraph beside eager, ONNX Runtime, OpenVINO, Inductor, TorchScript and CUDA graphs.

Usage: python -m tools.bench.npugraph [PART ...] [--models mlp,lstm] [--threads 2] [--device cuda]

The parts are inference, training, first-result, large, encode, decoding, from-file and build; the
default is all. Rounds of the contenders are interleaved, and each figure is the median over the
rounds of its ratio to eager. On several threads it is the ratio of the fastest rounds.
"""

from __future__ import annotations

import argparse
import statistics

import torch

from . import serving, start, steady
from .models import NAMES, NINE, SMALL, TRAINED

FOR_EACH_MODEL = {
    "inference": (steady.inference, NINE),
    "training": (steady.training, TRAINED),
    "first-result": (start.first_result, SMALL),
}
ONCE = {
    "large": steady.large,
    "encode": serving.encode,
    "decoding": serving.decoding,
    "from-file": start.from_file,
    "build": start.first_build,
}


def summarize(results: list[dict[str, float]]) -> None:
    for peer in ("ONNX Runtime", "OpenVINO", "frozen AOTInductor"):
        if ratios := [found["capture"] / found[peer] for found in results if peer in found]:
            mean = statistics.geometric_mean(ratios)
            print(f"capture over {peer}: geometric mean {mean:.2f}, lowest {min(ratios):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--models", help="Each part has its own default.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--no-inductor", dest="inductor", action="store_false")
    args = parser.parse_args()
    parts, models = args.parts or [*FOR_EACH_MODEL, *ONCE], args.models
    models = models.split(",") if models else []
    if unknown := {*parts} - {*FOR_EACH_MODEL, *ONCE} | {*models} - {*NAMES}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    torch.set_num_threads(args.threads)
    for part in parts:
        if part in ONCE:
            ONCE[part](args)
        else:
            run, default = FOR_EACH_MODEL[part]
            summarize([found for name in models or default if (found := run(name, args))])


if __name__ == "__main__":
    main()
