"""Logs that torch has written, as they are and as people pass them on."""

import codecs
import gzip
import hashlib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import inductor_trace
from inductor_trace._importing.importer import import_logs
from inductor_trace._views.files import write_views
from inductor_trace._views.terminal import Terminal

from .support import cli, tag, tags


def imported(data, home, name="run.log", limit=64):
    (home / name).write_bytes(data)
    import_logs([home / name], home / "trace", True, limit)
    return inductor_trace.load(home / "trace")


def record(kind, metadata=None, payload=None, frame=(0, 0), pid=7):
    fields = {kind: {} if metadata is None else metadata}
    if frame:
        fields |= {"frame_id": frame[0], "frame_compile_id": frame[1]}
    if payload is not None:
        fields["has_payload"] = hashlib.md5(payload.encode()).hexdigest()
    lines = [f"V0403 07:28:48.051000 {pid} torch/x.py:1] {json.dumps(fields)}"]
    lines += [] if payload is None else [f"\t{line}" for line in payload.split("\n")]
    return ("\n".join(lines) + "\n").encode()


def split(data):
    return re.split(rb"(?<=\n)(?!\t)", data)[:-1]


@pytest.fixture(scope="module")
def log(training):
    return training.log.read_bytes()


@pytest.fixture(scope="module")
def clean(log, tmp_path_factory):
    return imported(log, tmp_path_factory.mktemp("clean"))


def test_a_log_gives_the_graphs_and_calls_that_recording_gives(training, clean):
    assert [graph.id for graph in clean.graphs] == [graph.id for graph in training.trace.graphs]
    for ours, true in zip(clean.graphs, training.trace.graphs, strict=True):
        assert (ours.kind, ours.cached) == (true.kind, true.cached)
        assert [(n.name, n.op, n.inputs, n.arguments) for n in ours.nodes] == [
            (n.name, n.op, n.inputs, n.arguments) for n in true.nodes
        ]
        for call, expected in zip(ours.calls, true.calls, strict=True):
            assert (call.kernel, call.kind) == (expected.kernel, expected.kind)
            assert (call.code_line, tags(call)[0]) == (expected.code_line, tags(expected)[0])
    (compile,), (true,) = clean.compiles, training.trace.compiles
    assert (compile.function, compile.file, compile.line) == (true.function, true.file, true.line)
    assert compile.seconds == pytest.approx(true.seconds, rel=0.01)


def test_what_a_log_cannot_tell_is_not_zero(training, tmp_path):
    result = cli("import", training.log.parent, "-o", tmp_path / "trace")
    assert "not recorded in a TORCH_TRACE log" in result.stdout
    assert not re.search(r"\b0 B\b|\b0\.00 us", result.stdout)
    shown = json.loads(cli("show", "--json", tmp_path / "trace").stdout)
    figures = {
        c[name] for c in shown["graphs"][0]["calls"] for name in ("time_us", "bytes", "flops")
    }
    assert figures == {None}
    assert (tmp_path / "trace/report.html").exists()
    kept = {path.name for path in (tmp_path / "trace/compiles/0_0").rglob("*")}
    assert {"guards.txt", "metrics.json", "aot_joint_graph.txt", "other.jsonl"} <= kept


def test_importing_needs_no_torch(training, tmp_path):
    program = (
        "import sys; sys.modules['torch'] = None; from inductor_trace._cli import main; main()"
    )
    command = [sys.executable, "-c", program, "import", training.log, "-o", tmp_path / "trace"]
    assert subprocess.run(command, capture_output=True).returncode == 0


def prefixed(data, prefix):
    return b"".join(prefix + line for line in data.splitlines(keepends=True))


