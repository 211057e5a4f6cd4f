"""python -m tools.bench.regional [--model NAME] [--workload NAME] [--contender NAME]"""

from __future__ import annotations

import dataclasses
import json
import os
import statistics
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.markup import escape
from rich.table import Table

if TYPE_CHECKING:
    from .measure import Result

# These two show only how compile time grows with depth.
_DEPTH_MODELS = ("shallow", "deep")
_DIFFUSION_MODELS = ("flux", "unet")
_TOLERANCE = 1e-3
Names = list[str] | None

errors = Console(stderr=True)


def main(
    model: Annotated[
        Names, typer.Option(help="small, shallow, deep, wide, smollm, flux or unet. Default: all.")
    ] = None,
    workload: Annotated[
        Names, typer.Option(help="prefill, generate, train or denoise. Default: all.")
    ] = None,
    contender: Annotated[
        Names,
        typer.Option(
            help="eager, whole, whole+cpp, layer.compile, accelerate, nested, diffusers, "
            "regional, regional+rest or regional-cpp. Default: all that suit the model, and "
            "regional alone for shallow and deep."
        ),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns of steady calls.")] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON line for a table.")] = False,
) -> None:
    """Compile time, steady time and peak memory on one CPU thread. Name options may be repeated."""
    # Forks need a process without worker threads or a CUDA context.
    os.environ.update(
        OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1", CUDA_VISIBLE_DEVICES=""
    )
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    from . import cases, measure

    models = _chosen("model", model, cases.MODELS)
    workloads = _chosen("workload", workload, cases.WORKLOADS)
    contenders = _chosen("contender", contender, cases.CONTENDERS)
    with tempfile.TemporaryDirectory() as folder:
        measure.warm_up(Path(folder))
        for name in models:
            built = cases.MODELS[name]()
            is_diffusion = name in _DIFFUSION_MODELS
            entrants = contenders if contender else _suited(name, contenders)
            for work in (w for w in workloads if (w == "denoise") == is_diffusion):
                errors.print(f"{name}, {work}:")
                cache = Path(folder, name, work)
                results = measure.compare(
                    built, work, entrants, rounds, cache, lambda who: errors.print(f"  {who}")
                )
                if as_json:
                    line = {"model": name, "workload": work, "results": results}
                    print(json.dumps(line, default=dataclasses.asdict), flush=True)
                else:
                    Console(width=120).print(_table(f"{name}, {work}", results))


def _suited(model: str, contenders: list[str]) -> list[str]:
    if model in _DIFFUSION_MODELS:
        return ["diffusers", "eager", "regional"]
    return ["regional"] if model in _DEPTH_MODELS else [c for c in contenders if c != "diffusers"]


def _chosen(kind: str, names: Names, known: Collection[str]) -> list[str]:
    for name in names or ():
        if name not in known:
            errors.print(f"error: no {kind} {escape(repr(name))}; there are {', '.join(known)}")
            raise typer.Exit(2)
    return list(dict.fromkeys(names or known))


def _table(title: str, results: Mapping[str, Result | str]) -> Table:
    from .measure import Result, steady_ratio

    base_name = next((n for n in ("whole", *results) if isinstance(results.get(n), Result)), "")
    base = results.get(base_name)
    ratio = f"/ {base_name}"
    columns = "compile s", "of it C++", "steady ms", ratio, "peak MB", ratio, "working MB", "error"
    table = Table("", *columns, title=title)
    for name, result in results.items():
        if isinstance(result, str):
            table.add_row(name, escape(result))
            continue
        assert isinstance(base, Result)
        peak = result.weight_bytes + result.working_bytes
        table.add_row(
            name,
            f"{result.compile_seconds:.1f}",
            f"{result.cxx_seconds:.1f}",
            f"{statistics.median(result.rounds) * 1e3:.1f}",
            f"{steady_ratio(result, base):.3f}",
            f"{peak / 1e6:.1f}",
            f"{peak / (base.weight_bytes + base.working_bytes):.3f}",
            f"{result.working_bytes / 1e6:.2f}",
            f"{result.error:.0e}" + ("" if result.error < _TOLERANCE else " WRONG"),
        )
    return table


if __name__ == "__main__":
    typer.run(main)
