"""What released versions wrote, in each format. Every later release must open it whole.

Never write these anew. For another format, add a folder beside them.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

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


BLOCKS = """
import copy, torch, regional_inductor, stored_blocks

torch.set_num_threads(1)
eager = stored_blocks.make(3)
model = regional_inductor.load(copy.deepcopy(eager), "blocks.zip")
x = torch.randn(4, 8, requires_grad=True)
found = []
for net in (model, eager):
    with torch.no_grad():
        y = net(x.detach())
    found.append((y, torch.autograd.grad(net(x).square().sum(), [x, *net.parameters()])))
torch.testing.assert_close(*found)
print(regional_inductor.report(model))
"""


def test_compiled_blocks(stored):
    """They were built for x86-64-v3, and so run on any CPU with AVX2."""
    result = subprocess.run(
        [sys.executable, "-c", BLOCKS],
        cwd=stored / "blocks-1",
        env={**os.environ, "CXX": "none"},
        capture_output=True,
        text=True,
    )
    if (torch.__version__, sys.version_info[:2]) == ("2.13.0+cpu", (3, 11)):
        assert "6 of 6 calls ran compiled" in result.stdout, result.stderr
    else:
        assert "ValueError: blocks.zip is for " in result.stderr
