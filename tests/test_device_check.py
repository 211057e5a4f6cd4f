"""tools/device_check.py goes on whatever happens, and calls nothing a pass that did not run."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))
from tools.device_checks import environment, outcomes, plan  # noqa: E402
from tools.device_checks.processes import Job, run_jobs  # noqa: E402
from tools.device_checks.report import Report  # noqa: E402

sys.path.remove(str(ROOT))
HANG = "import os, time; print(os.getpid()); time.sleep(600)"


@pytest.fixture
def run(tmp_path):
    def run(*jobs, **options):
        report = Report(tmp_path / "report.json", {"device": "cpu"})
        report.expect(jobs)
        variables = environment.child_environment(tmp_path / "metadata")
        run_jobs(jobs, tmp_path, variables, report.note, **options)
        written = json.loads(report.path.read_text())
        return written["exit_code"], {result["name"]: result for result in written["results"]}

    return run


def test_it_goes_on_after_a_crash_a_hang_and_a_missing_dependency(run):
    code, results = run(
        Job("crash", ("-c", "import os; os.kill(os.getpid(), 11)")),
        Job("hang", ("-c", HANG), seconds=3),
        Job("lacking", ("-c", ""), needs=("no-such-package", "pytest>=999", "pytest>=8.3")),
        Job("error", ("-c", "print('so far so good'); 1 / 0")),
        Job("peer", ("-c", "raise SystemExit('no such backend')"), optional=True),
        Job("last", ("-c", "print('fine')")),
    )
    assert code == 1
    assert [(result["status"], result["summary"]) for result in results.values()] == [
        ("crashed", "killed by signal 11 (Segmentation fault)"),
        ("timeout", "no end after 3 s"),
        ("not run", "it needs no-such-package, pytest>=999"),
        ("failed", "ZeroDivisionError: division by zero"),
        ("unavailable", "no such backend"),
        ("pass", "fine"),
    ]
    assert 'File "<string>", line 1' in results["crash"]["stderr"]
    assert not psutil.pid_exists(int(results["hang"]["stdout"]))


def test_what_the_budget_cuts_off_is_not_run(run):
    jobs = Job("begun", ("-c", HANG), optional=True), Job("waiting", ("-c", ""))
    code, results = run(*jobs, deadline=time.monotonic() + 1)
    assert (code, [result["status"] for result in results.values()]) == (2, ["not run"] * 2)


def test_skipped_tests_are_no_pass(run, tmp_path):
    (file := tmp_path / "test_it.py").write_text(
        "import pytest\ndef test_one(): pass\ndef test_two(): pytest.skip('no device')\n"
    )
    arguments = "-m", "pytest", f"--junitxml={outcomes.JUNIT}", str(file)
    code, results = run(Job("tests", arguments, read=outcomes.by_pytest))
    assert (code, results["tests"]["summary"]) == (2, "1 passed, 1 skipped; no device")


def test_backend_names_need_no_install(run):
    program = (
        "from importlib.metadata import *; print(*entry_points(group='torch_dynamo_backends'))"
    )
    _, results = run(Job("names", ("-S", "-c", program)))
    assert all(f"name='{name}'" in results["names"]["stdout"] for name in ("npugraph", "regional"))


@pytest.mark.parametrize("device", ["cuda", "npu"])
def test_the_plan_names_tests_and_cases_that_exist(device):
    cases = (ROOT / "packages/npugraph-backend/src/npugraph_backend/_selftest/cases.py").read_text()
    for job in plan.checks(device, ""):
        if "pytest" in job.arguments:
            assert Path(job.arguments[-1].partition("::")[0]).is_file()
        elif "-k" in job.arguments:
            assert f"def {job.arguments[-1]}(" in cases


def test_a_device_that_cannot_be_used_gets_one_line_and_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, ROOT / "tools/device_check.py", "--device", "cuda"]
    for message in ("cannot use cuda: ", "device-check-cuda.json exists; --force"):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 2
        assert done.stderr.splitlines()[-1].startswith(f"device_check: {message}")
    written = json.loads((tmp_path / "device-check-cuda.json").read_text())
    assert [result["status"] for result in written["results"]] == ["not run"]
    assert written["versions"]["torch"]
