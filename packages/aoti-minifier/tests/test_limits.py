"""Files that are damaged, or that would unpack to more than any real model."""

import io
import re
import tracemalloc
import zipfile

import pytest
import torch

import aoti_minifier
from aoti_minifier import InputError
from aoti_minifier._case import limits
from aoti_minifier._case.case import ARCHIVE, Case, Setup
from aoti_minifier._case.failure import Failure
from aoti_minifier._case.formats import Result, Saved, SearchState
from aoti_minifier._case.job import Build
from aoti_minifier._input.open import open_source
from aoti_minifier._output.folder import write_case
from aoti_minifier._torch import from_fx
from aoti_minifier._torch.values import Store


@pytest.fixture(scope="module")
def program(mlp):
    return mlp({}, layers=1)


@pytest.fixture
def model(program, tmp_path):
    torch.export.save(program, tmp_path / ARCHIVE)
    return tmp_path / ARCHIVE


def refused(path, cause):
    """At once: from the parent process, with a few megabytes."""
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=cause), open_source(path):
            pass
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def rezipped(path, **changed):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, changed.get(name.rpartition("/")[2], content))
    return path


def bomb(file, name):
    archive = zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with archive, archive.open(name, "w") as member:
        for _ in range(300):
            member.write(b" " * 10**6)
    return file


def damage(path, program):
    content = path.read_bytes()
    weights = bytes(program.state_dict["layers.0.weight"].untyped_storage())
    path.write_bytes(content.replace(weights, weights[::-1]))


def saved_graph(program, folder, search=None):
    store = folder.parent / "store"
    graph = from_fx.read_program(program, Store(store), ())
    failure = Failure("runtime", "run", "", "")
    write_case(folder, Saved(case=Case(Setup(), graph), failure=failure, search=search), store)
    return folder / "data" / graph.inputs()["weight"].file


def test_a_failed_checksum_in_a_file_a_folder_or_behind_a_launcher(model, program, tmp_path):
    damage(model, program)
    write_case(tmp_path / "case", Saved(case=Case(Setup())), tmp_path)
    (tmp_path / "launcher.py").write_text(f"exported_program = torch.export.load('{model}')\n")
    for path in (model, tmp_path / "case", tmp_path / "launcher.py"):
        refused(path, "damaged: Bad CRC")


def test_a_damaged_tensor_in_a_folder(program, tmp_path):
    damage(saved_graph(program, tmp_path / "case"), program)
    refused(tmp_path / "case", "damaged: Bad CRC")


def test_no_search_resumes_from_a_damaged_tensor(model, program, tmp_path):
    with open_source(model, strict=False) as source:
        result = Result(status="unfinished", failure=None)
        search = SearchState(source.fingerprint(), "", Setup(), Build.FAST, 1, result)
    damage(saved_graph(program, tmp_path / "out", search), program)
    with pytest.raises(InputError, match=r"Bad CRC.*--force starts again"):
        aoti_minifier.minify(model, tmp_path / "out")


def test_files_that_torch_was_told_to_write_without_checksums(program, tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.export.save(program, tmp_path / "model.pt2")
        tensor = saved_graph(program, tmp_path / "case")
    with zipfile.ZipFile(tensor) as archive:
        assert not any(member.CRC for member in archive.infolist())
    for name in ("model.pt2", "case"):
        assert aoti_minifier.get_args(tmp_path / name)[0][0].shape == (8, 16)


def test_a_model_that_was_zipped_again_is_read(model):
    assert aoti_minifier.get_args(rezipped(model))[0][0].shape == (8, 16)


def test_an_unknown_compression(model):
    model.write_bytes(re.sub(rb"(?s)(PK\x01\x02.{6}).", rb"\1c", model.read_bytes()))
    refused(model, "method other than deflate")


def test_a_small_file_that_unpacks_to_a_large_one(model, tmp_path):
    inner = bomb(io.BytesIO(), "archive/data/0").getvalue()
    (tmp_path / "outer.pt2").write_bytes(inner)
    for path in (tmp_path / "outer.pt2", rezipped(model, **{"model.pt": inner})):
        refused(path, r"unpacks to more than the limit of 2\d\d\S* MB")


def test_the_allowed_size_grows_with_the_file(model, monkeypatch):
    monkeypatch.setattr(limits, "FREE_BYTES", 0)
    limits.check_archive(model)
    monkeypatch.setattr(limits, "MAX_EXPANSION", 0.1)
    refused(model, "unpacks to")


@pytest.mark.parametrize(
    ("limit", "cause"),
    [("MAX_BYTES", "unpacks to"), ("MAX_MEMBERS", "members"), ("MAX_GRAPH_BYTES", "json' is over")],
)
def test_each_limit_on_a_model(model, monkeypatch, limit, cause):
    monkeypatch.setattr(limits, limit, 5)
    refused(model, cause)


def test_deep_nesting(model, tmp_path):
    deep = "[" * 5000 + "]" * 5000
    (tmp_path / "case.json").write_text(f'{{"format": 1, "more": {deep}}}')
    for path in (rezipped(model, **{"model.json": deep}), tmp_path):
        refused(path, "nested deeper than the limit of 200")
    (tmp_path / "launcher.py").write_text(
        f"exported_program = torch.export.load('{model}')\nconfig_patches = {'-' * 5000}1\n"
    )
    refused(tmp_path / "launcher.py", "not a plain value")


@pytest.mark.parametrize("name", ["case.json", "launcher.py"])
def test_huge_text(tmp_path, name):
    with (tmp_path / name).open("wb") as sparse:
        sparse.truncate(limits.MAX_TEXT_BYTES + 1)
    refused(tmp_path / name, "over the limit of 250 MB")