SAVED = {
    "gzip": gzip.compress,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "all three": lambda data: gzip.compress(codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n")),
    "powershell": lambda data: data.decode().replace("\n", "\r\n").encode("utf-16"),
    "no last line end": lambda data: data.rstrip(b"\n"),
    "empty lines": lambda data: b"\n" + b"\n\n".join(split(data)) + b"\n",
    "trimmed tabs": lambda data: re.sub(rb"(?m)^\t$", b"", data),
    "stray records": lambda data: b"\xff\x00 epoch 1\n\tindented\n".join(split(data)),
    "stray in payloads": lambda data: data.replace(b"\n\t    ", b"\nloss: 0.5\n\t    "),
    "colours": lambda data: re.sub(rb"(?m)^(V\d+)", b"\x1b[1;32m\\1\x1b[0m", data),
    "progress bar": lambda data: b"".join(b" 50%|##  |\r" + part for part in split(data)),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_log_as_people_save_it(log, clean, tmp_path, how):
    assert imported(SAVED[how](log), tmp_path) == clean


@pytest.mark.parametrize("prefix", ["[rank{}]:", "[default{}]:", "{}: ", "[1,{}]<stderr>:"])
def test_the_lines_of_two_ranks_interleaved(log, clean, tmp_path, prefix):
    ranks = [prefixed(log, prefix.format(n).encode()).splitlines(keepends=True) for n in (0, 11)]
    trace = imported(b"".join(one + other for one, other in zip(*ranks, strict=True)), tmp_path)
    assert [graph.rank for graph in trace.graphs] == [0, 0, 11, 11]
    assert [graph.calls for graph in trace.graphs] == [graph.calls for graph in clean.graphs] * 2
    assert trace.gaps == clean.gaps


def test_a_rank_from_a_files_name_or_from_its_records(log, tmp_path):
    logs = tmp_path / "logs"
    logs.mkdir()
    (logs / "dedicated_log_torch_trace_rank_3_x1.log").write_bytes(log)
    (logs / "b.log").write_bytes(log.replace(b'"frame_id"', b'"rank": 5, "frame_id"'))
    (logs / "empty.log").touch()
    (logs / "notes.png").write_bytes(b"\x89PNG")
    result = cli("import", logs, "-o", tmp_path / "trace")
    assert "empty.log has no records" in result.stderr
    assert "2 ranks that agree" in result.stdout
    assert [graph.rank for graph in inductor_trace.load(tmp_path / "trace").graphs] == [3, 3, 5, 5]


def test_damaged_records_are_counted_and_named_and_the_rest_is_read(log, clean, tmp_path):
    parts = split(log)
    (at,) = [n for n, part in enumerate(parts) if b'{"aot_joint_graph"' in part[:200]]
    parts[at] = parts[at].replace(b"erf", b"err")
    parts.insert(at + 1, b'V0403 07:28:48.051000 7 x.py:1] {"artifact": {"na\n')
    parts.insert(at + 2, b'V04?3 07:28:48.051000 7 x.py:1] {"artifact": {}}\n')
    (tmp_path / "run.log").write_bytes(b"".join(parts))
    result = cli("import", tmp_path / "run.log", "-o", tmp_path / "trace")
    line = b"".join(parts[:at]).count(b"\n") + 1
    assert "3 damaged records" in result.stderr
    assert f"run.log:{line}: the payload of aot_joint_graph fails its checksum" in result.stdout
    assert inductor_trace.load(tmp_path / "trace").graphs == clean.graphs


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_log_that_is_cut_off_keeps_what_had_finished(log, clean, tmp_path, pack):
    whole, start = pack(log), pack(log[: log.rindex(b'{"inductor_output_code"') + 2000])
    trace = imported(whole[: len(start)], tmp_path)
    assert trace.graphs[0].calls == clean.graphs[0].calls
    assert not any(graph.calls for graph in trace.graphs[1:])
    assert any("damaged record" in gap.part for gap in trace.gaps)


def test_a_log_that_ends_as_the_backward_starts_to_compile_is_incomplete(log, tmp_path):
    parts = split(log)
    at = max(n for n, part in enumerate(parts) if b'"fx_graph_runnable"' in part[:300])
    imported(b"".join(parts[:at]), tmp_path)
    with pytest.raises(inductor_trace.CheckError, match="the log ended before it finished"):
        inductor_trace.check(tmp_path / "trace", max_kernels=1000)


def test_a_packed_copy_counts_once_and_an_empty_rank_is_missing(log, clean, tmp_path):
    logs = tmp_path / "logs"
    logs.mkdir()
    files = {"rank_0.log": log, "rank_0.log.gz": gzip.compress(log), "rank_0.err": b""}
    for name, data in (files | {"rank_1.log": b"no record"}).items():
        (logs / name).write_bytes(data)
    import_logs([logs, logs / "rank_0.log"], tmp_path / "trace", False, 64)
    assert len(inductor_trace.load(tmp_path / "trace").graphs) == len(clean.graphs)
    with pytest.raises(inductor_trace.CheckError, match=r"1 of the job's 2 ranks.*rank 1"):
        inductor_trace.check(tmp_path / "trace", max_recompiles=0)


def test_records_that_are_not_kept_are_counted(tmp_path):
    early = record("missing_fake_kernel", frame=None) * 103
    trace = imported(early + record("dynamo_start", {"stack": []}), tmp_path)
    assert "3 records before the first compile" in [gap.part for gap in trace.gaps]


def test_compile_ids_that_repeat(log, clean, tmp_path):
    trace = imported(log * 3, tmp_path)
    assert [compile.id for compile in trace.compiles] == ["0_0", "0_0.2", "0_0.3"]
    assert [graph.calls for graph in trace.graphs] == [graph.calls for graph in clean.graphs] * 3


def test_a_cached_graph_gets_the_lines_of_this_run(log, training, tmp_path):
    def stale(part):
        head, *lines = part.decode().removesuffix("\n").split("\n\t")
        if "post_grad_graph" not in head:
            return part.replace(b"fx_graph_cache_miss", b"fx_graph_cache_hit", 1)
        moved = re.sub(r"\.py:(\d+) in", lambda m: f".py:{int(m[1]) - 5} in", "\n".join(lines))
        checksum = hashlib.md5(moved.encode()).hexdigest()
        head = re.sub(r'(?<="has_payload": ")\w+', checksum, head)
        return "\n\t".join([head, *moved.split("\n")]).encode() + b"\n"

    parts = [part if b'{"chromium_event' in part else stale(part) for part in split(log)]
    trace = imported(b"".join(parts), tmp_path)
    for ours, true in zip(trace.graphs, training.trace.graphs, strict=True):
        assert [tags(call)[0] for call in ours.calls] == [tags(call)[0] for call in true.calls]


def metrics(name, line, frame, pid=140_000_000_000_000, **more):
    fields = {"co_name": name, "co_filename": "/m.py", "co_firstlineno": line, **more}
    start = record("dynamo_start", {"stack": []}, frame=frame, pid=pid)
    return start + record("compilation_metrics", fields, frame=frame, pid=pid + 64)


def test_an_old_log_that_has_only_metrics(tmp_path):
    trace = imported(
        metrics("f", 3, (0, 0), restart_reasons=["builtin: print"], start_time=1.0)
        + metrics("torch_dynamo_resume_in_f_at_5", 5, (1, 0), start_time=2.0)
        + metrics("f", 3, (0, 1), start_time=3.0, fail_type="Boom", fail_reason="no"),
        tmp_path,
    )
    assert [(b.reason, b.line) for b in trace.graph_breaks] == [("builtin: print", 5)]
    assert [(r.function, "not recorded" in r.reason) for r in trace.recompiles] == [("f", True)]
    assert [(f.error, f.line) for f in trace.failures] == [("Boom", 3)]
    assert [compile.seconds for compile in trace.compiles] == [None] * 3
    assert "Compile time" not in cli("show", tmp_path / "trace").stdout


def test_breaks_recompiles_and_failures_are_those_of_recording(tmp_path):
    script = tmp_path / "events.py"
    script.write_text(
        "import torch\n"
        "def f(x):\n"
        "    print(end='')  # @stop\n"
        "    return x + 1\n"
        "for n in (2, 3):\n"
        "    torch.compile(f, backend='eager')(torch.ones(n))\n"
        "torch.compile(lambda x: -x, backend=lambda *_: 1 / 0)(torch.ones(1))\n"
    )
    cli("run", "-o", tmp_path / "true", script, env={"TORCH_TRACE": str(tmp_path / "log")})
    cli("import", tmp_path / "log", "-o", tmp_path / "ours")
    ours, true = (inductor_trace.load(tmp_path / name) for name in ("ours", "true"))
    assert [tag(found) for found in ours.graph_breaks] == ["stop"]
    assert (ours.graph_breaks, ours.failures) == (true.graph_breaks, true.failures)
    assert [r.reason for r in ours.recompiles] == [r.reason for r in true.recompiles] != []
    assert "ZeroDivisionError" in ours.failures[0].reason


def test_no_name_in_a_log_is_a_path_and_no_file_is_read(tmp_path):
    secret, home = tmp_path / "secret.py", tmp_path / "a/b"
    secret.write_text("password = 1234567\n")
    home.mkdir(parents=True)
    names = ["../../../../escaped", str(tmp_path / "absolute"), "..", "compile.json", "\0"]
    graph = "class G(M):\n    def forward(self, x):\n"
    for name in (secret, *names):
        graph += f"        # File: {name}:1 in f, code: y\n        y = torch.ops.aten.a.b(x)\n"
    data = metrics("f", 1, (0, 0), pid=7, co_filename=str(secret))
    for name in names:
        data += record("artifact", {"name": name}, "text") + record(
            name, {"filename": name}, "text"
        )
        data += record("artifact", {"name": "x"}, "text", frame=(name, name))
        data += record("inductor_output_code", {"filename": name}, f"open({name!r}, 'w')")
    imported(data + record("inductor_post_grad_graph", None, graph), home)
    write_views(home / "trace")
    outside = {p for p in tmp_path.rglob("*") if p.is_file() and home / "trace" not in p.parents}
    assert outside == {secret, home / "run.log"}
    assert not any(b"1234567" in p.read_bytes() for p in home.rglob("*") if p.is_file())


@pytest.mark.parametrize("payload", ["x" * 200_000, "x\n" * 100_000], ids=["a line", "many"])
def test_a_record_past_the_limit_is_refused_and_nothing_is_lost(log, copy, tmp_path, payload):
    before = inductor_trace.load(copy)
    (tmp_path / "big.log.gz").write_bytes(gzip.compress(record("a", None, payload) + log))
    result = cli("import", tmp_path / "big.log.gz", "-o", copy, "--force", "--max-record-mb", 0.15)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "over 0.15 MB" in result.stderr
    assert inductor_trace.load(copy) == before


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "does not exist"),
        (b"", "no TORCH_TRACE records"),
        (b"epoch 1\n", "no TORCH_TRACE records"),
        (b"\x1f\x8b not gzip", "compressed file"),
        (record("str", ["a.py", 0], frame=None), "belongs to a compile"),
    ],
)
def test_what_is_not_a_log_gets_one_line_and_leaves_no_folder(tmp_path, content, words):
    if content is not None:
        (tmp_path / "x.log").write_bytes(content)
    result = cli("import", tmp_path / "x.log", "-o", tmp_path / "trace")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert words in result.stderr
    assert not (tmp_path / "trace").exists()


