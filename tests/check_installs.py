"""Each package as a new user gets it: alone, outside the checkout, beside the newest torch.

Run by `installed:test`, and not with the other tests, since it downloads that torch.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
VERSIONS = (ROOT / "packages/common/src/pt2_common/torch_version.py").read_text()
NEWEST = "torch=={}.{}.*".format(*re.search(r"NEWEST_TESTED = \((\d+), (\d+)", VERSIONS).groups())

# The manual's own example needs transformers, which the package does not declare.
BLOCKS = """
import copy, torch, regional_inductor

blocks = (torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0) for _ in range(4))
eager = torch.nn.Sequential(*blocks)
model, x = regional_inductor.compile(copy.deepcopy(eager)), torch.randn(3, 2, 16)
with torch.no_grad():
    torch.testing.assert_close(model(x), eager(x))
print(regional_inductor.report(model))
"""


def example(name, language):
    manual = (ROOT / "packages" / name / "README.md").read_text()
    return re.search(rf"```{language}\n(.*?)```", manual, re.DOTALL)[1]


# For each package: a file and its content, the commands to run, and what they print.
JOBS = {
    "inductor-trace": (
        ("train.py", example("inductor-trace", "python")),
        example("inductor-trace", "sh") + "test -s trace/report.html",
        r"Kernels by time.*train\.py:12: \d calls",
    ),
    "aoti-minifier": (
        ("train.py", example("aoti-minifier", "python")),
        example("aoti-minifier", "sh").strip() + " || test $? = 1",
        r"Repro, with 1 operator.*torch\.relu.*Workaround, verified",
    ),
    "regional-inductor": (
        ("blocks.py", BLOCKS),
        "python blocks.py",
        r"1 compile .* 4 of 4 calls ran compiled",
    ),
    "npugraph-backend": (
        ("train.py", example("npugraph-backend", "python")),
        "python train.py\nnpugraph-backend selftest -k layouts",
        r"1 passed, 0 failed.*C\+\+ loop",
    ),
    "aot-utils": (
        ("mine.py", example("aot-utils", "python")),
        example("aot-utils", "sh"),
        r"inference graph .* on cpu: 12 pass",
    ),
}


def check(*command, **options):
    both = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, **both, text=True, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


class Environment:
    def __init__(self, folder):
        self.folder = folder
        check(sys.executable, "-m", "uv", "venv", "--python", sys.executable, folder)

    def pip(self, verb, *args):
        return check(sys.executable, "-m", "uv", "pip", verb, "-q", "--python", self.folder, *args)

    def packages(self):
        return {package["name"] for package in json.loads(self.pip("list", "--format=json"))}

    def shell(self, commands, cwd):
        env = {**os.environ, "PATH": f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        # Since uv compiles no bytecode, torch would be compiled from source at each start.
        for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
            env.pop(name, None)
        return check("bash", "-ec", commands, cwd=cwd, env=env)


def wheel_from_sdist(name, folder):
    check(sys.executable, "-m", "build", "--no-isolation", "-o", folder, ROOT / "packages" / name)
    return next(folder.glob(f"{name.replace('-', '_')}-*.whl"))


def git_url(name, folder):
    """Of a new repository: this may be a shallow clone, which uv refuses and pip is slow with."""
    repository = folder / "repository"
    shutil.copytree(ROOT / "packages", repository / "packages", symlinks=True)
    shutil.copy(ROOT / ".gitignore", repository)
    settings = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*settings, "commit", "-m", "The packages"]):
        check("git", *words, cwd=repository)
    return f"git+{repository.as_uri()}#subdirectory=packages/{name}"


@pytest.mark.parametrize("name", JOBS)
def test_alone_it_does_its_main_job(name, tmp_path):
    (file, program), commands, printed = JOBS[name]
    environment = Environment(tmp_path / "venv")
    for source in (wheel_from_sdist, git_url):
        folder = tmp_path / source.__name__
        folder.mkdir()
        environment.pip("install", NEWEST, source(name, tmp_path))
        assert environment.packages() & {*JOBS, "pt2-common", "pytest"} == {name}
        (folder / file).write_text(program)
        output = environment.shell(commands, folder)
        assert re.search(printed, output, re.DOTALL), output
        assert "is tested up to" not in output
        environment.pip("uninstall", name)


def test_uninstalling_one_leaves_the_others_whole(tmp_path):
    environment = Environment(tmp_path / "venv")
    environment.pip("install", "--no-deps", *(wheel_from_sdist(name, tmp_path) for name in JOBS))
    (site,) = environment.folder.glob("lib/*/site-packages")
    files = {}
    for name in JOBS:
        (record,) = site.glob(f"{name.replace('-', '_')}-*/RECORD")
        files[name] = [site / line.partition(",")[0] for line in record.read_text().splitlines()]
    for name in JOBS:
        environment.pip("uninstall", name)
        assert not any(file.exists() for file in files.pop(name))
        assert all(file.exists() for kept in files.values() for file in kept)
