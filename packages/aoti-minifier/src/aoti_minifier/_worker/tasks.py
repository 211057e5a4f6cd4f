"""What the fork server does once, and what its children do for each job."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib.util
import json
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import torch
import torch._inductor.compile_fx
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from .._case.case import ARCHIVE, Case
from .._case.graph import Graph, Scalar, Tensor, Value
from .._case.job import EVENTS_FILE, JOB_FILE, Job
from .._case.script import program_source
from .._errors import InputError
from .._torch import fast_build, from_fx, harness, loading, settings
from .._torch.values import Store, describe
from . import final_program


@dataclass
class _Process:
    """What a server leaves ready for its children."""

    threads: int = field(default_factory=torch.get_num_threads)
    runtimes: Path = field(default_factory=fast_build.runtime_cache)
    warm: bool = False


_process = _Process()


def _job(folder: Path) -> Job:
    return msgspec.json.decode((folder / JOB_FILE).read_bytes(), type=Job)


def prepare(folder: Path, scratch: Path) -> None:
    """In the server: do what every child would otherwise do again."""
    job = _job(folder)
    warnings.simplefilter("ignore")
    # A child hangs in its first parallel loop if its parent has ever run one.
    torch.set_num_threads(1)
    loading.import_modules(job.case.setup)
    if job.task != "query" or _process.warm:
        return
    _process.warm = True
    try:
        pick_vec_isa()  # its probes are kept in the user's own cache
        with contextlib.ExitStack() as stack:
            stack.callback(os.environ.update, TORCHINDUCTOR_CACHE_DIR=str(_process.runtimes.parent))
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "cache")
            _warm_up(job, scratch)
    except Exception as error:
        cause = harness.describe(error, "compile")["message"]
        raise InputError(f"Inductor cannot compile even a trivial program here: {cause}") from error


def _warm_up(job: Job, scratch: Path) -> None:
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Softmax(1))
    program = torch.export.export(model, (torch.ones(2, 2),))
    compiler = harness.COMPILERS[job.case.setup.target]
    build = fast_build.LightBuild(_process.runtimes, scratch, lambda **event: None, until="runtime")
    with torch.no_grad(), contextlib.suppress(fast_build.Reached), contextlib.ExitStack() as stack:
        if job.case.setup.target == "aoti":
            stack.enter_context(build.installed())
        compiler(program, {}, str(scratch), lambda stage: None)(torch.ones(2, 2))
    torch._dynamo.reset()


def main() -> NoReturn:
    """Run a job in a new interpreter."""
    run(Path(sys.argv[1]))


def run(folder: Path) -> NoReturn:
    """In the child: do the job, tell its result, and leave at once."""
    child = _Child(folder)
    faulthandler.enable()
    warnings.simplefilter("ignore")
    try:
        torch.set_num_threads(_process.threads)
        loading.import_modules(child.case.setup)
        child.tell(result=msgspec.to_builtins(getattr(child, child.job.task)()))
    except InputError as error:
        child.tell(bad_input=str(error))
    except Exception:
        child.tell(error=traceback.format_exc())
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


class _Child:
    """One method for each task."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.job = folder, _job(folder)
        self.case, self.store = self.job.case, Path(self.job.store)

    def tell(self, **event: object) -> None:
        with (self.folder / EVENTS_FILE).open("a", encoding="utf-8") as events:
            print(json.dumps(event), file=events)

    def define(self, case: Case, *, observe: Callable[..., None] | None = None) -> dict[str, Any]:
        """Run the source of `case`, and return its globals."""
        path = self.folder / f"repro{len(list(self.folder.glob('repro*.py')))}.py"
        path.write_text(program_source(case, observed=observe is not None), encoding="utf-8")
        spec = importlib.util.spec_from_file_location(path.stem, path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
        vars(module)["observe"] = observe
        spec.loader.exec_module(module)
        return vars(module)

    def export(self, case: Case) -> ExportedProgram:
        if case.graph is None:
            return loading.load(self.store / ARCHIVE)
        return self.define(case)["export"]()  # type: ignore[no-any-return]

    def check(self) -> None:
        settings.check(self.case.setup.settings, lambda: self.define(self.case)["SETTINGS"])
        if self.case.graph is None:
            loading.check_names(self.store / ARCHIVE)

    def load(self) -> Graph | str:
        self.check()
        if self.case.graph is not None:
            return self.case.graph
        try:
            program = self.export(self.case)
            return from_fx.read_program(program, Store(self.store), self.case.setup.imports)
        except from_fx.UnsupportedError as error:
            return str(error)

    def record(self) -> dict[str, Value] | None:
        graph, fetch = self.case.graph, self.job.fetch
        assert graph is not None
        store, inputs = Store(self.store, deferred=fetch is not None), graph.inputs()
        values: dict[str, Value] = {}

        def observe(name: str, real: Any) -> None:
            known = graph.values.get(name)
            if fetch:
                if name in fetch:
                    store.save(fetch[name], real)
            elif isinstance(real, torch.Tensor):
                if name not in inputs or (inputs[name].crop and inputs[name].recorded):
                    values[name] = store.put(name, real, known)
            elif isinstance(value := describe(real), Scalar):
                values[name] = Scalar(value.text, known.symbol if isinstance(known, Scalar) else "")

        self.tell(stage="eager")
        try:
            source = self.define(self.case, observe=observe)
            torch.manual_seed(0)
            with torch.no_grad():
                source["Repro"]()(*source["inputs"]())
        except OSError:
            raise
        except Exception:
            traceback.print_exc()
            return None
        return values

    def query(self) -> harness.Report | None:
        job, setup = self.job, self.case.setup
        scratch = self.folder.parent
        # JIT kernels are worth keeping between queries. AOTInductor's files hold the weights.
        cache = (self.folder if setup.target == "aoti" else scratch) / "cache"
        if job.forks:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
        source = self.define(self.case)

        def export() -> ExportedProgram:
            program: ExportedProgram = source["export"]()
            if job.trace and self.case.graph is None:
                from_fx.label_nodes(program, setup.imports)
            return program

        with contextlib.suppress(fast_build.Reached), contextlib.ExitStack() as stack:
            if job.build == "light":
                build = fast_build.LightBuild(
                    _process.runtimes, scratch, self.tell, until=job.until, trace=job.trace
                )
                stack.enter_context(build.installed())
            return harness.attempt(
                export,
                source["SETTINGS"],
                setup.target,
                lambda stage: self.tell(stage=stage),
                job.accuracy,
                harness.GRIDS[:1] if job.guess else harness.GRIDS,
            )
        return None

    def finish(self) -> dict[str, Any]:
        """Save the program, and return its graph in plain words, its operators and the versions."""
        graph = self.case.graph
        if graph is not None:
            graph = final_program.respell(graph, lambda g: self.export(self.case.with_graph(g)))
        program = self.export(Case(self.case.setup, graph))
        stripped = graph is not None and self.job.tidy and final_program.tidy(program)
        torch.export.save(program, self.job.path)
        return {
            "graph": graph,
            "ops": final_program.operators(program),
            "stripped": stripped,
            "versions": final_program.versions(program),
        }

    def inputs(self) -> list[dict[str, Any]]:
        program = self.export(self.case)
        names = len(harness.flat_inputs(program))
        placeholders = program.graph.find_nodes(op="placeholder")
        listed: list[dict[str, Any]] = []
        for (path, real), node in zip(
            pytree.tree_flatten_with_path(program.example_inputs)[0],
            placeholders[len(placeholders) - names :],
            strict=True,
        ):
            name = ("args", "kwargs")[path[0].idx] + pytree.keystr(path[1:])  # type: ignore[attr-defined]
            value = describe(node.meta.get("val"))
            if not isinstance(real, torch.Tensor) or not isinstance(value, Tensor):
                listed.append({"name": name, "value": repr(real)})
                continue
            dynamic = [dim for dim, symbol in enumerate(value.symbols) if symbol]
            listed.append(
                {"name": name, "dtype": value.dtype, "shape": list(real.shape), "dynamic": dynamic}
                | {"stride": list(real.stride()), "device": value.device}
            )
        return listed

    def fallbacks(self) -> dict[str, list[str]]:
        operators = settings.fallback_candidates(self.export(self.case))
        return {op: settings.fallback_statements(op) for op in operators}
