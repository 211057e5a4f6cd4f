"""The public names, the manual's examples, and what importing does."""

import dataclasses
import re
import sys
import types
from pathlib import Path

import pytest
import torch

import regional_inductor

NAMES = "README.md", "docs/marked-regions.md", "docs/torch-regions.md"
PAGES = [Path(__file__).parents[1] / name for name in NAMES]
EXAMPLES = [
    example
    for page in PAGES
    for example in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
]

IMPORT = """
import torch, torch._dynamo, torch._inductor.config, torch._functorch.config

def state():
    configs = torch._dynamo.config, torch._inductor.config, torch._functorch.config
    return [c.get_config_copy() for c in configs], dict(vars(torch.nn.Module)), torch.compile

before = state()
import regional_inductor, sys
print(state() == before, "transformers" in sys.modules)
"""


def test_public_names(pair, llama):
    assert regional_inductor.__all__ == [
        "RegionalWarning",
        "Report",
        "__version__",
        "compile",
        "compile_subgraphs",
        "load",
        "region",
        "report",
        "restore",
        "save",
        "wait",
    ]
    [group] = regional_inductor.report(pair(llama())[0]).groups
    fields = [field.name for field in dataclasses.fields(group)]
    assert fields == [
        "name",
        "members",
        "compiles",
        "compiled_calls",
        "fallbacks",
        "loaded",
        "pending",
    ]


def test_importing_changes_nothing_in_torch(python):
    assert python(IMPORT).split() == ["True", "False"]


@pytest.fixture
def scope(monkeypatch):
    """The globals of a real module, since Dynamo imports a traced function's by its name."""
    monkeypatch.setitem(sys.modules, "example", types.ModuleType("example"))
    return vars(sys.modules["example"])


def test_the_manuals_first_example(scope, capsys):
    pytest.importorskip("transformers")
    exec(EXAMPLES[0], scope)
    printed = capsys.readouterr().out
    assert "x24: model.layers.0-23\n  2 compiles" in printed
    assert "192 of 192 calls ran compiled" in printed


def test_the_manuals_other_examples(scope, llama):
    scope.update(model=llama(), regional_inductor=regional_inductor)
    for example in EXAMPLES[1:]:
        exec(example, scope)
    assert [len(group.members) for group in regional_inductor.report(scope["model"]).groups] == [
        1,
        3,
    ]
    assert scope["weight"].grad.isfinite().all()
    torch.testing.assert_close(scope["result"], scope["wave"](scope["wave"](torch.ones(4))))
