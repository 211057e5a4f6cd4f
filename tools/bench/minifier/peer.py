"""Programs that the benchmark starts: `python peer.py minify|compile CASE.pt2`."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import torch
from torch._dynamo.repro.aoti import run_repro


def main() -> None:
    command, case = sys.argv[1], Path(sys.argv[2])
    spec = json.loads(case.with_suffix(".json").read_text())
    program, configs = torch.export.load(case), spec["settings"]
    if command == "compile":
        torch._inductor.aoti_compile_and_package(
            program, package_path="model.pt2", inductor_configs=configs
        )
        return
    # What the minifier_launcher.py that torch writes does. Torch must be told the kind of failure.
    del sys.argv[1:]
    with torch.no_grad():
        run_repro(
            program,
            config_patches={**configs, "aot_inductor.package": True},
            accuracy=spec["kind"] == "accuracy",
            command="minify",
            save_dir=str(Path.cwd()),
        )


if __name__ == "__main__":
    main()
