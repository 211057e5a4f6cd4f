"""`diff` and `check`, on versions of one small program."""

import json
import re
import runpy
import shutil
import uuid

import pytest
import torch

import inductor_trace
from inductor_trace._analysis.diff.graphs import _line_times
from inductor_trace._analysis.diff.model import Line

from .support import cli

PROGRAM = """\
import torch

def block(x, w):
    y = x @ w
    y = y.sin()
    return y * 3

def model(x, w):
    for _ in range(2):
        x = block(x, w)
    x = x @ w
    top = x.amax(1, keepdim=True)
    return x - top

compiled = torch.compile(model, options={})
for size in (32, 32, 32):
    compiled(torch.ones(size, 32), torch.ones(32, 32))
"""
VERSIONS = {
    "base": [],
    "warm": [],
    "moved": [("import torch\n", "import torch\n\n# A comment.\n\n"), ("sin()", "sin()  # wave")],
    "activation": [("sin()", "cos()")],
    "constant": [("* 3", "* 4")],
    "operands": [("x - top", "top - x")],
    "break": [("    x = x @ w\n", "    print(end='')\n    x = x @ w\n")],
    "recompile": [("(32, 32, 32)", "(32, 32, 16)")],
    "setting": [("options={}", "options={'realize_opcount_threshold': 0, 'max_fusion_size': 0}")],
}


@pytest.fixture(scope="module")
def version(tmp_path_factory):
    home, cache_tag = tmp_path_factory.mktemp("versions"), uuid.uuid4().hex

    def trace_of(name):
        if not (home / name).exists():
            if name != "base":
                trace_of("base")
            text = PROGRAM
            for old, new in VERSIONS[name]:
                text = text.replace(old, new)
            script = home / ("base.py" if name == "warm" else f"{name}.py")
            script.write_text(text)
            torch.compiler.reset()
            skip = ["graph_diagram", "orig_fx_graph_diagram"]
            with (
                torch.compiler.config.patch(cache_key_tag=cache_tag),
                inductor_trace.record(home / name, profile=True, skip=skip),
            ):
                runpy.run_path(str(script))
        return home / name

    return trace_of


def changes(version, name, *more):
    result = cli("diff", version("base"), version(name), "--json", *more)
    found = json.loads(result.stdout)
    assert result.returncode == found["changed"] == bool(found["changes"])
    return found["changes"]


def code(change, side="after"):
    return [line["code"] for line in change[f"lines_{side}"]]


@pytest.mark.parametrize("name", ["base", "warm", "moved"])
def test_the_same_code_gives_no_change(version, name):
    assert inductor_trace.load(version(name)).graphs[0].cached == (name == "warm")
    assert changes(version, name) == []
    assert changes(version, name, "--time-threshold", 1e9) == []
    printed = cli("diff", version("base"), version(name)).stdout
    assert re.match(r"No changes\.\s+The whole run.*Kernel time", printed, re.DOTALL)


def test_a_log_and_a_recording_of_one_run_give_no_change(training, tmp_path):
    cli("import", training.log, "-o", tmp_path / "log")
    result = cli("diff", training.folder, tmp_path / "log")
    assert result.returncode == 0, result.stdout


def test_one_activation_shows_alone(version):
    (change,) = changes(version, "activation")
    assert (change["subject"], change["how"], change["count"]) == ("kernel", "changed", 2)
    assert (change["detail"], change["after"]) == ("sin -> cos", ["cpp_fused_cos_mul"])
    assert (code(change, "before"), code(change)) == (["y = y.sin()"], ["y = y.cos()"])


@pytest.mark.parametrize(("name", "line"), [("constant", "y * 4"), ("operands", "top - x")])
def test_a_change_that_keeps_the_kernels_names(version, name, line):
    (change,) = changes(version, name)
    assert code(change) == [f"return {line}"]


def test_a_new_graph_break_and_recompile(version):
    first, *rest = changes(version, "break")
    assert (first["subject"], first["how"], code(first)) == (
        "graph break",
        "added",
        ["print(end='')"],
    )
    assert ("graph", "added") in {(change["subject"], change["how"]) for change in rest}
    recompile, graph = changes(version, "recompile")
    assert (recompile["subject"], graph["subject"], graph["how"]) == ("recompile", "graph", "added")
    back = json.loads(cli("diff", version("recompile"), version("base"), "--json").stdout)
    assert [change["how"] for change in back["changes"]] == ["removed", "removed"]


