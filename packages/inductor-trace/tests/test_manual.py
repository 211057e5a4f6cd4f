"""The manual's commands, and the public names."""

import os
import re
import subprocess
import sys
from pathlib import Path

import inductor_trace

MANUAL = Path(__file__).parent.parent / "README.md"


def test_the_first_example_runs(tmp_path):
    program, commands = re.findall(r"```(?:python|sh)\n(.*?)```", MANUAL.read_text(), re.DOTALL)[:2]
    (tmp_path / "train.py").write_text(program)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-ec", commands],
        cwd=tmp_path,
        env={**os.environ, "PATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert re.search(r"Kernels by time.*train\.py:\d+.*report\.html", result.stderr, re.DOTALL)
    assert re.search(r"train\.py:12: \d calls", result.stdout)


def test_the_public_names():
    functions = {"record", "load", "check", "__version__", "TraceError", "CheckError"}
    model = {"Trace", "Graph", "Call", "Source", "Unfused", "Autotuning", "Compile", "Gap"}
    events = {"GraphBreak", "Recompile", "Failure"}
    assert set(inductor_trace.__all__) == functions | model | events | {"tune", "Tuning"}
