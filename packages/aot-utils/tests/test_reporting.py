"""Stored results, the gate and the scorecard."""

import json
import os
import shutil
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aot_utils import Check, Report
from aot_utils._checking.results import SEVERITY
from aot_utils._reporting import as_json, folder, gate, scorecard

from . import broken
from .support import cli

NASTY = "</pre></template><img src=x onerror=document.title=1>"


def op(name, forward, backward="pass", dtype="float32", **fields):
    modes = {"forward": forward, "backward": backward}
    result = max(modes.values(), key=SEVERITY.get)
    return Check(
        f"ops.{name}.{dtype}", "ops", result, operator=name, dtype=dtype, modes=modes, **fields
    )


def report(*checks, backend="mine"):
    return Report(backend, "cpu", checks)


@pytest.mark.parametrize(
    ("before", "after", "is_worse"),
    [
        (op("add", "pass"), op("add", "fell_back"), True),
        (op("add", "refused"), op("add", "wrong"), True),
        (op("add", "pass", "wrong"), op("add", "wrong", "wrong"), True),
        (op("add", "wrong", torch_fault=True), op("add", "wrong"), True),
        (op("add", "pass"), replace(op("add", "crashed"), modes={}), True),
        (Check("m", "models", "pass", share=0.9), Check("m", "models", "pass", share=0.8), True),
        (op("add", "wrong"), op("add", "wrong"), False),
        (op("add", "wrong"), op("add", "pass"), False),
        (op("add", "pass"), op("mul", "wrong"), False),
        (replace(op("add", "pass"), modes={"forward": "pass"}), op("add", "pass", "wrong"), False),
    ],
)
def test_what_counts_as_worse(before, after, is_worse):
    assert bool(gate.compare(report(before), report(after)).worse) is is_worse


results = st.sampled_from(list(SEVERITY))


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(results, results, st.text()), max_size=5))
def test_stored_results_come_back_and_are_no_worse_than_themselves(tmp_path_factory, rows):
    made = report(*(op(str(n), *row[:2], detail=row[2]) for n, row in enumerate(rows)))
    file = tmp_path_factory.mktemp("results") / "results.json"
    file.write_text(as_json.dumps(made))
    assert as_json.read(file) == made
    assert gate.compare(made, as_json.read(file)) == gate.Comparison((), (), ())


def test_the_gate_fails_only_on_what_got_worse(tmp_path):
    def check(backend, *options):
        words = "aliasing.view_of_an_input,lifetimes.earlier_outputs"
        return cli("check", f"{broken.__file__}:{backend}", "-k", words, *options, cwd=tmp_path)

    first = check("copies_outputs", "--json")
    assert first.returncode == 1
    # As a redirection in PowerShell writes it.
    (tmp_path / "base.json").write_bytes(first.stdout.replace("\n", "\r\n").encode("utf-16"))
    same = check("copies_outputs", "--against", "base.json")
    assert (same.returncode, "0 worse, 0 better" in same.stdout) == (0, True)
    other = check("reuses_output_buffers", "--against", "base.json")
    assert other.returncode == 1
    assert "worse: lifetimes.earlier_outputs: pass -> wrong" in other.stdout


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "Expecting value"),
        ("[" * 100_000, "recursion"),
        ('{"format": 2}', "needs a newer aot-utils"),
        (as_json.dumps(report(Check("a", "b", "fine"))), "'fine' - at `$.checks[0].result`"),
        (as_json.dumps(report(op("add", "pass"))), "none of this run's checks"),
        (as_json.dumps(Report("mine", "cuda:1", ())), "is for cuda:1"),
    ],
    ids=range(6),
)
def test_a_baseline_that_cannot_be_used_gets_one_line(tmp_path, content, words):
    (tmp_path / "base.json").write_text(content)
    result = cli("check", "eager", "--against", tmp_path / "base.json")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert words in result.stderr


def test_a_folder_loses_nothing(tmp_path):
    def refusal(path, force=False):
        with pytest.raises(ValueError) as error, folder.opened(path, {}, force):
            pass
        return str(error.value)

    out, check = tmp_path / "out", op("add", "pass")
    with folder.opened(out, {}, force=False) as saved:
        saved.note(check)
        assert "another run" in refusal(out)
    with (out / "progress.jsonl").open("a") as file:
        file.write('{"name": "cut sh')
    with folder.opened(out, {}, force=False) as saved:
        assert saved.done == {check.name: check}
        saved.finish(report(check))
    assert "--force replaces them" in refusal(out)
    assert "has other files, such as out" in refusal(tmp_path, force=True)
    assert as_json.read(out / "results.json") == report(check)


def test_force_replaces_only_what_a_run_wrote(tmp_path):
    (tmp_path / "scripts").mkdir()
    for name in ("results.json", "progress.jsonl", "train.py"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match="has other files"), folder.opened(tmp_path, {}, True):
        pass
    out = tmp_path / "out"
    for name in ("add", "mul"):
        with folder.opened(out, {}, force=True) as saved:
            saved.finish(report(check := op(name, "wrong", program="f()")))
        (out / "scripts/mine.py").touch()
    assert {file.stem for file in (out / "scripts").iterdir()} == {check.name, "mine"}


def test_a_warning_hides_no_fallback_from_the_gate():
    warned, fell = (report(Check("a", "b", result)) for result in ("warning", "fell_back"))
    both = report(Check("a", "b", "warning", fallback="falling back"))
    assert gate.compare(warned, both).worse == (gate.Change("a", "warning", "fell_back"),)
    assert gate.compare(fell, both) == gate.Comparison((), (), ())


def test_the_scorecard_in_a_browser(tmp_path):
    if not shutil.which("chromium") and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    runs = {
        "a.json": report(op("add", "pass"), op("mul", "wrong", detail=NASTY, program="f(1 < 2)")),
        "b.json": report(op("add", "fell_back", dtype="int64")),
        "c.json": report(op("add", "wrong", torch_fault=True), backend=NASTY),
    }
    for name, run in runs.items():
        (tmp_path / name).write_text(as_json.dumps(run))
    assert cli("scorecard", *runs, "-o", "page.html", cwd=tmp_path).returncode == 0
    assert "--force" in cli("scorecard", *runs, "-o", "page.html", cwd=tmp_path).stderr
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        loaded = []
        page.on("request", lambda request: loaded.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())

        def rows():
            found = page.locator(".checks tr:visible").all_inner_texts()
            return [[cell.strip() for cell in row.split("\t")] for row in found]

        assert rows() == [
            ["", "mine", NASTY],
            ["", "float32", "int64", "float32"],
            ["add", "pass", "fell_back", "wrong (torch)"],
            ["mul", "wrong", "", ""],
        ]
        page.select_option("#show", label="A backend's own failures")
        assert [row[0] for row in rows()[2:]] == ["mul"]
        page.get_by_role("button", name="wrong").press("Enter")
        assert all(text in page.inner_text("dialog") for text in (NASTY, "f(1 < 2)"))
        assert len(loaded) == 1
    assert json.loads((tmp_path / "a.json").read_text())["format"] == 1


def test_a_rare_dtype_gets_no_column_and_the_page_names_the_modes():
    checks = op("add", "pass"), op("mul", "pass")
    page = scorecard.page([report(*checks, op("gcd", "wrong", dtype="int64"))])
    assert "<th>gcd, in int64" in page and "<th>int64" not in page
    assert "<th>Operators: forward, backward<td>2" in page
