"""Each package's listing reads as its design."""

import ast
import graphlib
import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
# The folders that may use torch's private names. CONTRIBUTING.md lists the same.
PRIVATE_TORCH = {
    # The checker's cases are printed as scripts, which must need nothing but torch.
    "aot-utils": ["_torch", "_checking/cases"],
    "aoti-minifier": ["_checks", "_torch", "_worker"],
    "inductor-trace": [
        "_recording/inductor",
        "_recording/memory",
        "_recording/timing",
        "_replay",
        "_tuning/child",
    ],
    "npugraph-backend": ["_torch"],
    "regional-inductor": ["_guards/facts.py", "_torch", "_transformers"],
}
MOST_ENTRIES = 16

each = pytest.mark.parametrize("name", PRIVATE_TORCH)


def source_of(name):
    return ROOT / "packages" / name / "src" / name.replace("-", "_")


def entries(folder):
    return [entry for entry in folder.iterdir() if entry.name != "__pycache__"]


def nodes(file):
    return ast.walk(ast.parse(file.read_text("utf-8")))


def names_used(file):
    """What it imports, and the attributes of torch itself, of modules and of operators."""
    private = {*vars(torch.nn.Module()), "_schema"} - {"training"}
    for node in nodes(file):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and not ast.unparse(node).startswith("self."):
            yield "torch." + node.attr if node.attr in private else ast.unparse(node)


def own_imports(file):
    """The package's files that `file` imports, also inside functions and for types alone."""
    for node in nodes(file):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                yield next(
                    found
                    for path in (base / alias.name, base)
                    for found in (path / "__init__.py", path.with_name(f"{path.name}.py"))
                    if found.exists()
                )


@each
def test_private_torch_is_used_only_in_the_listed_folders(name):
    allowed = [source_of(name) / folder for folder in PRIVATE_TORCH[name]]
    outside = [
        f"{file.name}: {found}"
        for file in source_of(name).rglob("*.py")
        if not any(map(file.is_relative_to, allowed))
        for found in names_used(file)
        # Operators are what graphs are made of, also those whose names start with `_`.
        if re.match(r"torch(?!\.ops\.)(\.\w+)*\._(?!_)", found)
    ]
    assert outside == []


@each
def test_no_folder_is_crowded(name):
    folders = [file.parent for file in source_of(name).rglob("__init__.py")]
    assert [folder for folder in folders if len(entries(folder)) > MOST_ENTRIES] == []


@each
def test_no_import_circle(name):
    """Neither between files, nor between the entries of any one folder."""
    source = source_of(name)
    edges = {
        (file.relative_to(source).parts, found.relative_to(source).parts)
        for file in source.rglob("*.py")
        for found in own_imports(file)
    }
    assert edges
    order = graphlib.TopologicalSorter()
    for user, used in edges - {(user, user) for user, _ in edges}:
        depth = 1 + next(n for n, (a, b) in enumerate(zip(user, used, strict=False)) if a != b)
        order.add("/".join(user[:depth]), "/".join(used[:depth]))
    order.prepare()


@each
def test_a_page_follows_the_data_through_the_folders(name):
    page = (ROOT / "packages" / name / "docs/how-it-works.md").read_text("utf-8")
    folders = {entry.name for entry in entries(source_of(name)) if entry.is_dir()} - {"_common"}
    assert [folder for folder in folders if f"{folder}/" not in page] == []
    assert "docs/how-it-works.md" in (ROOT / "packages" / name / "README.md").read_text("utf-8")
