"""Each package stands alone: in what it imports, and in what its wheel holds."""

import ast
import email
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from pt2_common._version import __version__

ROOT = Path(__file__).parent.parent
PACKAGES = sorted(p.parent.name for p in ROOT.glob("packages/*/pyproject.toml"))
PACKAGES.remove("common")
MODULES = {name: name.replace("-", "_") for name in PACKAGES}
# What a package may import only where the user has chosen the extra, or uses that library.
OPTIONAL = {"pytest", "distributed", "transformers", "torch_npu"}
# These come with torch.
WITH_TORCH = {"sympy", "functorch", "triton"}

each = pytest.mark.parametrize("name", PACKAGES)


def source_of(name):
    return ROOT / "packages" / name / "src" / MODULES[name]


def imports(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")

    def built(name):
        """From its sdist, as `build` does by default."""
        if not list(folder.glob(f"{MODULES[name]}-*.whl")):
            command = ["-m", "build", "--no-isolation", "-o", folder, ROOT / "packages" / name]
            subprocess.run([sys.executable, *command], check=True, capture_output=True)
        return zipfile.ZipFile(next(folder.glob(f"{MODULES[name]}-*.whl")))

    return built


def metadata(archive):
    (file,) = [file for file in archive.namelist() if file.endswith("/METADATA")]
    return email.message_from_bytes(archive.read(file))


@each
def test_a_wheel_has_all_its_files_and_no_others(wheel, name):
    source = source_of(name)
    files = [*source.rglob("*"), *(source / "_common").iterdir()]
    expected = {
        file.relative_to(source.parent).as_posix()
        for file in files
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert {file for file in wheel(name).namelist() if ".dist-info/" not in file} == expected
    assert {f"{MODULES[name]}/py.typed", f"{MODULES[name]}/_common/files.py"} <= expected
    about = metadata(wheel(name))
    assert (about["Name"], about["Version"]) == (name, __version__)
    assert about["Summary"] and about.get_payload().startswith(f"# {name}")


@each
def test_it_imports_only_what_it_declares(wheel, name):
    required = metadata(wheel(name)).get_all("Requires-Dist")
    declared = {re.match(r"[\w-]+", text)[0].lower() for text in required if "extra" not in text}
    used = {
        found.partition(".")[0] for file in source_of(name).rglob("*.py") for found in imports(file)
    }
    assert used - sys.stdlib_module_names - OPTIONAL - WITH_TORCH - {MODULES[name]} <= declared
    assert not declared & {*PACKAGES, "pt2-common"}


def test_the_links_in_the_docs_lead_somewhere():
    pages = [
        *ROOT.glob("*.md"),
        *ROOT.glob("packages/*/README.md"),
        *ROOT.glob("packages/*/docs/*.md"),
    ]
    links = [
        (page, target)
        for page in pages
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    ]
    assert links
    assert [link for link in links if not (link[0].parent / link[1]).exists()] == []
