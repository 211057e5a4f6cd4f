"""Measure aot-utils' check of operators, and write the scorecard of known backends."""

from __future__ import annotations

import argparse
import functools
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch

import aot_utils

WRONG = Path(__file__).parents[2] / "packages/aot-utils/tests/wrong_operators.py"
OUT = Path("out/scorecard")
# Each of Inductor's samples takes seconds, and OpenVINO falls back to Inductor.
SCORECARD = {
    "aot_eager": ["--modes", "forward,backward"],
    "npugraph": ["--samples", "2"],
    "openvino": ["--modes", "forward", "--samples", "2"],
    "inductor": ["--modes", "forward,backward", "--samples", "2", "-k", "every 20th"],
}


@functools.cache
def core_operators() -> frozenset[Any]:
    found = set()
    for name in torch._C._dispatch_get_all_op_names():
        space, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if space == "aten":
            found.add(getattr(getattr(torch.ops.aten, packet), overload or "default"))
    return frozenset(op for op in found if torch.Tag.core in op.tags)


def noting(gm: torch.fx.GraphModule, inputs: Any) -> Any:
    """A backend for core ATen, which notes the operators that its compiler is given."""

    def compiler(gm: torch.fx.GraphModule, inputs: object, *, kind: str) -> torch.fx.GraphModule:
        with Path(os.environ["NOTED"], f"{kind}.{os.getpid()}").open("a") as file:
            print(*(node.target for node in gm.graph.nodes), file=file)
        return gm

    backend = aot_utils.make_backend(compiler, decompositions="core", supported=core_operators())
    return backend(gm, inputs)


def openvino(gm: torch.fx.GraphModule, inputs: Any) -> Any:
    """Without this option OpenVINO leaves a graph of one operator to PyTorch, in silence."""
    return torch._dynamo.lookup_backend("openvino")(gm, inputs, options={"testing": True})


def check(backend: str, *options: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "aot_utils", "check", backend, "--json", *options]
    if not (output := subprocess.run(command, stdout=subprocess.PIPE).stdout):
        sys.exit(f"{backend} could not be checked")
    return json.loads(output)  # type: ignore[no-any-return]


def failures(results: dict[str, Any]) -> str:
    failed = (c for c in results["checks"] if c["result"] in ("wrong", "crashed", "timeout"))
    lines = [f"  {c['name']}{' (torch)' * c['torch_fault']}: {c['detail']}" for c in failed]
    return "\n".join([str(results["counts"]), *lines])


def reach(jobs: str) -> None:
    """The overloads tagged `core` that reach a compiler, and what core decompositions get wrong."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NOTED"] = folder
        results = check(f"{__file__}:noting", "--ops", "-j", jobs)
        for kinds in ("inference", "*"):
            files = Path(folder).glob(f"{kinds}.*")
            noted = {word for file in files for word in file.read_text().split()}
            missed = sorted({str(op) for op in core_operators()} - noted)
            total = len(core_operators())
            print(f"{kinds} graphs: {total - len(missed)} of {total}; not", *missed)
    print(failures(results))


def faults(jobs: str) -> None:
    """Backends that each get one operator wrong, checked on that operator."""
    names = list(runpy.run_path(str(WRONG))["FAULTS"])
    for name in names:
        backend = f"{WRONG}:{name.replace('.', '_')}_fault"
        print(name, failures(check(backend, "--ops", "-k", f"ops.{name}.float32")), flush=True)


def alarms(jobs: str) -> None:
    """All operators on `eager`."""
    print(failures(check("eager", "--ops", "--models", "-j", jobs)))


def speed(jobs: str) -> None:
    """All operators, forward and backward, on `aot_eager`, against `import torch._dynamo`."""

    def importing() -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import torch._dynamo"], check=True)
        return time.perf_counter() - start

    before, start = [importing() for _ in range(3)], time.perf_counter()
    saved = "-o", str(OUT / "aot_eager-ops"), "--force"
    results = check("aot_eager", "--ops", *SCORECARD["aot_eager"], "-j", jobs, *saved)
    seconds = time.perf_counter() - start
    base = median(before + [importing() for _ in range(3)])
    print(f"{seconds:.0f} s, {seconds / base:.0f}x the import's {base:.1f} s", failures(results))


def scorecard(jobs: str) -> None:
    """Writes out/scorecard/scorecard.html. Runs that have finished there are kept."""
    folders = []
    for backend, options in SCORECARD.items():
        if "every 20th" in options:
            checks = json.loads((OUT / "aot_eager-ops/results.json").read_text())["checks"]
            options = [*options[:-1], ",".join(check["name"] for check in checks[::20])]
        for part, flags in (("ops", ["--ops", *options]), ("models", ["--models"])):
            folders.append(OUT / f"{backend}-{part}")
            if not (folders[-1] / "results.json").exists():
                name = f"{__spec__.name}:openvino" if backend == "openvino" else backend
                results = check(name, *flags, "-j", jobs, "-o", str(folders[-1]))
                print(backend, part, failures(results), flush=True)
    page = ["-o", str(OUT / "scorecard.html"), "--force"]
    subprocess.run([sys.executable, "-m", "aot_utils", "scorecard", *folders, *page], check=True)


def main() -> None:
    parts = {part.__name__: part for part in (reach, faults, alarms, speed, scorecard)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--jobs", default="2")
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        if name not in parts:
            parser.error(f"no part is named {name}")
        print(f"\n{name}: {parts[name].__doc__}", flush=True)
        parts[name](arguments.jobs)


if __name__ == "__main__":
    main()
