"""`--ops` and `--models`, on backends with known faults."""

import json
import os
import re
import runpy
import signal
import subprocess
import sys
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aot_utils
from aot_utils._checking.comparing import is_as_close
from aot_utils._checking.operators.arguments import with_changed_arguments
from aot_utils._checking.operators.choosing import most_varied
from aot_utils._checking.operators.recording import record, tensor_text

from . import wrong_operators
from .support import aten, cli

pytest.importorskip("expecttest")

UNRELIABLE = """
import os, time, torch, aot_utils

def compiler(gm, inputs):
    targets = {str(node.target) for node in gm.graph.nodes}
    if "aten.cosh.default" in targets:
        os.abort()
    if "aten.sinh.default" in targets and os.path.exists("hang"):
        open("hanging", "w").close()
        time.sleep(1000)
    print(*targets, file=open("compiled", "a"))
    return gm

backend = aot_utils.make_backend(compiler)
"""


def named(*operators, dtype="float32"):
    return ",".join(f"ops.{name}.{dtype}" for name in operators)


def fails(script, folder):
    (folder / "script.py").write_text(script)
    with pytest.raises(AssertionError, match="not close"):
        runpy.run_path(str(folder / "script.py"))


@pytest.mark.parametrize(
    "names",
    [
        ["sub", "round", "amax", "topk", "nn.functional.relu", "cumsum"],
        pytest.param(list(wrong_operators.FAULTS), marks=pytest.mark.slow),
    ],
    ids=["six", "all"],
)
def test_a_subtle_fault_is_named_with_a_script_that_shows_it(names, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    backend = f"{wrong_operators.__file__}:every_fault"
    modes = "forward,backward,non-contiguous"
    report = aot_utils.check_backend(backend, ops=True, k=named(*names, "tanh"), modes=modes)
    checks = {check.operator: check for check in report.checks}
    assert checks.pop("tanh").result == "pass"
    found = {name: (c.result, c.detail.split(":")[0], c.torch_fault) for name, c in checks.items()}
    assert found == {name: ("wrong", wrong_operators.FAULTS[name][0], False) for name in names}
    for check in checks.values():
        assert set(re.findall(r"(?m)^(?:import|from) (\w+)", check.program)) == {
            "__future__",
            "torch",
            "sys",
        }
        fails(check.program, tmp_path)


def test_dtypes_sizes_randomness_and_whose_fault_it_is():
    def backend(gm, inputs):
        def compiler(gm, _):
            first = []
            if any(node.target is aten.cosh.default for node in gm.graph.nodes):
                raise NotImplementedError("no cosh")

            def run(*args):
                first.append(gm(*args))
                return first[0] if "aten.sinh" in gm.code else first[-1]

            return run

        torch.rand(1)
        return aot_utils.make_backend(compiler, strict=True)(gm, inputs)

    k = named("cosh", "sinh", "rand_like", "sparse.sampled_addmm") + ",bitwise_not"
    report = aot_utils.check_backend(
        backend, ops=True, k=k, dtypes=[torch.float32, "bool"], modes="forward,dynamic", samples=2
    )
    assert {c.name: (c.result, c.torch_fault) for c in report.checks} == {
        "ops.bitwise_not.bool": ("pass", False),
        "ops.cosh.float32": ("refused", False),
        "ops.rand_like.float32": ("pass", False),
        "ops.sinh.float32": ("wrong", False),
        "ops.sparse.sampled_addmm.float32": ("refused", True),
    }
    _, _, random, sinh, sparse = report.checks
    assert "only shapes and dtypes" in random.detail
    assert sinh.modes == {"forward": "pass", "dynamic": "wrong"}
    assert sparse.detail == "not checked, as Dynamo does not take sparse tensors"


def test_a_run_survives_a_crash_and_resumes_after_it_is_stopped(tmp_path):
    (tmp_path / "mine.py").write_text(UNRELIABLE)
    (tmp_path / "hang").touch()
    options = ["check", "mine.py:backend", "--ops", "-o", "out", "--modes", "forward"]
    options += ["-k", named("acos", "cosh", "sinh", "tanh")]
    command = [sys.executable, "-m", "aot_utils", *options]
    with subprocess.Popen(command, cwd=tmp_path) as first:
        while not (tmp_path / "hanging").exists():
            assert first.poll() is None
            time.sleep(0.1)
        os.kill(first.pid, signal.SIGINT)
    for name in ("hang", "compiled"):
        (tmp_path / name).unlink()

    written = (tmp_path / "mine.py").stat().st_mtime_ns
    os.utime(tmp_path / "mine.py")
    changed = cli(*options, cwd=tmp_path)
    assert (changed.returncode, "of other code; --force" in changed.stderr) == (2, True)
    os.utime(tmp_path / "mine.py", ns=(written, written))

    resumed = cli(*options, "--json", "--jobs", "2", cwd=tmp_path)
    assert (resumed.returncode, "Resuming after 2 of 4" in resumed.stderr) == (1, True)
    assert "acos" not in (tmp_path / "compiled").read_text()
    checks = json.loads(resumed.stdout)["checks"]
    assert [check["result"] for check in checks] == ["pass", "crashed", "pass", "pass"]
    assert not checks[1]["torch_fault"]
    assert "torch.cosh(x0)" in (tmp_path / "out/scripts/ops.cosh.float32.py").read_text()
    assert json.loads((tmp_path / "out/results.json").read_text())["checks"] == checks


def test_models_say_how_much_ran_in_the_backend_and_what_would_complete_them(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import aot_utils\n"
        "lacking = 'aten.tanh.default', 'aten.topk.default', 'aten.leaky_relu.default'\n"
        "backend = aot_utils.make_backend(\n"
        "    lambda gm, _: gm, supported=lambda node: str(node.target) not in lacking\n"
        ")\n"
    )
    result = cli(
        "check", "mine.py:backend", "--models", "-k", "inference", "-o", "out", cwd=tmp_path
    )
    assert result.returncode == 0
    checks = json.loads((tmp_path / "out/results.json").read_text())["checks"]
    found = {check["name"].split(".")[1]: check for check in checks}
    assert (found["decoder"]["result"], found["decoder"]["share"]) == ("pass", 1)
    assert found["encoder"]["missing"] == {"aten.tanh.default": 1}
    assert found["encoder"]["result"] == "fell_back" and 0.9 < found["encoder"]["share"] < 1
    assert re.search(r"then whole\naten.tanh.default +2 +7 +2\n", result.stdout)


def test_another_backend_is_measured_by_the_kernels_of_torch_that_still_run():
    def backend(gm, inputs):
        import numpy

        def conv1d(x, weight, bias, *_):
            windows = numpy.lib.stride_tricks.sliding_window_view(x.numpy(), 3, -1)
            y = numpy.einsum("bitk,oik->bot", windows, weight.numpy(force=True))
            return torch.from_numpy(y + bias.numpy(force=True)[:, None])

        for node in gm.graph.find_nodes(op="call_function", target=torch.conv1d):
            node.target = conv1d
        return torch.fx.GraphModule(gm, gm.graph)

    [check] = aot_utils.check_backend(backend, models=True, k="recurrent.inference").checks
    assert check.result == "pass" and 0 < check.share < 0.1
    assert check.missing["aten.addmm"] == 6 and "aten.convolution" not in check.missing


def test_operators_and_models_in_an_authors_own_suite(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import aot_utils\n"
        f"test_backend = aot_utils.backend_tests({wrong_operators.__file__ + ':every_fault'!r},\n"
        f"    ops=True, models=True, k={named('sign', 'round', 'tanh') + ',convnet.training'!r},\n"
        "    modes='forward', known_failures=['ops.sign.float32'])\n"
    )
    command = [sys.executable, "-m", "pytest", "-q"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "2 failed, 1 passed, 1 xfailed" in output
    assert re.findall(r"FAILED .*\[(.*?)\]", output) == [
        "ops.round.float32",
        "models.convnet.training",
    ]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--ops", "--dtypes", "flaot32"], "did you mean float32"),
        (["--ops", "--modes", "backwards"], "did you mean backward"),
        (["--dtypes", "float16"], "add --ops"),
        (["--ops", "--samples", "0"], "one sample"),
        (["--jobs", "0"], "at least 1"),
        (["--ops"], "needs expecttest: install aot-utils with its extra"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, args, words):
    (tmp_path / "expecttest.py").write_text("raise ModuleNotFoundError(name=__name__)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    result = cli("check", "eager", *args)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert words in result.stderr


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.floats(width=32), min_size=12, max_size=12),
    st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.complex64, torch.bool]),
    st.sampled_from(["x", "x.t()", "x[1:, ::2]", "x[0, 0]", "x[:0]", "x[:1].expand(2, 4)"]),
)
def test_a_script_has_the_very_tensor(values, dtype, view):
    x = eval(view, {"x": torch.tensor(values).to(dtype).reshape(3, 4)})
    y = eval(tensor_text(x))
    torch.testing.assert_close(y, x, rtol=0, atol=0, equal_nan=True, check_stride=True)
    assert y.storage_offset() == x.storage_offset()


