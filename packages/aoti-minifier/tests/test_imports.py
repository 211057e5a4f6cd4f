"""`--import file.py` loads that very file, in the children and in the repro, or it refuses."""

import json
import os
import subprocess
import sys

import pytest

import aoti_minifier
from aoti_minifier import InputError
from aoti_minifier._case.case import Case, Setup
from aoti_minifier._case.formats import Saved
from aoti_minifier._case.graph import Graph, Node, Ref, Tensor
from aoti_minifier._case.script import program_source
from aoti_minifier._input.imports import with_imports
from aoti_minifier._input.open import Source
from aoti_minifier._output.folder import write_case

RELU = Graph(
    (Node("y", "aten.relu.default", "torch.relu({args})", (Ref("x"),), results=("y",)),),
    ("y",),
    {"x": Tensor("float32", (2, 2))},
)


def module(folder, name="my_ops"):
    """A module that appends the name of its folder to a log when it is imported."""
    folder.mkdir(exist_ok=True)
    log = str(folder.parent / "imported.log")
    source = f"with open({log!r}, 'a') as log:\n    print({folder.name!r}, file=log)\n"
    (folder / f"{name}.py").write_text(source)
    return folder / f"{name}.py"


def imported(folder):
    return (folder / "imported.log").read_text().split()


def save_case(folder, *files):
    write_case(folder, Saved(case=Case(with_imports(Setup(), files), RELU)), folder)


@pytest.fixture
def namesake(tmp_path):
    """The variables under which another `my_ops` is installed."""
    return {"PYTHONPATH": str(module(tmp_path / "installed").parent)}


def test_the_children_load_the_file_and_not_an_installed_module_of_its_name(cli, namesake):
    save_case(cli.cwd / "case")
    listed = cli("get-args", "case", "--json", "--import", module(cli.cwd / "mine"), env=namesake)
    assert imported(cli.cwd) == ["mine"]
    assert json.loads(listed.out)["inputs"] == [
        {"name": "args[0]", "dtype": "float32", "shape": [2, 2], "dynamic": []}
        | {"stride": [2, 1], "device": "cpu"}
    ]


def test_the_repro_loads_the_file_or_a_copy_beside_it_or_refuses(tmp_path, namesake):
    mine, repro = module(tmp_path / "mine"), tmp_path / "out/repro.py"
    repro.parent.mkdir()
    repro.write_text(program_source(Case(with_imports(Setup(), [mine]), RELU)))

    def run():
        env = os.environ | namesake
        return subprocess.run([sys.executable, repro], env=env, capture_output=True, text=True)

    assert run().returncode == 0
    mine.unlink()
    assert f"{mine} is missing; put a copy of it beside this script" in run().stderr
    module(repro.parent)
    assert run().returncode == 0
    assert imported(tmp_path) == ["mine", "out"]


def test_a_file_with_the_name_of_a_loaded_module_is_refused(cli):
    file = module(cli.cwd / "mine", "random")
    save_case(cli.cwd / "case", file)
    error = cli("get-args", "case", code=2).err
    assert error.startswith(f"error: cannot import {file}: another module named random is loaded")
    assert error.endswith("; rename the file\n")
    repro = subprocess.run([sys.executable, cli.cwd / "case/repro.py"], capture_output=True)
    assert f"ImportError: cannot import {file}: <module 'random'" in repro.stderr.decode()


def test_two_files_of_one_name_are_refused(tmp_path):
    with pytest.raises(InputError, match="cannot import both"):
        with_imports(Setup(), [module(tmp_path / "one"), module(tmp_path / "other")])


def test_a_file_that_has_moved_can_be_given_again(tmp_path):
    old = module(tmp_path / "old", "moved_ops")
    save_case(tmp_path / "case", old)
    old.unlink()
    with pytest.raises(InputError, match="there is no such file"):
        aoti_minifier.get_args(tmp_path / "case")
    new = module(tmp_path / "new", "moved_ops")
    assert aoti_minifier.get_args(tmp_path / "case", imports=[new])[0][0].shape == (2, 2)
    assert imported(tmp_path) == ["new"]
    del sys.modules["moved_ops"]


def test_a_checkpoint_that_names_only_the_folder_of_the_file_is_the_same_case(tmp_path):
    file = module(tmp_path / "mine")
    older = Setup(imports=("my_ops",), paths=(str(file.parent),))
    setups = older, with_imports(Setup(), [file])
    assert len({Source(Case(setup, RELU), {}, None).fingerprint() for setup in setups}) == 1
