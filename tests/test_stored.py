"""What released versions wrote, in each format. Every later release must open it whole.

Never write these anew. For another format, add a folder beside them.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch

import aoti_minifier
import inductor_trace
from aoti_minifier._case.diagnosis import Diagnosis
from inductor_trace._tuning.result import Tuning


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


def holds(new, old):
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize(("name", "kind"), [("diagnosis-1", Diagnosis), ("tune-1", Tuning)])
def test_a_result_keeps_every_key_and_value(stored, name, kind):
    data = (stored / f"{name}.json").read_bytes()
    written = msgspec.json.encode(msgspec.json.decode(data, type=kind))
    assert holds(json.loads(written), json.loads(data))


def test_the_checkers_results(stored):
    file, page = stored / "results-1.json", stored / "page.html"
    assert run("-m", "aot_utils", "scorecard", file, "-o", page).returncode == 0
    assert all(text in page.read_text() for text in ("wrong (torch)", "torch.masked_select(x0"))
    options = "--ops", "-k", "ops.add.float32", "--modes", "forward,backward", "--json"
    result = run("-m", "aot_utils", "check", "aot_eager", *options, "--against", file)
    assert json.loads(result.stdout)["against"] == {"worse": [], "better": [], "new": []}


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
