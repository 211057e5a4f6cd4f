"""Archives and timelines."""

import io
import itertools
import json
import shutil
import tarfile

import pytest
import torch

import inductor_trace

from .support import cli


@pytest.fixture
def archive(copy):
    (copy / "my notes.txt").write_text("private")
    result = cli("pack", copy)
    assert "holds source code" in result.stderr
    return copy.with_name(copy.name + ".tar.gz")


def test_every_command_reads_an_archive(archive, copy, training, tmp_path):
    assert inductor_trace.load(archive) == training.trace
    assert cli("show", archive, "--json").stdout == cli("show", copy, "--json").stdout
    assert "wide.erf()" in cli("show", archive, "--line", "train.py:17").stdout
    for command in (["diff", copy], ["check", "--against", archive], ["report"]):
        assert cli(command[0], archive, *command[1:]).returncode == 0
    assert copy.with_name(copy.name + ".html").read_bytes() == (copy / "report.html").read_bytes()
    assert cli("timeline", archive, "-o", tmp_path / "t.json").returncode == 0
    assert "0_0-forward" in cli("replay", archive, "nothing").stderr
    with tarfile.open(archive) as tar:
        assert not any("notes" in name or ".lock" in name for name in tar.getnames())
    assert "--force" in cli("pack", copy).stderr


def test_an_archive_that_was_made_by_hand(copy, training, tmp_path):
    archive = shutil.make_archive(tmp_path / "own", "gztar", copy.parent, copy.name)
    assert inductor_trace.load(archive) == training.trace


@pytest.mark.parametrize("cut", [0, 100, -4000, -4])
def test_an_archive_that_is_cut_off(archive, cut):
    archive.write_bytes(archive.read_bytes()[:cut])
    result = cli("show", archive)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert str(archive) in result.stderr


@pytest.mark.parametrize("name", ["../escaped", "{}/escaped", "link/escaped"])
def test_nothing_is_unpacked_outside(tmp_path, monkeypatch, name):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    with tarfile.open(tmp_path / "odd.tar.gz", "w:gz") as tar:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        tar.addfile(link)
        tar.addfile(tarfile.TarInfo(name.format(tmp_path)), io.BytesIO())
    with pytest.raises(inductor_trace.TraceError, match=r"outside its folder|holds no trace"):
        inductor_trace.load(tmp_path / "odd.tar.gz")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["odd.tar.gz", "temporary"]


def test_on_finish_gets_the_archive_also_after_an_error(traced, capsys):
    def run():
        torch.compile(lambda x: -x, backend="eager")(torch.ones(1))
        raise KeyError

    uploaded = []
    with pytest.raises(KeyError):
        traced(run, on_finish=uploaded.append)
    (archive,) = uploaded
    assert inductor_trace.load(archive) == inductor_trace.load(traced.folder)
    assert "holds source code" in capsys.readouterr().err


def test_the_timeline_nests_and_adds_up(training, tmp_path):
    cli("timeline", training.folder, "-o", tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    events = [event for event in events if event["ph"] == "X"]
    calls = [call for graph in training.trace.graphs for call in graph.calls]
    assert [(e["name"], e["dur"]) for e in events if e["cat"] == "kernel"] == [
        (call.kernel, round(call.time_us, 3)) for call in calls
    ]
    outermost = 0
    for _, track in itertools.groupby(events, lambda event: event["tid"]):
        ends = []
        for event in track:
            ends = [end for end in ends if end > event["ts"]]
            outermost += event["dur"] * (not ends and event["cat"] != "kernel")
            ends.append(event["ts"] + event["dur"])
            assert ends[-1] == min(ends)
    assert outermost / 1e6 == pytest.approx(training.trace.compiles[0].seconds, rel=0.01)
