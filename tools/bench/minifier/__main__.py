"""Prints one line of JSON for each measurement, and appends it to WORK/results.jsonl."""

from __future__ import annotations

import argparse
import json
import re
import shutil
import statistics
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import torch

from aoti_minifier._case.job import Build
from aoti_minifier._input.open import open_source
from aoti_minifier._output.summary import unsure_lines
from aoti_minifier._queries.runner import QueryRunner

from . import cases, healthy, programs
from .bugs._index import BUGS
from .cases import Case
from .measure import measure

Row = dict[str, Any]
OURS = sys.executable, "-m", "aoti_minifier"
PEER = sys.executable, Path(__file__).with_name("peer.py")


class Bench:
    def __init__(self, work: Path) -> None:
        self.work, self.cache = work, work / "warm" / "cache"
        if not self.cache.exists():
            # Both tools start with the headers and probes that an earlier compile leaves behind.
            empty = work / "empty"
            empty.mkdir(parents=True, exist_ok=True)
            case = cases.CASES["mlp_accuracy"]
            command = self.minify_command(self.save("warm", case), case)
            self.report({"case": "cold cache", **measure(command, work / "warm", empty)})

    def report(self, row: Row) -> None:
        line = json.dumps({k: round(v, 2) if isinstance(v, float) else v for k, v in row.items()})
        print(line, flush=True)
        with (self.work / "results.jsonl").open("a") as results:
            print(line, file=results)

    def save(self, name: str, case: Case) -> Path:
        torch.manual_seed(0)
        program, path = case.build(), self.work / f"{name}.pt2"
        torch.export.save(program, path)
        values = [node.meta.get("val") for node in program.graph.nodes]
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        # Weights, inputs and activations. A view adds nothing.
        storages = {t.untyped_storage()._cdata: t.untyped_storage().nbytes() for t in tensors}
        size = sum(n for n in storages.values() if isinstance(n, int))
        spec = {"kind": case.kind, "settings": case.settings, "model_mb": size / 1e6}
        path.with_suffix(".json").write_text(json.dumps(spec))
        return path

    def minify_command(self, path: Path, case: Case) -> list[object]:
        configs = [f"--config={key}={value}" for key, value in case.settings.items()]
        return [*OURS, "minify", path, "-o", "out", *configs]

    def ours(self, name: str, case: Case, *, memory: bool = False) -> Row:
        folder, path = self.work / name, self.save(name, case)
        row: Row = {"case": name, "tool": "aoti-minifier"}
        row |= measure(self.minify_command(path, case), folder, self.cache, memory=memory)
        if row["exit"]:
            return row
        moved = Path(shutil.move(folder / "out", folder / "moved"))
        result = json.loads((moved / "result.json").read_text())
        ops, failure = result["ops"], result["failure"]
        again = measure([sys.executable, moved / "repro.py"], folder / "again", self.cache)
        printed = (folder / "again" / "log.txt").read_text()
        found = all(word in " ".join(ops) for word in case.culprits)
        return row | {
            "from": result["original_ops"],
            "ops": ops,
            "queries": result["queries"],
            "own_fault": failure["kind"] == case.kind and found,
            "fails_after_move": again["exit"] < 0
            if case.kind == "crash"
            else again["exit"] == 1 and f"{case.kind} failure" in printed,
            "folder_kb": sum(f.stat().st_size for f in moved.rglob("*") if f.is_file()) / 1e3,
            "model_mb": json.loads(path.with_suffix(".json").read_text())["model_mb"],
        }

    def theirs(self, name: str, case: Case) -> Row:
        folder = self.work / f"{name}-torch"
        row: Row = {"case": name, "tool": "torch"}
        row |= measure([*PEER, "minify", self.save(name, case)], folder, self.cache)
        log = (folder / "log.txt").read_text()
        if not (made := re.search(r"Made (\d+) queries", log)):
            return row | {"gave_up": log.strip().rpartition("\n")[2][:200]}
        [*_, repro] = sorted(folder.rglob("*.pt2"), key=lambda file: file.stat().st_mtime)
        nodes = torch.export.load(repro).graph.nodes
        ops = [str(node.target) for node in nodes if node.op == "call_function"]
        return row | {"queries": int(made[1]), "ops": ops}

    def standard_compile(self, name: str, case: Case) -> Row:
        command = [*PEER, "compile", self.save(name, case)]
        cost = measure(command, self.work / f"{name}-standard", self.cache, memory=True)
        return {"case": name, "tool": "one stock compile", **cost}

    def cases(self, names: list[str], beside: list[str]) -> Iterator[Row]:
        ratios = []
        for name in names:
            yield (ours := self.ours(name, cases.CASES[name]))
            if name in beside:
                yield (theirs := self.theirs(name, cases.CASES[name]))
                if "queries" in theirs and ours.get("from", 0) > 100:
                    ratios.append(theirs["cpu_s"] / ours["cpu_s"])
        if ratios:
            yield {"large_cases": len(ratios), "cpu_ratio": statistics.geometric_mean(ratios)}

    def bugs(self, names: list[str]) -> Iterator[Row]:
        rows = []
        for name in names:
            rows.append(programs.diagnosed(name, self.work / name, self.cache))
            yield rows[-1]
        yield {
            "bugs": len(rows),
            "small_repros": sum(row["fails_after_move"] and len(row["ops"]) <= 8 for row in rows),
            "workarounds": sum(bool(row["workaround"]) for row in rows),
            "median_cpu_s": statistics.median(row["cpu_s"] for row in rows),
        }

    def bugs_beside(self, names: list[str]) -> Iterator[Row]:
        for name in names:
            yield programs.under_torchs_check(name, self.work / f"{name}-torch", self.cache)

    def training(self) -> Iterator[Row]:
        for name in healthy.MODELS:
            yield programs.watched_training(name, self.work / f"train-{name}", self.cache)

    def overhead(self) -> Iterator[Row]:
        yield programs.overhead(self.work / "overhead", self.cache)

    def depth(self) -> Iterator[Row]:
        yield self.standard_compile("baseline", Case(cases.mlp, "", ()))
        for name, case in cases.DEEP.items():
            yield self.standard_compile(name, case)
            yield self.ours(name, case, memory=True)

    def distilgpt2(self) -> Iterator[Row]:
        yield self.standard_compile("distilgpt2", cases.DISTILGPT2)
        yield self.ours("distilgpt2", cases.DISTILGPT2, memory=True)

    def healthy(self) -> Iterator[Row]:
        """The first query of `minify`: the usual kernels and the judge, on the fast build."""
        with open_source(cases.mlp()) as first, QueryRunner(first) as runner:
            for dtype, name in product((torch.bfloat16, torch.float32), healthy.MODELS):
                torch.manual_seed(0)
                with open_source(healthy.build(name, dtype)) as source:
                    runner.store.add(source.files)
                    answer = runner.ask(source.case, Build.FAST)
                failure = str(answer.failure or answer.invalid) or None
                unsure = answer.unsure and " ".join(unsure_lines(answer.unsure))
                yield {"case": name, "dtype": str(dtype), "failure": failure, "unsure": unsure}


def main() -> None:
    sections = ["bugs", "bugs_beside", "training", "overhead"]
    sections += ["cases", "depth", "distilgpt2", "healthy"]
    bugs = [bug.name for bug in BUGS]
    names = {"nargs": "*", "metavar": "NAME", "choices": cases.CASES, "default": list(cases.CASES)}
    parser = argparse.ArgumentParser(prog="python -m tools.bench.minifier", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=sections, default=sections)
    parser.add_argument("--cases", help="default: all", **names)  # type: ignore[arg-type]
    parser.add_argument("--beside", help="those given to torch's minifier too", **names)  # type: ignore[arg-type]
    parser.add_argument("--bugs", nargs="+", metavar="NAME", choices=bugs, default=bugs)
    parser.add_argument("--work", type=Path, default=Path("out/bench/minifier"))
    args = parser.parse_args()
    bench = Bench(args.work.resolve())
    for section in args.sections:
        given = {
            "cases": (args.cases, args.beside),
            "bugs": (args.bugs,),
            "bugs_beside": (args.bugs,),
        }
        options = given.get(section, ())
        for row in getattr(bench, section)(*options):
            bench.report(row)


if __name__ == "__main__":
    main()
