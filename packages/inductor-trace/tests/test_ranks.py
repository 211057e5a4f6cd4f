"""Several ranks, one trace."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import inductor_trace
from inductor_trace._analysis.ranks import Ranks, format_ranks

from .support import PROGRAMS, cli, tag_at


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job") / "trace"
    launcher = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = ["-m", "inductor_trace", "run", "-o", folder, PROGRAMS / "ranks.py", "part"]
    result = subprocess.run(
        [sys.executable, "-m", *launcher, *command],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stderr
    return folder, result.stderr


def test_one_trace_one_summary_and_equal_graphs_once(job):
    folder, printed = job
    assert printed.count("Report:") == 1
    assert "4 graphs (1 forward, 1 backward, 2 inference" in printed
    graphs = json.loads(cli("show", folder, "--json").stdout)["graphs"]
    kinds = ("forward", "backward", "inference")
    assert [(g["rank"], g["kind"]) for g in graphs] == [(r, k) for r in (0, 1) for k in kinds]
    assert inductor_trace.load(folder).gaps == ()
    assert (folder / "report.html").exists()


def test_where_ranks_diverge_is_reported(job):
    shown = json.loads(cli("show", job[0], "--json").stdout)
    found = {item["kind"]: item for item in shown["rank_differences"]}
    order, recompiles = found["collectives"], found["recompiles"]
    assert "all_reduce of f32[4] on rank 0; all_gather_into_tensor on rank 1" in order["reason"]
    assert tag_at(order["file"], order["line"]) == "gather"
    assert tag_at(found["graphs"]["file"], found["graphs"]["line"]) == "reduce"
    assert (recompiles["ranks"], tag_at(recompiles["file"], recompiles["line"])) == ([1], "sizes")
    assert shown["findings"][0]["title"] == order["title"]
    assert "order of collectives" in cli("check", job[0]).stdout


def twice(trace, **changes):
    """`trace` as rank 0, and a copy of it as rank 1."""
    graphs = [replace(g, id=f"r1-{g.id}", rank=1, **changes) for g in trace.graphs]
    compiles = [
        replace(c, id=f"r1-{c.id}", rank=1, graphs=[g.id for g in graphs]) for c in trace.compiles
    ]
    return replace(trace, graphs=(*trace.graphs, *graphs), compiles=(*trace.compiles, *compiles))


def test_ranks_that_agree_or_differ_only_in_cache_hits(training):
    trace = training.trace
    alike = Ranks(twice(trace))
    assert (alike.differences, alike.deduplicated.graphs) == ([], trace.graphs)
    assert alike.deduplicated.compiles == trace.compiles
    (difference,) = Ranks(twice(trace, cached=not trace.graphs[0].cached)).differences
    assert difference.kind == "cache"
    assert Ranks(twice(trace, cached=None)).differences == []


def test_a_rank_that_left_nothing_is_named(job, tmp_path):
    folder = shutil.copytree(job[0], tmp_path / "trace")
    for path in folder.glob("*/rank1*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert "The trace has nothing from rank 1" in cli("show", folder).stdout


@given(st.sets(st.integers(0, 40), min_size=1))
def test_a_list_of_ranks_reads_back(ranks):
    runs = [run.split("-") for run in format_ranks(ranks).partition(" ")[2].split(", ")]
    assert {rank for run in runs for rank in range(int(run[0]), int(run[-1]) + 1)} == ranks