def test_a_wrapper_is_written_as_the_calls_that_it_makes():
    def wrapper(x, *, dim):
        values, _ = x.mT.clone().mul_(float("inf")).max(dim)
        return torch.nn.functional.relu(values[..., : x.shape[0]])

    x = torch.randn(2, 3)
    call = record(wrapper, [x], {"dim": -1})
    assert call.body == (
        "y0 = x0.mT",
        "y1 = y0.clone()",
        "y2 = y1.mul_(float('inf'))",
        "y3 = y2.max(-1)",
        "y4 = y3[0].__getitem__((Ellipsis, slice(None, 2, None)))",
        "return torch.nn.functional.relu(y4, inplace=False)",
    )
    assert torch.equal(*call.inputs, x)


def test_a_rare_argument_is_among_the_first_samples():
    usual = [([torch.ones(n, 2)], {}) for n in range(2, 50)]
    unseen, rare = ([torch.ones(0)], {"alpha": 2}), ([torch.ones(9, 9)], {"alpha": 2})
    ordered = list(most_varied([*usual, unseen, rare]))
    assert ordered[0] is rare and len({*map(id, ordered)}) == 50


def test_rounding_is_told_from_error_by_float64():
    a, b = torch.randn(8, 4096) * 9, torch.randn(4096, 8) * 9
    expected, exact, tolerance = a @ b, a.double() @ b.double(), (1.3e-6, 1e-5)
    reordered = a.flip(1) @ b.flip(0)
    assert not torch.allclose(reordered, expected, *tolerance)
    assert is_as_close(expected, reordered, exact, tolerance)
    assert not is_as_close(expected, a.half().float() @ b, exact, tolerance)


