"""Reading a folder: the summary, the JSON, and folders that are moved or damaged."""

import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import inductor_trace
from inductor_trace._views.as_json import as_json

from .support import cli, line_of


def test_the_summary_fits_a_screen_and_leads_with_what_to_fix(training):
    lines = cli("show", training.folder).stdout.splitlines()
    assert lines[0].startswith("2 graphs (1 forward, 1 backward)")
    assert lines[2].startswith("Fix first")
    assert len(lines) <= 45
    assert all(len(line) <= 120 for line in lines[:-1])
    assert lines[-1] == f"Report: {training.folder / 'report.html'}"
    for heading in ("Kernels by time", "Source lines", "Modules", "Not fused", "Compile time"):
        assert any(line.startswith(heading) for line in lines)


def test_json(training):
    shown = json.loads(cli("show", training.folder, "--json").stdout)
    assert (shown["format"], shown["graph_breaks"], shown["recompiles"], shown["failures"]) == (
        1,
        [],
        [],
        [],
    )
    forward = shown["graphs"][0]
    assert (forward["id"], forward["rank"], forward["kind"]) == ("0_0-forward", 0, "forward")
    call = forward["calls"][0]
    assert call["kernel"] == "extern_kernels.mm"
    assert call["sources"][0]["file"] == str(training.script)
    assert call["sources"][0]["line"] == line_of(training.script, "up")
    whole = sum(c["time_us"] * c["runs"] for graph in shown["graphs"] for c in graph["calls"])
    for grouping in ("by_kernel", "by_line"):
        assert sum(row["total_us"] for row in shown[grouping]) == pytest.approx(whole, rel=1e-4)
    modules = {row["module"]: row["total_us"] for row in shown["by_module"]}
    assert modules["Model"] == pytest.approx(whole, rel=1e-4)
    assert modules["blocks"] == pytest.approx(modules["blocks.0"] + modules["blocks.1"])


def test_the_details_of_a_line_and_a_kernel(training):
    line = f"train.py:{line_of(training.script, 'gate')}"
    text = cli("show", training.folder, "--line", line).stdout
    assert text.startswith(f"{line}: 4 calls")
    assert "blocks.1" in text and "call into a library" in text and "</script><img" in text
    calls = json.loads(cli("show", training.folder, "--kernel", "cpp_fused_erf", "--json").stdout)
    assert {call["sources"][0]["line"] for call in calls["calls"]} == {int(line.split(":")[1])}
    assert "FILE:LINE" in cli("show", training.folder, "--line", "12").stderr


def test_without_times_kernels_are_ranked_by_bytes(copy):
    for path in copy.glob("graphs/*/times.json"):
        path.unlink()
    assert "Kernels by bytes moved" in cli("show", copy).stdout
    assert (
        json.loads(cli("show", copy, "--json").stdout)["graphs"][0]["calls"][0]["time_us"] is None
    )


def test_reading_does_not_import_torch(copy):
    code = (
        "import sys; from inductor_trace._cli import app\n"
        "for args in (['--help'], ['show', sys.argv[1]], ['report', sys.argv[1]]):\n"
        "    app(args, standalone_mode=False)\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, copy], capture_output=True).returncode == 0


def test_a_folder_that_went_through_windows_and_a_file_manager(training, copy):
    for path in [p for p in copy.rglob("*") if p.is_file() and p.stat().st_size]:
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    for folder in ("graphs", "compiles", "processes"):
        (copy / folder / ".DS_Store").write_bytes(b"\0")
        (copy / folder / "._p0.json").write_bytes(b"\0")
        (copy / folder / "Thumbs.db").write_bytes(b"\0")
    assert inductor_trace.load(copy) == training.trace
    summaries = [cli("show", folder).stdout.splitlines()[:-1] for folder in (copy, training.folder)]
    assert summaries[0] == summaries[1]


def test_a_terminal_that_knows_only_ascii(training):
    result = cli("show", training.folder, env={"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, "Fix first" in result.stdout) == (0, True)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda f: (f / "inductor-trace.json").unlink(), "not a trace folder"),
        (lambda f: (f / "inductor-trace.json").write_text('{"format": 2}'), "has format 2"),
        (lambda f: (f / "inductor-trace.json").write_text("[]"), "damaged"),
        (lambda f: (f / "graphs/0_0-forward/graph.json").write_text('{"kind": "for'), "graph.json"),
        (lambda f: shutil.rmtree(f / "graphs/0_0-backward"), "lost the graph '0_0-backward'"),
        (
            lambda f: shutil.copy(f / "graphs/0_0-forward/times.json", f / "graphs/0_0-backward"),
            "times.json",
        ),
    ],
)
def test_a_bad_folder_gets_one_line(copy, damage, cause):
    damage(copy)
    for command in ("show", "report"):
        result = cli(command, copy)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
        assert cause in result.stderr


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_any_damage_is_read_or_refused(copy, data):
    path = data.draw(
        st.sampled_from(sorted(p for p in copy.rglob("*.json") if "prov" not in p.name))
    )
    whole = path.read_bytes()
    start = data.draw(st.integers(0, len(whole)))
    patch = data.draw(st.sampled_from([b"", b"9", b"-1", b"null", b'"', b"\xff", b"[]", b"x"]))
    path.write_bytes(whole[:start] + patch + whole[start + data.draw(st.integers(0, 3)) :])
    try:
        assert as_json(inductor_trace.load(copy))["graphs"]
    except inductor_trace.TraceError as error:
        assert "\n" not in str(error)
    finally:
        path.write_bytes(whole)
