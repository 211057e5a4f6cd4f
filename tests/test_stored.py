"""Folders of format 1, as the first release wrote them. Every later release must open them whole.

Never write them anew. For another format, add folders beside them.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import aoti_minifier
import inductor_trace


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored", tmp_path / "stored")


def run(*args):
    return subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True)


def test_a_trace(stored):
    folder = stored / "trace-1"
    trace = inductor_trace.load(folder)
    assert [graph.kind for graph in trace.graphs] == ["forward", "backward"]
    product, activation = trace.graphs[0].calls
    assert (product.kernel, product.sources[0].line, product.flops) == (
        "extern_kernels.mm",
        6,
        1024,
    )
    assert (activation.sources[0].line, activation.runs) == (7, 2)
    assert activation.time_us > 0
    assert [found.line for found in trace.graph_breaks] == [5]
    assert "y = x @ w" in run("-m", "inductor_trace", "show", folder).stdout
    for command in (["report"], ["diff", folder], ["timeline", "-o", stored / "t.json"]):
        assert run("-m", "inductor_trace", command[0], folder, *command[1:]).returncode == 0
    replayed = run("-m", "inductor_trace", "replay", folder, "forward", "--json")
    assert json.loads(replayed.stdout)["times"], replayed.stderr


def test_a_minifier_folder(stored):
    folder = stored / "minified-1"
    assert json.loads((folder / "result.json").read_text())["ops"] == ["aten.relu.default"]
    assert aoti_minifier.get_args(folder)
    result = run("-m", "aoti_minifier", "run", folder)
    assert (result.returncode, "compile failure" in result.stdout) == (1, True), result.stderr