def test_each_switch_and_float_is_changed_once_where_it_matters():
    x = torch.randn(3, 4)
    calls = [
        record(lambda x: torch.topk(x, 1, 1, True, True), [x], {}),
        record(lambda x: x.topk(2, 1, True, True), [x], {}),
        record(torch.nn.functional.leaky_relu, [x.abs()], {}),
        record(torch.nn.functional.leaky_relu, [-x.abs()], {}),
        record(torch.nn.functional.leaky_relu, [x], {}),
    ]
    changed = list(with_changed_arguments(calls, lambda call, _: call is not calls[2]))
    slope = 0.01 / 2 + 0.2
    assert [call.body for call in changed] == [
        ("return torch.topk(x0, 1, 1, False, True)",),
        ("return x0.topk(2, 1, False, True)",),
        (f"return torch.nn.functional.leaky_relu(x0, negative_slope={slope}, inplace=False)",),
    ]
    assert changed[2].inputs is calls[3].inputs


def test_torchs_widest_tolerances_do_not_let_zeros_pass(tmp_path):
    backend = "lambda gm, _: lambda *args: [x * (x.abs() > 1) for x in gm(*args)]"
    (tmp_path / "mine.py").write_text(f"backend = {backend}")
    options = "--ops", "-k", "deg2rad", "--dtypes", "float16", "--modes", "forward"
    done = cli("check", "mine.py:backend", *options, cwd=tmp_path)
    assert (done.returncode, "ops.deg2rad.float16: wrong" in done.stdout) == (1, True), done
