"""Archives, folders and logs that are too large, too deep or altered."""

import gzip
import io
import os
import tarfile

import pytest

import inductor_trace
from inductor_trace import TraceError
from inductor_trace._format import limits

from .test_import import imported, metrics, prefixed, record

MANIFEST = b'{"format": 1, "launch": "x", "command": [], "options": {}}'
LOG = metrics("f", 1, (0, 0), pid=7) + record("artifact", {"name": "a"}, "one\ntwo")
DEEP = b"[" * 101 + b"]" * 101


def header(name, size=0, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


def member(name, content=b""):
    return header(name, len(content)) + content + bytes(-len(content) % 512)


def archive(home, *parts, pack=gzip.compress):
    data = b"".join([member("t/inductor-trace.json", MANIFEST), *parts, bytes(1024)])
    (home / "t.tar.gz").write_bytes(pack(data))
    return home / "t.tar.gz"


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (header("t/a.json", 257 * 10**6), "limit of 256 MB for one file"),
        (header("t/inputs.safetensors", 10**9), "unpacks to more than its limit of 500 MB"),
        (header("t/name", 10**9, tarfile.GNUTYPE_LONGNAME), "header is over the limit"),
        (header("t/pax", 10**9, tarfile.XHDTYPE), "header is over the limit"),
        (header("t/pax", 0, tarfile.XHDTYPE) * 2000, "header is over the limit"),
        (member("a/" * 32 + "b"), "limit of 32 deep"),
        (header("t/a", 0, tarfile.DIRTYPE) * 21_000, r"limit of 20,\d+ members"),
        (member("t/processes/p0.json", DEEP), "nested deeper than the limit of 100"),
    ],
    ids=["file", "whole", "name", "pax", "chain", "folders", "members", "json"],
)
def test_an_archive_past_a_limit_is_refused_in_little_memory(tmp_path, part, words, peak_memory):
    path = archive(tmp_path, part)

    def refuse():
        with pytest.raises(TraceError, match=words):
            inductor_trace.load(path)

    assert peak_memory(refuse) < 3 * 10**6


def test_sizes_add_up_and_only_saved_inputs_may_be_large_files(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FILE_BYTES", 1000)
    monkeypatch.setattr(limits, "unpacked_bytes", lambda _: 10_000)
    inputs = member("t/inputs.safetensors", bytes(6000))
    assert inductor_trace.load(archive(tmp_path, inputs)).format == 1
    for more in (inputs, bytes(6000)):
        with pytest.raises(TraceError, match="unpacks to more"):
            inductor_trace.load(archive(tmp_path, inputs, more))


def test_an_archive_that_fails_a_checksum(tmp_path):
    def altered(data):
        return gzip.compress(data, 0).replace(b'"launch": "x"', b'"launch": "y"')

    with pytest.raises(TraceError, match="CRC check failed"):
        inductor_trace.load(archive(tmp_path, pack=altered))
    with pytest.raises(TraceError, match="header fails its checksum"):
        inductor_trace.load(archive(tmp_path, b"u" + member("t/a", b"text")[1:], pack=bytes))


@pytest.mark.parametrize("mode", ["w", "w:bz2", "w:xz"])
def test_other_kinds_of_tar_file(tmp_path, mode):
    with tarfile.open(tmp_path / "t.tar", mode, pax_headers={"comment": "mine"}) as tar:
        info = tarfile.TarInfo("é" * 100 + "/inductor-trace.json")
        info.size = len(MANIFEST)
        tar.addfile(info, io.BytesIO(MANIFEST))
    assert inductor_trace.load(tmp_path / "t.tar").format == 1


def test_a_file_in_a_folder_past_the_limit(tmp_path):
    (tmp_path / "inductor-trace.json").write_bytes(MANIFEST)
    os.truncate(tmp_path / "inductor-trace.json", limits.FILE_BYTES + 1)
    with pytest.raises(TraceError, match="limit of 256 MB"):
        inductor_trace.load(tmp_path)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (LOG.replace(b"\n", b"\r"), "carriage return"),
        (prefixed(LOG * 99, b"[rank1]:").replace(b"\n", b"\r"), "carriage return"),
        (gzip.compress(LOG, 0).replace(b"/m.py", b"/n.py"), "CRC check failed"),
        (gzip.compress(LOG + b"\n" * 10**6), "unpacks to more than its limit"),
        (LOG + record("a", "deep").replace(b'"deep"', DEEP), "run.log:6: .* nested deeper"),
        (b"".join(record("a", pid=n) for n in range(21)), "limit of 20 processes"),
        (
            b"".join(prefixed(record("a", None, "x" * 900), b"%d: " % n) for n in range(12)),
            "unfinished records are over 0.008 MB",
        ),
        (LOG + b"\n" * 2000, "this record is over 0.001 MB"),
    ],
    ids=["cr", "long cr", "checksum", "size", "depth", "processes", "ranks", "empty lines"],
)
def test_a_log_is_refused_with_the_cause(tmp_path, monkeypatch, data, words):
    monkeypatch.setattr(limits, "unpacked_bytes", lambda _: 10**5)
    monkeypatch.setattr(limits, "PROCESSES_IN_A_LOG", 20)
    with pytest.raises(TraceError, match=words):
        imported(data, tmp_path, limit=0.001)
    assert not (tmp_path / "trace").exists()


def test_a_carriage_return_inside_a_payload_is_kept(tmp_path):
    imported(LOG + record("artifact", {"name": "b"}, "one\rtwo"), tmp_path)
    assert (tmp_path / "trace/compiles/0_0/records/b.txt").read_bytes() == b"one\rtwo"
