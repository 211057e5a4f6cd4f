import shutil
import uuid
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

import inductor_trace

from .support import PROGRAMS, cli


@pytest.fixture(scope="session")
def training(tmp_path_factory, request):
    """programs/train.py, traced once for all workers. Tests must not change the folder."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if hasattr(request.config, "workerinput") else root
    home = root / "trace training"
    script, folder, output = home / "train.py", home / "trace", home / "output.txt"
    with FileLock(root / "trace training.lock"):
        if not output.exists():
            home.mkdir(exist_ok=True)
            shutil.copy(PROGRAMS / "train.py", script)
            log = {"TORCH_TRACE": str(home / "log")}
            result = cli("run", "-o", folder, "--force", "--profile", script, env=log)
            assert result.returncode == 0, result.stderr
            output.write_text(result.stdout)
    trace = inductor_trace.load(folder)
    log = max((home / "log").iterdir(), key=lambda file: file.stat().st_size)
    return SimpleNamespace(
        script=script, folder=folder, trace=trace, output=output.read_text(), log=log
    )


@pytest.fixture
def copy(training, tmp_path):
    return shutil.copytree(training.folder, tmp_path / "moved é")


@pytest.fixture
def traced(tmp_path):
    """Run a function under `record`, with a cold graph cache, and return its trace."""

    cache_tag = uuid.uuid4().hex

    def run(function, complete=True, **options):
        torch.compiler.reset()
        torch.manual_seed(0)
        options.setdefault("skip", ["graph_diagram", "orig_fx_graph_diagram"])
        with (
            torch.compiler.config.patch(cache_key_tag=cache_tag),
            inductor_trace.record(run.folder, force=True, **options),
        ):
            function()
        trace = inductor_trace.load(run.folder)
        assert not complete or trace.gaps == ()
        return trace

    run.folder = tmp_path / "trace"
    yield run
    torch.compiler.reset()
