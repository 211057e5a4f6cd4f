"""The tests that need an NPU, on the fake one. A device type lasts as long as its process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FAKE = ROOT / "tests/fake_npu"


def packages_with_npu_tests():
    tests = ROOT.glob("packages/*/tests/*.py")
    return sorted(
        {test.parts[-3] for test in tests if re.search(r"mark\.(fake_)?npu", test.read_text())}
    )


@pytest.mark.parametrize("package", packages_with_npu_tests())
def test_on_the_fake_npu(package):
    path = os.pathsep.join(filter(None, [str(FAKE), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-q", "-m", "npu or fake_npu", f"packages/{package}"]
    done = subprocess.run(
        command, cwd=ROOT, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True
    )
    # pytest also fails if it finds nothing to run.
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-2000:]
