"""Catching a failure in the user's own process."""

import json
import shlex
import signal
import textwrap

import pytest
import torch

import aoti_minifier
from aoti_minifier._case.formats import read_saved

RELU = "cpp.inject_relu_bug_TESTING_ONLY"


@pytest.mark.filterwarnings("error:torch._inductor.config:FutureWarning")
@pytest.mark.parametrize("level", [1, 2, 3])
def test_a_failure_is_saved_with_its_settings_and_raised(mlp, tmp_path, capsys, monkeypatch, level):
    def refuse(graph):
        raise ZeroDivisionError("the original")

    out, settings = tmp_path / "my cases", {"max_fusion_size": 7}
    monkeypatch.setattr("aoti_minifier._torch.package.original_compile", lambda p, **_: refuse(p))
    with torch._inductor.config.patch({"cpp.simdlen": 1}), pytest.raises(ZeroDivisionError):
        aoti_minifier.compile_and_package(
            mlp({}), inductor_configs=settings, out=out, repro_level=level
        )
    folder = out / "aoti-1"
    assert read_saved(folder).case.setup.settings == {"cpp.simdlen": "1", "max_fusion_size": "7"}
    command = shlex.split(capsys.readouterr().err.splitlines()[-1].partition("continue with: ")[2])
    expected = ["aoti-minifier", "minify", str(folder), "-o", f"{folder}-minified"]
    assert command == (["python", str(folder / "repro.py")] if level == 1 else expected)
    assert aoti_minifier.get_args(out)[0][0].shape == (8, 16)


def test_level_4_finds_wrong_results_and_changes_nothing(mlp, tmp_path):
    program, settings = mlp({0: torch.relu}, 1), {RELU: "accuracy"}
    state = torch.get_rng_state()
    with pytest.raises(AssertionError, match="output 0 differs from eager"):
        aoti_minifier.compile_and_package(
            program, inductor_configs=settings, out=tmp_path, repro_level=4
        )
    assert settings == {RELU: "accuracy"}
    assert torch.equal(torch.get_rng_state(), state)
    assert (tmp_path / "aoti-1/repro.py").exists()


def test_a_success_returns_the_package_and_leaves_no_case(mlp, tmp_path):
    program, package = mlp({}, 1), str(tmp_path / "model.pt2")
    options = {"package_path": package, "out": tmp_path / "cases", "repro_level": 3}
    assert aoti_minifier.compile_and_package(program, **options) == package
    x = torch.randn(8, 16)
    torch.testing.assert_close(torch._inductor.aoti_load_package(package)(x), program.module()(x))
    assert not (tmp_path / "cases").exists()


def test_a_package_that_cannot_be_read_is_no_silent_pass(mlp, tmp_path, capsys, monkeypatch):
    compiling = "aoti_minifier._torch.package.original_compile"
    monkeypatch.setattr(compiling, lambda program, package_path, **_: package_path)
    with (tmp_path / "model.pt2").open("wb") as file:
        aoti_minifier.compile_and_package(mlp({}, 1), package_path=file, repro_level=4)
    assert "could not check the results" in capsys.readouterr().err


def test_watch_saves_a_program_that_crashes(cli):
    script = """
        import os, signal, sys, torch._inductor.compile_fx
        print(sys.argv[1:], flush=True)
        program = torch.export.export(torch.nn.ReLU(), (torch.ones(2),))
        torch._inductor.compile_fx.compile_fx_aot = lambda *a, **k: os.kill(os.getpid(), 11)
        torch._inductor.aoti_compile_and_package(program)
    """
    (cli.cwd / "a b.py").write_text(textwrap.dedent(script), "utf-8-sig", newline="\r\n")
    arguments = "-o", "cases", "--repro-level", 3, "a b.py", "-o", "--force"
    watched = cli("watch", *arguments, code=-signal.SIGSEGV)
    assert watched.out == "['-o', '--force']\n"
    assert "if this crashes, continue with: aoti-minifier minify" in watched.err
    assert (cli.cwd / "cases/aoti-1/data/program.pt2").exists()
    assert "--force" in cli("watch", *arguments, code=2).err


def test_watch_catches_a_backward_graph_and_minify_shrinks_it(cli):
    script = f"""
        import torch

        class Clip(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.clone())

            @staticmethod
            def backward(context, gradient):
                return gradient.relu()

        @torch.compile(options={{"{RELU}": "compile_error"}}, dynamic=True)
        def step(x):
            return Clip.apply(x.sin()).cos().sum()

        step(torch.randn(5, 7, requires_grad=True)).backward()
    """
    (cli.cwd / "train.py").write_text(textwrap.dedent(script))
    watched = cli("watch", "-o", "cases", "train.py", code=1)
    assert "CppCompileError" in watched.err
    command = shlex.split(watched.err.splitlines()[-1].partition("continue with: ")[2])
    assert command[2].endswith("cases/backward-1")
    result = json.loads(cli(*command[1:], "--json").out)
    assert (result["failure"]["kind"], result["ops"]) == ("compile", ["aten.relu.default"])
    assert 'target="inductor"' in (cli.cwd / "cases/backward-1-minified/repro.py").read_text()