def test_settings(version):
    found = {
        c["detail"]: c["after"] for c in changes(version, "setting") if c["subject"] == "setting"
    }
    assert found == {"realize_opcount_threshold": ["0"], "max_fusion_size": ["0"]}


def edited(folder, target, file, edit):
    shutil.copytree(folder, target)
    (path,) = target.glob(f"graphs/*/{file}")
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))
    return target


def test_kernels_that_are_fused_differently(version, tmp_path):
    def split(graph):
        last = graph["calls"].pop()
        graph["calls"] += [last | {"kernel": f"cpp_{n}_9", "nodes": [n]} for n in last["nodes"]]

    other = edited(version("base"), tmp_path / "split", "graph.json", split)
    next(other.glob("graphs/*/times.json")).unlink()
    (change,) = json.loads(cli("diff", version("base"), other, "--json").stdout)["changes"]
    assert (change["how"], change["after"]) == ("fused otherwise", ["cpp_amax", "cpp_sub"])
    assert "Kernel fused differently" in cli("diff", version("base"), other).stdout
    assert code(change, "before")
    assert "--profile" in cli("diff", version("base"), other, "--time-threshold", 5).stderr


def spread_of(*factors):
    return lambda times: times.update(spread=factors)


def test_a_difference_within_the_noise_is_no_change_and_no_pass(version, tmp_path):
    def slow_down(times):
        times.update(spread=[0.5, 1.0], calls=[[n, 2 * us, *c] for n, us, *c in times["calls"]])

    base = edited(version("base"), tmp_path / "base", "times.json", spread_of(0.9, 1.1))
    busy = edited(base, tmp_path / "busy", "times.json", slow_down)
    result = cli("diff", base, busy, "--time-threshold", 10)
    assert (result.returncode, "+100%, within noise" in result.stdout) == (0, True)
    result = cli("check", busy, "--against", base, "--time-threshold", 10)
    assert (result.returncode, result.stdout.startswith("Not judged")) == (0, True)
    with pytest.warns(UserWarning, match="within its noise"):
        inductor_trace.check(busy, against=base, time_threshold=10)


def test_work_that_moves_between_graphs_is_no_change_in_time(version, tmp_path):
    def slow_down(times):
        times.update(spread=[1, 1], calls=[[n, 1e6 * us, *c] for n, us, *c in times["calls"]])

    def judged(before, after):
        found = json.loads(cli("diff", before, after, "--time-threshold", 10, "--json").stdout)
        (time,) = found["times"]
        return time["caveat"], [c["how"] for c in found["changes"] if c["subject"] == "time"]

    whole = edited(version("base"), tmp_path / "whole", "times.json", slow_down)
    assert judged(whole, version("break")) == ("work has moved to another graph", [])
    assert judged(version("break"), whole) == ("work has moved here from another graph", [])
    for name in ("activation", "recompile"):
        assert judged(version(name), whole) == (None, ["slower"])
    with pytest.warns(UserWarning, match="moved here from another graph.*--step-threshold"):
        inductor_trace.check(whole, against=version("break"), time_threshold=10)


def test_of_alike_graphs_those_that_ran_most_are_compared(traced, tmp_path):
    def run(sizes):
        compiled = torch.compile(lambda x: x @ x.T, dynamic=False)
        return lambda: [compiled(torch.ones(rows, 8)) for rows in sizes]

    traced(run([2, 3, 3, 3]), profile=True)
    before = shutil.move(traced.folder, tmp_path / "before")
    traced(run([4, 4, 4, 5]), profile=True)
    (time,) = json.loads(cli("diff", before, traced.folder, "--json").stdout)["times"]
    assert time["graph"] == "0_0-inference"


def test_time_counts_only_past_a_threshold(version, tmp_path):
    def slow_down(times):
        whole = sum(call[1] for call in times["calls"])
        times["calls"][1][1] += whole

    base = edited(version("base"), tmp_path / "base", "times.json", spread_of(0.9, 1.1))
    slow = edited(base, tmp_path / "slow", "times.json", slow_down)
    assert cli("diff", base, slow).returncode == 0
    assert cli("diff", base, slow, "--time-threshold", 101).returncode == 0
    (change,) = json.loads(cli("diff", base, slow, "--time-threshold", 99, "--json").stdout)[
        "changes"
    ]
    assert (change["how"], change["detail"], code(change)) == (
        "slower",
        "+100% a run",
        ["y = y.sin()"],
    )
    inductor_trace.check(base, against=slow, time_threshold=10)
    with pytest.raises(inductor_trace.CheckError, match=r"base\.py:5: Time slower"):
        inductor_trace.check(slow, against=base, time_threshold=10)


