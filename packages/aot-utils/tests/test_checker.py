import json
import logging
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import aot_utils
from aot_utils._checking.catalog import MODULES, cases, select
from aot_utils._checking.comparing import mismatches
from aot_utils._checking.judging import judge

from . import broken
from .support import EXAMPLE, aten, cli

PROOFS = [
    ("bakes_in_the_first_result", "values.fresh_inputs", "wrong"),
    ("computes_doubles_as_floats", "dtypes.float64", "wrong"),
    ("ones_for_the_incoming_gradient", "gradients.incoming_gradient", "wrong"),
    ("merges_equal_outputs", "outputs.equal_but_separate", "wrong"),
    ("drops_graphs_without_outputs", "non_tensors.no_outputs", "wrong"),
    ("bakes_in_sizes", "dynamic.sizes", "wrong"),
    ("specialises_sizes", "dynamic.no_recompiles", "warning"),
    ("makes_inputs_contiguous", "mutation.non_contiguous_input", "wrong"),
    ("freezes_parameters", "state.parameter_updated", "wrong"),
    ("copies_outputs", "aliasing.view_of_an_input", "wrong"),
    ("ignores_offsets", "layouts.offset", "wrong"),
    ("reuses_output_buffers", "lifetimes.earlier_outputs", "wrong"),
    ("warms_up_on_the_users_tensors", "warm_up.inputs", "wrong"),
    ("fixes_the_seed", "random.fresh", "wrong"),
    ("holds_saved_tensors", "boxing.saved_tensors_released", "warning"),
    ("is_not_boxed", "boxing.no_warning", "warning"),
    ("drops_unused_calls", "special.order_of_effects", "wrong"),
    ("lowers_matmul_precision", "modes.global_state", "wrong"),
    ("caches_by_node_names", "integration.graphs_that_look_alike", "wrong"),
    ("swallows_options", "integration.options", "warning"),
    ("falls_back_quietly", "values.arithmetic", "fell_back"),
]
TORCHS_FAULTS = {"modes.autocast_off_in_backward", "mutation.after_a_clone"}


def verdict(backend, name):
    (case,) = [case for case in cases() if case.name == name]
    return judge(case, backend, "cpu")


@pytest.mark.parametrize(("backend", "name", "result"), PROOFS)
def test_a_fault_that_a_plain_comparison_misses_is_found(backend, name, result):
    backend, x = getattr(broken, backend), torch.randn(4)
    assert verdict(backend, name).result == result
    assert torch.get_float32_matmul_precision() == "highest"
    torch.compiler.reset()
    torch.testing.assert_close(
        torch.compile(lambda x: x.tanh() - 2, backend=backend)(x), x.tanh() - 2
    )
    torch.set_float32_matmul_precision("highest")


def test_every_behaviour_has_its_proof():
    assert {name.partition(".")[0] for _, name, _ in PROOFS} == {case.behaviour for case in cases()}
    assert len({case.name for case in cases()}) == len(cases()) >= 50
    assert all(case.cause for case in cases())


def test_every_file_of_cases_runs_and_global_settings_are_checked_first():
    files = (Path(aot_utils.__file__).parent / "_checking/cases").glob("[!_]*.py")
    assert sorted(MODULES) == sorted(file.stem for file in files)
    assert cases()[0].name == "modes.global_state"


@pytest.mark.parametrize("folder", ["torch/autograd", "_checking/cases"])
def test_an_error_at_run_time_is_the_backends_own_whatever_its_folder_is_called(tmp_path, folder):
    file = tmp_path / folder / "mine.py"
    file.parent.mkdir(parents=True)
    file.write_text("def backend(gm, _):\n    return lambda *args: 1 / 0\n")
    found = verdict(runpy.run_path(str(file))["backend"], "values.arithmetic")
    assert (found.result, found.detail) == ("wrong", "it compiled, and then raised an exception")
    assert found.actual == "ZeroDivisionError: division by zero"


def test_a_fallback_is_seen_in_the_arguments_of_a_log_message():
    def backend(gm, _):
        logging.getLogger("mine").debug("%s: %s", "mm", "falling back to eager")
        return gm.forward

    assert verdict(backend, "values.arithmetic").fallback == "mm: falling back to eager"


