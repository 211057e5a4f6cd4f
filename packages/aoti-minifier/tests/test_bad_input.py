import json
import shutil
import zipfile
from dataclasses import dataclass

import pytest
import torch
from torch._dynamo.repro.aoti import dump_to_minify

import aoti_minifier
from aoti_minifier import InputError
from aoti_minifier._case.case import Setup
from aoti_minifier._input.open import open_source
from aoti_minifier._input.settings import parse_settings, with_settings
from aoti_minifier._torch import loading, settings


@pytest.fixture
def model(mlp, tmp_path):
    torch.export.save(mlp({}, layers=1), tmp_path / "model.pt2")
    return tmp_path / "model.pt2"


def refused(cli, cause, *args):
    before = set(cli.cwd.rglob("*"))
    *progress, error = cli("minify", *args, "-o", "out", code=2).err.splitlines()
    assert all(line.startswith("looking for the failure") for line in progress)
    assert error.startswith("error: ")
    assert cause in error
    assert set(cli.cwd.rglob("*")) == before
    assert not cli.processes()


def test_files_that_are_no_exported_program(cli, model):
    (cli.cwd / "text.pt2").write_text("hello")
    (cli.cwd / "cut.pt2").write_bytes(model.read_bytes()[:3000])
    torch.save({}, cli.cwd / "weights.pt")
    with zipfile.ZipFile(cli.cwd / "compiled.pt2", "w") as package:
        package.writestr("model/data/aotinductor/model/a.wrapper.so", "")
    (cli.cwd / "script.py").write_text("print(1)")
    refused(cli, "No such file", "missing.pt2")
    refused(cli, "is not a .pt2", "text.pt2")
    refused(cli, "is not a .pt2", "weights.pt")
    refused(cli, "cut off", "cut.pt2")
    refused(cli, "compiled package", "compiled.pt2")
    refused(cli, "not a launcher", "script.py")
    refused(cli, "holds no case", ".")


def test_bad_options(cli, model):
    refused(cli, "KEY=VALUE", model, "--config", "max_autotune")
    refused(cli, "must be above 0", model, "--jobs", "0")
    refused(cli, "no such file", model, "--import", "ops.py")
    refused(cli, "not the name of a module", model, "--import", "os; print(1)")


def test_a_folder_of_other_files_is_never_replaced(cli, model):
    (cli.cwd / "out").mkdir()
    (cli.cwd / "out" / "repro.py").write_text("mine")
    refused(cli, "holds other files", model, "--force")
    assert "holds other files" in cli("watch", "-o", "out", "--force", model, code=2).err


def test_a_damaged_or_newer_folder(cli):
    (cli.cwd / "case").mkdir()
    for content, cause in (("{", "damaged"), (json.dumps({"format": 2}), "newer")):
        (cli.cwd / "case" / "case.json").write_text(content)
        refused(cli, cause, "case")


def test_an_operator_that_needs_an_import_and_one_that_fails_in_eager(cli, save_faulty, faulty_ops):
    path = save_faulty("always")
    refused(cli, "faulty.misbehave.default is not registered; pass --import", path)
    cause = "fails in eager too: ValueError: broken in eager"
    refused(cli, cause, path, "--import", faulty_ops.__file__)


def test_no_example_inputs(mlp, tmp_path):
    program = mlp({}, layers=1)
    program.example_inputs = None
    torch.export.save(program, tmp_path / "model.pt2")
    for given in (program, tmp_path / "model.pt2"):
        with pytest.raises(InputError, match="no example inputs"):
            aoti_minifier.get_args(given)


def test_an_output_class_that_needs_an_import(tmp_path):
    @dataclass
    class Output:
        y: torch.Tensor

    class Model(torch.nn.Module):
        def forward(self, x):
            return Output(x + 1)

    torch.export.register_dataclass(Output, serialized_type_name="shop.outputs.Output")
    torch.export.save(torch.export.export(Model(), (torch.ones(1),)), tmp_path / "model.pt2")
    torch.utils._pytree._deregister_pytree_node(Output)
    with pytest.raises(InputError, match=r"probably --import shop\.outputs$"):
        loading.load(tmp_path / "model.pt2")


def test_values_of_settings():
    pairs = ["a=true", "b = 2", "c=O0", "d='2'", "e=None", "f=[1, 2]", "g=math.sin", "h=x=y"]
    parsed = parse_settings(pairs, ["math"])
    assert with_settings(Setup(), parsed).settings == dict(
        zip(
            "abcdefgh",
            ["True", "2", '"O0"', '"2"', "None", "[1, 2]", "math.sin", '"x=y"'],
            strict=True,
        )
    )
    with pytest.raises(InputError, match="takes True or False, not 'yes'"):
        settings.check(["max_autotune"], lambda: {"max_autotune": "yes"})
    with pytest.raises(InputError, match="cannot be handed to another process"):
        with_settings(Setup(), {"post_grad_custom_post_pass": lambda graph: None})


def test_a_launcher_is_read_and_not_run_even_moved_and_saved_on_windows(mlp, tmp_path):
    with (
        torch._dynamo.config.patch(debug_dir_root=str(tmp_path / "it's here")),
        torch._inductor.config.patch({"cpp.simdlen": 1, "aot_inductor.dump_aoti_minifier": True}),
    ):
        options = {"max_fusion_size": 3, "aot_inductor.package": True}
        dump_to_minify(mlp({}, layers=1), "aot_inductor", options=options)
    [written] = tmp_path.rglob("minifier_launcher.py")
    launcher = shutil.move(written.parent, tmp_path / "moved") / written.name
    text = "raise SystemExit\n" + launcher.read_text()
    launcher.write_text(text, encoding="utf-8-sig", newline="\r\n")
    with open_source(launcher) as source:
        read = source.case.setup.settings
    assert (read["cpp.simdlen"], read["max_fusion_size"]) == ("1", "3")
    assert not [name for name in read if name.startswith("aot_inductor")]
    assert aoti_minifier.get_args(launcher)[0][0].shape == (8, 16)
