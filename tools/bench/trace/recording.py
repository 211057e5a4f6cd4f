"""What recording costs, and how much of a training step it explains."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from statistics import median

import inductor_trace

from .._child import measure
from .runs import TRACE, megabytes, run_workload, tlparse

TOOLS = ("untraced", "inductor-trace", "TORCH_COMPILE_DEBUG", "TORCH_TRACE")


def cost(work: Path, rounds: int) -> None:
    """Cold compile time, calls in a later step, and the size of what is written; 2-layer Llama."""
    # Builds the precompiled headers, which live outside the cache and which all tools share.
    run_workload("untraced", "llama", 1, work)
    runs: dict[str, list[dict[str, float]]] = {tool: [] for tool in TOOLS}
    for number in range(rounds):
        for tool in TOOLS[:: -1 if number % 2 else 1]:
            shutil.rmtree(work / tool, ignore_errors=True)
            runs[tool].append(run_workload(tool, "llama", 2, work / tool))
    for tool, costs in runs.items():
        seconds = [run["compile_seconds"] for run in costs]
        ratios = [s / b["compile_seconds"] for s, b in zip(seconds, runs["untraced"], strict=True)]
        print(
            f"{tool:20} cold compile {median(seconds):5.1f} s, {median(ratios):.3f}x "
            f"({min(ratios):.3f} to {max(ratios):.3f}); "
            f"{costs[0]['calls_in_step']} function calls in a later step"
        )
    measure(*TRACE, "report", work / "inductor-trace")
    tlparse(next((work / "TORCH_TRACE").iterdir()), work / "tlparse")
    ours, theirs = megabytes(work / "inductor-trace/report.html"), megabytes(work / "tlparse")
    print(f"report.html {ours:.2f} MB, {ours / theirs:.3f}x tlparse's report ({theirs:.1f} MB)")
    for tool in TOOLS[1:]:
        print(f"{tool:20} wrote {megabytes(work / tool):.1f} MB")


def lines(work: Path, rounds: int) -> None:
    """Kernel calls that have a source line, against torch's provenance maps; 2 layers."""
    for model in ("llama", "vit", "t5"):
        ours, log, theirs = (work / f"{model}-{name}" for name in ("trace", "log", "tlparse"))
        run_workload("inductor-trace", model, 2, ours, work / "cache")
        calls = [call for graph in inductor_trace.load(ours).graphs for call in graph.calls]
        direct = sum(any(not source.inferred for source in call.sources) for call in calls)
        mapped = sum(bool(call.sources) for call in calls)
        shutil.rmtree(log, ignore_errors=True)
        run_workload("TORCH_TRACE", model, 2, log, work / "cache")
        tlparse(next(log.iterdir()), theirs)
        print(f"{model:6} {mapped} of {len(calls)} calls have a line, {direct} of them their own")
        stacks = [len(found) for found in _torch_stacks(theirs) if found]
        print(
            f"{'':6} tlparse's page links {_linked_by_tlparse(theirs)} to a line; a JSON file "
            f"beside it has stacks for {len(stacks)}, unranked, up to {max(stacks)} for one call"
        )
        measure(*TRACE, "import", log, "-o", work / f"{model}-imported", "--force")
        graphs = inductor_trace.load(work / f"{model}-imported").graphs
        read = zip((call for graph in graphs for call in graph.calls), calls, strict=True)
        agree = sum(_first_line(one) == _first_line(other) for one, other in read)
        print(f"{'':6} imported from that log, {agree} have the same first line")


def _first_line(call: inductor_trace.Call) -> list[tuple[str, int]]:
    return [(source.file, source.line) for source in call.sources[:1]]


def _linked_by_tlparse(folder: Path) -> int:
    """Its page shows source lines as comments of the pre-grad graph, so a call must get there."""
    linked = 0
    for file in folder.rglob("inductor_provenance_tracking_node_mappings*.json"):
        maps = json.loads(file.read_text())
        to_pre = maps.get("postToPre", {})
        linked += sum(any(map(to_pre.get, n)) for n in maps.get("cppCodeToPost", {}).values())
    return linked


def _torch_stacks(folder: Path) -> list[list[str]]:
    files = folder.rglob("inductor_provenance_tracking_kernel_stack_traces*.json")
    return [stacks for file in files for stacks in json.loads(file.read_text()).values()]
