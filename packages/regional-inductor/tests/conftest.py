import copy
import os
import subprocess
import sys
import warnings

import pytest
import torch

import regional_inductor


@pytest.fixture(autouse=True)
def clean_compiler():
    """Each test starts with no compiled code, and fails on a fallback that it does not expect."""
    torch.compiler.reset()
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        torch.manual_seed(0)
        warnings.simplefilter("error", regional_inductor.RegionalWarning)
        yield
    torch.compiler.reset()


@pytest.fixture
def pair():
    """Gives a model compiled with the settings, and an eager copy of it."""

    def make(model, **settings):
        eager = copy.deepcopy(model)
        return regional_inductor.compile(model, **{"backend": "eager", **settings}), eager

    return make


@pytest.fixture
def compiles():
    """Gives the number of compiles in each group, once sure that every call ran compiled."""

    def count(model):
        report = regional_inductor.report(model)
        assert all(g.compiled_calls and not g.fallbacks for g in report.groups), str(report)
        return [len(group.compiles) for group in report.groups]

    return count


@pytest.fixture
def same_gradients():
    def check(model, eager, tolerance=1e-4):
        pairs = list(zip(model.named_parameters(), eager.parameters(), strict=True))
        largest = max(want.grad.norm() for _, want in pairs if want.grad is not None)
        assert largest > 0
        for (name, got), want in pairs:
            assert (got.grad is None) == (want.grad is None), name
            if want.grad is not None:
                # Some gradients, such as a key bias's, are zero but for rounding.
                scale = want.grad.norm() + 1e-2 * largest
                assert (got.grad - want.grad).norm() <= tolerance * scale, name

    return check


@pytest.fixture
def llama():
    transformers = pytest.importorskip("transformers")

    def make(layers=4, **changes):
        config = transformers.LlamaConfig(
            hidden_size=32,
            intermediate_size=48,
            num_hidden_layers=layers,
            num_attention_heads=4,
            num_key_value_heads=2,
            vocab_size=64,
            initializer_range=0.2,
            **changes,
        )
        return transformers.LlamaForCausalLM(config).eval()

    return make


@pytest.fixture
def python(tmp_path):
    """Runs a script in a new process, and gives what it printed."""

    def run(source, *launcher, **environment):
        script = tmp_path / "script.py"
        script.write_text(source)
        done = subprocess.run(
            [sys.executable, *launcher, str(script)],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env={**os.environ, **environment},
            timeout=900,
        )
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    return run
