"""python -m tools.bench.regional.start: how long a new process waits in SmolLM2's `generate()`.

Each contender is a new process on one thread, with an empty compiler cache. The clock starts when
the model is in memory, so importing this package and loading a file count.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from . import SMOLLM

CONTENDERS = "eager", "regional", "background", "load", "cache artifacts"
# Rows and tokens of each call.
CALLS = {"first call": (1, 32), "another length": (1, 21), "batch of 2": (2, 27)}


def main(
    rounds: Annotated[int, typer.Option(min=1, help="Runs of each that does not compile.")] = 3,
    child: Annotated[str, typer.Option(hidden=True)] = "",
    folder: Annotated[Path, typer.Option(hidden=True)] = Path(),
) -> None:
    """Seconds on the clock for each first call, and as a ratio to eager's."""
    if child:
        print(json.dumps(_measure(child, folder)))
        return
    with tempfile.TemporaryDirectory() as name:
        runs = {"regional": [_in_child("regional", Path(name))]}  # It writes the others' files.
        for _ in range(rounds):
            for contender in (c for c in CONTENDERS if c != "regional"):
                runs.setdefault(contender, []).append(_in_child(contender, Path(name)))
    table = Table("", *CALLS, "compiles", "tokens")
    for contender in CONTENDERS:
        cells = []
        for call in CALLS:
            own, base = (statistics.median(r[call] for r in runs[c]) for c in (contender, "eager"))
            cells.append(f"{own:.2f} s, {own / base:.2f}x")
        is_right = all(run["tokens"] == runs["eager"][0]["tokens"] for run in runs[contender])
        compiles = str(runs[contender][0]["compiles"])
        table.add_row(contender, *cells, compiles, "eager's" if is_right else "WRONG")
    Console(width=120).print(table)


def _in_child(contender: str, folder: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        env = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        env |= {
            "TORCHINDUCTOR_CACHE_DIR": cache,
            **({"CXX": "none"} if contender == "load" else {}),
        }
        command = [
            sys.executable,
            "-m",
            __spec__.name,
            "--child",
            contender,
            "--folder",
            str(folder),
        ]
        output = subprocess.check_output(command, env=os.environ | env)
    return json.loads(output)  # type: ignore[no-any-return]


def _measure(contender: str, folder: Path) -> dict[str, Any]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    result: dict[str, Any] = {"tokens": [], "compiles": 0}
    start = time.perf_counter()
    if contender != "eager":
        import regional_inductor

        if contender == "cache artifacts":
            torch.compiler.load_cache_artifacts((folder / "artifacts").read_bytes())
        if contender == "load":
            regional_inductor.load(model, folder / "blocks.zip")
        else:
            regional_inductor.compile(model, background=contender == "background")
    for call, shape in CALLS.items():
        ids = torch.randint(3, 512, shape, generator=torch.Generator().manual_seed(0))
        settings = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False}
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
        result[call], start = time.perf_counter() - start, time.perf_counter()
        result["tokens"].append(tokens.tolist())
    if contender != "eager":
        [group] = regional_inductor.report(model).groups
        result["compiles"] = len(group.compiles) + len(group.pending)
    if contender == "regional":
        regional_inductor.save(model, folder / "blocks.zip")
        artifacts = torch.compiler.save_cache_artifacts()
        assert artifacts
        (folder / "artifacts").write_bytes(artifacts[0])
    return result


if __name__ == "__main__":
    typer.run(main)