def test_an_edited_line_is_compared_with_what_it_was(version, tmp_path):
    result = cli("diff", version("base"), version("activation"), "--json")
    lines = [item for time in json.loads(result.stdout)["times"] for item in time["lines"]]
    assert lines and all(item["before_us"] and item["after_us"] for item in lines)
    cli("diff", version("base"), version("activation"), "-o", tmp_path / "diff.html")
    titles = re.findall(r"<h2>([\w ]+)", (tmp_path / "diff.html").read_text())
    assert titles[:4] == ["Step time", "Kernel time", "Peak memory", "Compile time"]


@pytest.mark.parametrize("added", [[], ["z = other(y)"]])
def test_an_edited_line_is_found_also_where_lines_have_moved(added):
    def side(first, *codes):
        return {c: (Line("a.py", n, f"a.py:{n}", c), float(n)) for n, c in enumerate(codes, first)}

    old = side(1, "x = up(x)", "y = gelu(x)", "return down(y)")
    new = side(11, "x = up(x)", "y = relu(x)", *added, "return down(y)")
    found = {item.line.code: item.before_us for item in _line_times(old, new)}
    assert found == {"x = up(x)": 1, "y = relu(x)": 2, "return down(y)": 3} | dict.fromkeys(
        added, 0
    )


def test_the_page_of_a_diff_keeps_text_as_text(version, training, tmp_path):
    page = tmp_path / "diff.html"
    assert cli("diff", version("base"), training.folder, "-o", page).returncode == 1
    assert "&lt;/script&gt;&lt;img" in page.read_text()
    assert "<img" not in page.read_text()
    assert "--force" in cli("diff", version("base"), version("base"), "-o", page).stderr


@pytest.mark.parametrize(
    ("name", "flag", "most", "line"),
    [
        ("break", "--max-graph-breaks", 1, "break.py:11"),
        ("recompile", "--max-recompiles", 1, "recompile.py:17"),
        ("base", "--max-kernels", 6, "base.py:4"),
    ],
)
def test_a_limit_holds_exactly_and_names_the_line(version, name, flag, most, line):
    assert cli("check", version(name), flag, most).returncode == 0
    result = cli("check", version(name), flag, most - 1)
    assert (result.returncode, line in result.stdout) == (1, True)


def test_against_a_baseline_only_what_is_worse_fails(version):
    for before, after in [("base", "moved"), ("base", "activation"), ("recompile", "base")]:
        inductor_trace.check(version(after), against=version(before))
    result = cli("check", version("recompile"), "--against", version("base"), "--json")
    found = json.loads(result.stdout)["violations"]
    assert [violation["check"] for violation in found] == ["recompiles", "kernels"]
    assert [violation["causes"][0]["line"] for violation in found] == [17, 4]


def test_an_incomplete_trace_does_not_pass(traced, copy):
    traced(lambda: None)
    with pytest.raises(inductor_trace.CheckError, match="Nothing was compiled"):
        inductor_trace.check(traced.folder, max_graph_breaks=0)
    file = copy / "compiles/0_0/compile.json"
    file.write_text(file.read_text().replace('"finished":true', '"finished":false'))
    with pytest.raises(inductor_trace.CheckError, match="ended before it finished"):
        inductor_trace.check(copy, max_recompiles=9)
    with pytest.raises(inductor_trace.TraceError, match="0 or more"):
        inductor_trace.check(copy, max_kernels=-1)


def test_the_pytest_fixture(compile_gate):
    def f(x):
        print(end="")
        return x + 1

    compiled = torch.compile(f, backend="eager")
    with compile_gate(max_graph_breaks=1) as baseline:
        compiled(torch.ones(2))
    with compile_gate(against=baseline):
        compiled(torch.ones(2))
    line = f.__code__.co_firstlineno + 1
    with (
        pytest.raises(pytest.fail.Exception, match=rf"test_diff\.py:{line}: .*print"),
        compile_gate(max_graph_breaks=0),
    ):
        compiled(torch.ones(2))
