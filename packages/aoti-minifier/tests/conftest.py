import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

TESTS = Path(__file__).parent


class Mlp(nn.Module):
    """Linear layers, each followed by tanh or by the function given for its place."""

    def __init__(self, layers, special):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(layers))
        self.special = special

    def forward(self, x):
        for place, layer in enumerate(self.layers):
            x = self.special.get(place, torch.tanh)(layer(x))
        return x


@pytest.fixture(scope="session")
def mlp():
    def export(special, layers=4, dynamic=False, device="cpu"):
        torch.manual_seed(0)
        shapes = ({0: torch.export.Dim("batch", max=64)},) if dynamic else None
        model, x = Mlp(layers, special).to(device), torch.randn(8, 16, device=device)
        return torch.export.export(model, (x,), dynamic_shapes=shapes)

    return export


@pytest.fixture(scope="session")
def faulty_ops():
    sys.path.append(str(TESTS))
    try:
        import faulty_ops

        yield faulty_ops
    finally:
        sys.path.remove(str(TESTS))


@pytest.fixture
def save_faulty(faulty_ops, tmp_path, monkeypatch):
    """Saves a program whose custom operator misbehaves in the given way."""
    monkeypatch.setenv("FAULTY_OPS_COUNTER", str(tmp_path / "counter"))

    def save(how, x=None):
        x = torch.randn(2, 2) if x is None else x
        path = tmp_path / f"{how}.pt2"
        torch.export.save(torch.export.export(faulty_ops.Model(how), (x,)), path)
        return path

    return save


class Cli:
    """Runs the command, and finds what it leaves behind by a mark in the environment."""

    def __init__(self, cwd):
        self.cwd, self.mark = cwd, uuid.uuid4().hex

    def start(self, *args, env=None):
        return subprocess.Popen(
            [sys.executable, "-m", "aoti_minifier", *map(str, args)],
            cwd=self.cwd,
            env={**os.environ, "MINIFIER_TEST_MARK": self.mark, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def __call__(self, *args, code=0, env=None):
        process = self.start(*args, env=env)
        process.out, process.err = process.communicate()
        assert process.returncode == code, process.out + process.err
        return process

    def processes(self):
        found = psutil.process_iter(["environ"])
        return [
            p for p in found if (p.info["environ"] or {}).get("MINIFIER_TEST_MARK") == self.mark
        ]

    @staticmethod
    def wait_for(condition, seconds=600):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@pytest.fixture(scope="module")
def shared_cli(tmp_path_factory):
    return Cli(tmp_path_factory.mktemp('it\'s a "folder"'))