def test_a_compile_that_is_put_off_can_still_be_refused():
    late = aot_autograd(fw_compiler=lambda gm, _: broken.boxed(gm), bw_compiler=broken.refuses)
    assert verdict(late, "gradients.incoming_gradient").result == "refused"
    strict = aot_utils.make_backend(broken.refuses, specialize=True, strict=True)
    assert verdict(strict, "dynamic.sizes").result == "refused"
    raises = aot_autograd(
        fw_compiler=lambda gm, _: broken.boxed(gm), bw_compiler=broken.raises_when_called
    )
    assert verdict(raises, "gradients.incoming_gradient").result == "wrong"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["refuses", "raises_when_called", "falls_back_quietly"])
def test_no_check_counts_as_computed_by_a_backend_that_computes_nothing(backend):
    report = aot_utils.check_backend(f"{broken.__file__}:{backend}")
    assert [check.name for check in report.checks if check.computed] == []


@pytest.mark.parametrize(
    ("results", "ok"),
    [
        (["pass", "refused", "fell_back"], True),
        (["warning"], True),
        (["pass", "wrong"], False),
        (["refused", "fell_back"], False),
        ([], False),
    ],
)
def test_ok_needs_something_to_have_been_computed(results, ok):
    checks = tuple(aot_utils.Check("a.b", "a", result) for result in results)
    assert aot_utils.Report("mine", "cpu", checks).ok is ok


def test_a_warning_about_a_fallback_proves_nothing():
    def backend(gm, example_inputs, **ignored):
        return broken.falls_back_quietly(gm, example_inputs)

    report = aot_utils.check_backend(backend, k="integration.options")
    assert (report.counts, report.ok) == ({"warning": 1}, False)
    assert "nothing is proven" in str(report)


def test_a_suite_fails_if_the_backend_refuses_all_of_it():
    def backend(gm, example_inputs):
        return gm if example_inputs[0].dtype == torch.uint8 else 1 / 0

    (case,) = select("int16")
    with pytest.raises(pytest.skip.Exception):
        aot_utils.backend_tests(backend, k="int16,uint8")(case)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="nothing is proven"):
        aot_utils.backend_tests(backend, k="int16")(case)


def test_an_exception_while_compiling_is_a_refusal():
    found = verdict(broken.refuses, "values.arithmetic")
    assert (found.result, found.detail) == ("refused", "NotImplementedError: no such operator here")
    assert verdict(broken.returns_nothing, "gradients.none").result == "wrong"
    with torch._dynamo.config.patch(suppress_errors=True):
        assert verdict(broken.refuses, "integration.graph_breaks").result == "fell_back"


@pytest.mark.parametrize(
    ("dtype", "rougher"),
    [
        (torch.float64, torch.float32),
        (torch.float32, torch.float16),
        (torch.float16, torch.bfloat16),
    ],
)
def test_each_dtype_is_held_to_its_own_precision(dtype, rougher):
    def rounding(gm, _):
        return lambda x: [y.to(dtype) for y in gm(x.to(rougher))]

    assert verdict(rounding, f"dtypes.{str(dtype).removeprefix('torch.')}").result == "wrong"
    x = torch.randn(64).to(dtype)
    assert not list(mismatches("x", x, x * (1 + torch.finfo(dtype).eps)))


def test_eager_gets_no_false_alarm():
    result = cli("check", "eager", "--json")
    checks = json.loads(result.stdout)["checks"]
    assert [(c["name"], c["result"]) for c in checks] == [(case.name, "pass") for case in cases()]
    assert result.returncode == 0


def test_torchs_own_faults_are_shown_as_they_are():
    result = cli("check", "aot_eager", "--json")
    others = [check for check in json.loads(result.stdout)["checks"] if check["result"] != "pass"]
    assert {check["name"] for check in others} <= TORCHS_FAULTS
    assert all(check["result"] == "wrong" and check["torch_fault"] for check in others)
    assert result.returncode == bool(others)
    if torch.__version__ < "2.14":  # A later torch may mend them.
        assert len(others) == len(TORCHS_FAULTS)


@pytest.mark.slow
def test_the_numpy_example_passes():
    report = aot_utils.check_backend(f"{EXAMPLE}:backend")
    assert report.counts.keys() == {"pass", "fell_back"}, report


def test_a_crash_or_a_hang_ends_that_case_alone():
    report = aot_utils.check_backend(
        f"{broken.__file__}:dies_or_hangs", k="int32,int16,int8", timeout=15
    )
    assert [check.result for check in report.checks] == ["crashed", "crashed", "timeout", "pass"]
    assert "exited with code 3" in report.checks[0].detail
    assert re.search(r"SIGSEGV, in .*string_at", report.checks[1].detail)
    assert not report.ok


