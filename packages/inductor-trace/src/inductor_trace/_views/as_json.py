"""A trace as `show --json` prints it: the model, with what the other views derive from it."""

from __future__ import annotations

from typing import Any

import msgspec

from .._analysis import account
from .._analysis.findings import findings
from .._analysis.ranks import Ranks
from .._analysis.totals import Total, Totals, compile_phases
from .._format.gaps import why_incomplete
from .._format.model import Call, Graph, Trace

# Bulky, and only of use for drawing. They are in each graph's graph.json.
_LEFT_OUT = ("steps", "nodes", "origins")


def as_json(trace: Trace) -> dict[str, Any]:
    ranks = Ranks(trace)
    totals, run = Totals(ranks.deduplicated), trace.run_time
    return {
        **msgspec.structs.asdict(trace),
        "graphs": [_graph(graph) for graph in trace.graphs],
        "time_us": run and account.summary(run),
        "run_time": run,
        "memory": trace.memory,
        "incomplete": why_incomplete(trace),
        "findings": findings(ranks.deduplicated, totals, ranks.differences),
        "rank_differences": ranks.differences,
        "compile_seconds": dict(compile_phases(ranks.deduplicated)),
        "by_kernel": [
            {"kernel": total.key[0], "graph": total.key[1], **_sums(total, totals.timed)}
            | {"gb_per_s": total.gb_per_s, "bound": total.bound}
            for total in totals.kernels
        ],
        "by_line": [
            {"file": total.key[0], "line": total.key[1], **_sums(total, totals.timed)}
            for total in totals.lines
        ],
        "by_module": [
            {"module": total.key, **_sums(total, totals.timed)} for total in totals.modules
        ],
    }


def _graph(graph: Graph) -> dict[str, Any]:
    fields = {k: v for k, v in msgspec.structs.asdict(graph).items() if k not in _LEFT_OUT}
    return {**fields, "calls": [call_json(call) for call in graph.calls]}


def call_json(call: Call) -> dict[str, Any]:
    rates = {"gb_per_s": call.gb_per_s, "gflops_per_s": call.gflops_per_s, "bound": call.bound}
    return msgspec.structs.asdict(call) | rates


def _sums(total: Total[Any], timed: bool) -> dict[str, Any]:
    return {
        "calls": len(total.parts),
        "total_us": total.time_us if timed else None,
        "share": total.share,
        "bytes": None if total.bytes is None else round(total.bytes),
        "flops": None if total.flops is None else round(total.flops),
    }