def test_an_earlier_trace_is_replaced_only_with_force(training, copy):
    assert "--force" in cli("import", training.log, "-o", copy).stderr
    assert cli("import", training.log, "-o", copy, "--force").returncode == 0
    assert inductor_trace.load(copy).imported


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=4,
)


def mutated_json(data, value):
    if not isinstance(value, dict | list) or not value or data.draw(st.integers(0, 3)) == 0:
        return data.draw(JSON)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value[key] = mutated_json(data, value[key])
    return value


def mutated(data, part):
    """A record with another header or payload, and the right checksum, so that it gets far."""
    head, *lines = part.decode().removesuffix("\n").split("\n\t")
    fields = json.loads(head[head.index("{") :])
    if not lines or data.draw(st.booleans()):
        fields = mutated_json(data, fields)
    elif lines[0] == "{":
        lines = [json.dumps(mutated_json(data, json.loads("".join(lines))))]
    else:
        at = data.draw(st.integers(0, len(lines) - 1))
        cut = data.draw(st.integers(0, len(lines[at])))
        lines[at] = lines[at][:cut] + data.draw(st.text("()[]\"' =#:,.a1", max_size=5))
        del lines[: data.draw(st.sampled_from([0, 0, at]))]
    if lines and isinstance(fields, dict):
        fields["has_payload"] = hashlib.md5("\n".join(lines).encode()).hexdigest()
    return "\n\t".join([head[: head.index("{")] + json.dumps(fields), *lines]).encode() + b"\n"


@settings(max_examples=60)
@given(data=st.data())
def test_any_damage_gives_a_trace_that_opens_or_a_clear_error(log, data):
    parts = split(log)
    spans = [part for part in parts if b'{"chromium_event' in part]
    parts = [part for part in parts if part not in spans[4:-4] and b'{"describe_' not in part]
    for at in data.draw(st.sets(st.integers(0, len(parts) - 1), min_size=3, max_size=12)):
        parts[at] = mutated(data, parts[at]) if data.draw(st.integers(0, 4)) else b""
    whole = b"".join(parts)
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        try:
            trace = imported(whole[: len(whole) - data.draw(st.integers(0, len(whole)))], home)
        except inductor_trace.TraceError:
            assert not (home / "trace").exists()
            return
        Terminal(trace, home / "trace", home / "trace").summary()
        assert {name for c in trace.compiles for name in c.graphs} == {g.id for g in trace.graphs}