def test_a_failure_prints_both_values_the_cause_and_a_program_that_shows_it(tmp_path):
    result = cli("check", f"{broken.__file__}:makes_inputs_contiguous", "-k", "mutation")
    assert result.returncode == 1
    expected, actual = re.findall(r"(?:expected|actual): +(-?\d\.\d+)", result.stdout)
    assert float(expected) == pytest.approx(float(actual) + 1)
    assert "likely cause: Inputs are made contiguous" in result.stdout
    program = re.search(r"^    from __future__.*print\(how.*?\n", result.stdout, re.S | re.M)[0]
    (tmp_path / "shown.py").write_text(re.sub(r"(?m)^    ", "", program))
    shown = subprocess.run([sys.executable, tmp_path / "shown.py"], capture_output=True, text=True)
    eager, compiled = shown.stdout.removeprefix("eager").split("compiled")
    assert f"{float(expected):.4f}" in eager and f"{float(actual):.4f}" in compiled


def test_every_printed_program_runs(tmp_path):
    for number, case in enumerate(cases()):
        (tmp_path / f"{number}.py").write_text(case.program("backend = 'eager'", "cpu", None))
    each = "import glob, runpy, torch\nfor file in glob.glob('*.py'):\n"
    each += "    torch.compiler.reset()\n    runpy.run_path(file)"
    result = subprocess.run(
        [sys.executable, "-c", each], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"(?m)^compiled \{", result.stdout)) == len(cases())


def test_a_backend_that_exists_only_in_this_process():
    scale = 2

    def compiler(gm, _):
        return lambda *args: [y * scale for y in gm(*args)]

    local = aot_utils.make_backend(compiler, supported={aten.mul, aten.add.Tensor})
    torch._dynamo.register_backend(broken.reuses_output_buffers, name="only_registered_here")
    for backend, k in ((local, "fresh_inputs"), ("only_registered_here", "earlier_outputs")):
        assert aot_utils.check_backend(backend, k=k).counts == {"wrong": 1}


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["aot_eagre"], "did you mean aot_eager"),
        (["mine.py:bakend"], "did you mean backend"),
        (["mien.py:backend"], "did you mean mine.py"),
        (["mine:number"], "not a function"),
        (["nowhere:backend"], "No module named 'nowhere'"),
        (["eager", "--device", "gpu"], "the device 'gpu' cannot be used"),
        (["eager", "-k", "nothing"], "the behaviours are modes"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, args, words):
    (tmp_path / "mine.py").write_bytes("number = 1\r\nbackend = len  # é\r\n".encode("utf-8-sig"))
    result = cli("check", *args, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert words in result.stderr


def test_the_checks_in_an_authors_own_suite(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import aot_utils\n"
        "def copying(gm, _):\n"
        "    return lambda *args: [y.clone() for y in gm(*args)]\n"
        "known = ['aliasing.view_of_an_input']\n"
        "test_backend = aot_utils.backend_tests(copying, k='aliasing', known_failures=known)\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "--import-mode=importlib"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 2 passed, 1 xfailed" in output
    assert "test_backend[aliasing.views_of_one_result]" in output


def test_help_and_the_list_of_cases_need_no_torch():
    program = "import sys; sys.modules['torch'] = None; from aot_utils._cli import main; main()"
    result = subprocess.run([sys.executable, "-c", program, "check", "--help"], capture_output=True)
    assert result.returncode == 0
    assert [case.name for case in select("Uint8 or cond")] == ["dtypes.uint8", "special.cond"]


@pytest.mark.parametrize(
    "device",
    [pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("npu", marks=pytest.mark.npu)],
)
class TestOnAnAccelerator:
    def test_no_false_alarm(self, device):
        report = aot_utils.check_backend("aot_eager", device=device)
        assert {c.name for c in report.checks if c.result != "pass"} <= TORCHS_FAULTS, report

    def test_a_backend_of_one_function_passes_and_a_broken_one_does_not(self, device):
        backend = aot_utils.make_backend(lambda graph, inputs: graph)
        for case in select("autocast, fresh_inputs, incoming_gradient"):
            assert judge(case, backend, device).result == "pass", case.name
        (case,) = select("values.fresh_inputs")
        assert judge(case, broken.bakes_in_the_first_result, device).result == "wrong"
