"""Names, options, the command and the manual."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import npugraph_backend
from npugraph_backend import SkipWarning, capture, npugraphify
from npugraph_backend._cli import app
from npugraph_backend._options import Options
from npugraph_backend._selftest.cases import CASES

PACKAGE = Path(__file__).parent.parent


def test_public_names():
    assert npugraph_backend.__all__ == [
        *("CaptureError", "GraphReport", "Report", "Skip", "SkipError", "SkipWarning"),
        *("__version__", "capture", "capture_step", "install", "mark_step_begin", "npugraphify"),
        *("report", "reset", "uninstall", "warm_up"),
    ]
    assert all(getattr(npugraph_backend, name) for name in npugraph_backend.__all__)


def test_help_and_import_do_not_load_torch():
    command = [sys.executable, "-X", "importtime", "-m", "npugraph_backend", "selftest", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Check a device" in result.stdout and not re.search(r"\| +torch$", result.stderr, re.M)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strikt": True}, "did you mean strict"),
        ({"strict": "no"}, "must be bool"),
        ({"max_recordings": True}, "must be int"),
        ({"max_recordings": -1}, "0 or more"),
        ({"trees": True, "cpu_scalars": True}, "cannot go with trees"),
        (["strict"], "must be a dict"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        capture(torch.sin, torch.ones(1), options=options)


def test_bad_calls():
    x = torch.ones(1)
    with pytest.raises(Exception, match="no mode 'max-autotune'"):
        torch.compile(lambda x: x + 1, backend="npugraph", mode="max-autotune")(x)
    with pytest.raises(IndexError, match="input 3 was named"):
        npugraphify(lambda a: [a[0] + 1], [3])([x])
    with pytest.raises(TypeError, match="one list, not Tensor"):
        npugraphify(lambda a: [a[0] + 1])(x)
    with pytest.raises(TypeError, match="list or tuple, not Tensor"):
        npugraphify(lambda a: a[0] + 1)([x])
    with pytest.raises(RuntimeError, match="needs torch_npu"):
        npugraph_backend.install()


def test_what_a_device_lacks_is_told():
    with pytest.warns(SkipWarning, match="no graph-tree manager"):
        assert capture(torch.neg, torch.ones(1), options={"trees": True})(torch.ones(1)) == -1
    x = torch.ones(1, device="meta")
    with pytest.warns(SkipWarning, match="no driver for meta"):
        assert capture(torch.neg, x)(x).is_meta


def test_selftest_command(monkeypatch):
    result = CliRunner().invoke(app, ["selftest", "--device", "cpu", "-k", "layouts", "--json"])
    document = json.loads(result.stdout)
    assert result.exit_code == 0 and document["ok"] and document["benchmark"]["capture_us"] > 0
    assert document["cases"] == [{"name": "input_layouts", "ok": True, "detail": ""}]

    monkeypatch.setitem(CASES, "idle", lambda bench: None)
    result = CliRunner().invoke(app, ["selftest", "-k", "idle"])
    assert result.exit_code == 1 and "not recorded as expected" in result.stdout


@pytest.mark.parametrize("args", [["--device", "tpu"], ["--device", "npu"], ["-k", "nothing"]])
def test_selftest_refuses_in_one_line(args):
    result = CliRunner().invoke(app, ["selftest", *args])
    assert result.exit_code == 2 and re.fullmatch("error: .*\n", result.stderr)


def test_the_manual_runs_and_lists_everything():
    manual = "".join((PACKAGE / page).read_text() for page in ("README.md", "docs/reference.md"))
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.S)), scope)
    assert npugraph_backend.report().replays >= 3
    assert all(f"| `{field.name}` |" in manual for field in dataclasses.fields(Options))
    source = "".join(path.read_text() for path in (PACKAGE / "src").rglob("*.py"))
    causes = set(re.findall(r'(?:skip_for|Skip)\(\s*"(\w+)"', source))
    assert causes == set(
        re.findall(r"^\| `(\w+)` \|", (PACKAGE / "docs/skips.md").read_text(), re.M)
    )
