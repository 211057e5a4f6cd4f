import json
import sys

import pytest

from pt2_common.modules import ModuleError, load_module


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    yield
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(getattr(module, "__dict__", {}).get("__file__")):
            del sys.modules[name]


@pytest.mark.parametrize("name", ["json", "colorsys", "my ops", "a.b"])
def test_a_file_is_loaded_once_whatever_its_name(name, tmp_path):
    (tmp_path / f"{name}.py").write_text("mine = True")
    module = load_module(f"{name}.py")
    assert module.mine and load_module(str(tmp_path / f"{name}.py")) is module
    assert sys.modules["json"] is json


def test_a_file_finds_its_neighbours_and_a_name_the_working_directory(tmp_path):
    (tmp_path / "ops").mkdir()
    (tmp_path / "ops/first_op.py").write_text("from second_op import value")
    (tmp_path / "ops/second_op.py").write_text("value = 3")
    (tmp_path / "third_op.py").write_text("value = 4")
    assert (load_module("ops/first_op.py").value, load_module("third_op").value) == (3, 4)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("brokn.py", "there is no such file; did you mean broken.py?"),
        ("broken.py", "SystemExit: no device"),
        ("absent", "ModuleNotFoundError: No module named 'absent'"),
    ],
)
def test_a_failure_is_one_line_each_time(name, cause, tmp_path):
    (tmp_path / "broken.py").write_text("raise SystemExit('no device\\nmore')")
    for _ in range(2):
        with pytest.raises(ModuleError) as caught:
            load_module(name)
        assert str(caught.value) == f"cannot import {name}: {cause}"
