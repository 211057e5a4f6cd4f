"""What a child process does for each kind of job."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib.util
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from .._case.case import ARCHIVE, Case
from .._case.environment import environment_fault, no_room, write_event
from .._case.graph import Graph, Scalar, Tensor, Value
from .._case.job import EVENTS_FILE, JOB_FILE, Build, FinalProgram, Input, Job
from .._case.script import program_source
from .._errors import InputError
from .._torch import fast_build, from_fx, harness, loading, settings
from .._torch.eager import flat_inputs
from .._torch.judge import GRIDS
from .._torch.values import Store, describe
from . import final_program
from .warm_up import inherited


def read_job(folder: Path) -> Job:
    return msgspec.json.decode((folder / JOB_FILE).read_bytes(), type=Job)


def main() -> NoReturn:
    """Run a job in a new interpreter."""
    run(Path(sys.argv[1]))


def run(folder: Path) -> NoReturn:
    """In the child: do the job, report its result, and leave at once."""
    child = _Child(folder)
    faulthandler.enable()
    warnings.simplefilter("ignore")
    if tqdm := sys.modules.get("tqdm"):
        # FX takes its lock, which forks share. One that is killed holding it would block the rest.
        tqdm.tqdm.set_lock(threading.RLock())
    try:
        torch.set_num_threads(inherited.threads)
        child.emit(threads=inherited.threads)
        loading.import_modules(child.case.setup)
        child.emit(result=msgspec.to_builtins(getattr(child, child.job.task)()))
    except InputError as error:
        child.emit(bad_input=str(error))
    except Exception as error:
        child.emit(
            machine_fault=environment_fault(error) or no_room(), error=traceback.format_exc()
        )
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(0)


class _Child:
    """One method for each task."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.job = folder, read_job(folder)
        self.case, self.store = self.job.case, Path(self.job.store)

    def emit(self, **event: object) -> None:
        write_event(self.folder / EVENTS_FILE, event)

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
        setup = self.case.setup
        settings.check(setup.settings, lambda: self.define(self.case)["SETTINGS"])
        if setup.target != "aoti" and not setup.backend:
            settings.check_backend(setup.target)
        if self.case.graph is None:
            loading.check_names(self.store / ARCHIVE)

    def load(self) -> Graph | str:
        self.check()
        if self.case.graph is not None:
            return self.case.graph
        try:
            program = self.export(self.case)
            store = Store(self.store, backward=self.case.setup.backward)
            return from_fx.read_program(program, store, self.case.setup.imports)
        except from_fx.UnsupportedError as error:
            return str(error)

    def record(self) -> dict[str, Value] | None:
        graph, fetch = self.case.graph, self.job.fetch
        assert graph is not None
        backward, inputs = self.case.setup.backward, graph.inputs()
        store = Store(self.store, deferred=fetch is not None, backward=backward)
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

        self.emit(stage="eager")
        try:
            source = self.define(self.case, observe=observe)
            torch.manual_seed(0)
            with torch.set_grad_enabled(backward):
                source["Repro"]()(*source["inputs"]())
        except Exception as error:
            if isinstance(error, OSError) or environment_fault(error):
                raise
            traceback.print_exc()
            return None
        return values

    def query(self) -> harness.Report | None:
        job, setup = self.job, self.case.setup
        scratch = self.folder.parent
        # JIT kernels are worth keeping between queries. AOTInductor's files hold the weights.
        cache = (self.folder if setup.target == "aoti" else scratch) / "cache"
        if job.follows_run and setup.target != "aoti":
            # Kernels are found by their source. A cached graph could outlive what made it wrong.
            torch._inductor.config.fx_graph_cache = False
            torch._functorch.config.enable_autograd_cache = False
        elif job.forks:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
        source = self.define(self.case)

        def export() -> ExportedProgram:
            program: ExportedProgram = source["export"]()
            if job.trace and self.case.graph is None:
                from_fx.label_nodes(program, setup.imports)
            return program

        with contextlib.suppress(fast_build.StagePassed), contextlib.ExitStack() as stack:
            if job.build == Build.FAST:
                build = fast_build.FastBuild(
                    inherited.runtimes, scratch, self.emit, until=job.until, trace=job.trace
                )
                stack.enter_context(build.installed())
            return harness.attempt(
                export,
                source["SETTINGS"],
                source.get("BACKEND", setup.target),
                self.emit,
                job.accuracy,
                GRIDS[:1] if job.guess else GRIDS,
                isolate=job.isolate and not job.guess,
                backward=setup.backward,
            )
        return None

    def finish(self) -> FinalProgram:
        graph = self.case.graph
        if graph is not None:
            graph = final_program.with_public_calls(
                graph, lambda g: self.export(self.case.with_graph(g))
            )
        program = self.export(Case(self.case.setup, graph))
        dropped = graph is not None and self.job.drop_checks and final_program.clean_up(program)
        torch.export.save(program, self.job.path)
        ops = graph.ops() if graph else final_program.operators(program)
        return FinalProgram(graph, ops, dropped, final_program.versions(program))

    def inputs(self) -> list[Input]:
        program = self.export(self.case)
        names = len(flat_inputs(program))
        placeholders = program.graph.find_nodes(op="placeholder")
        listed: list[Input] = []
        for (path, real), node in zip(
            pytree.tree_flatten_with_path(program.example_inputs)[0],
            placeholders[len(placeholders) - names :],
            strict=True,
        ):
            name = ("args", "kwargs")[path[0].idx] + pytree.keystr(path[1:])  # type: ignore[attr-defined]
            value = describe(node.meta.get("val"))
            if not isinstance(real, torch.Tensor) or not isinstance(value, Tensor):
                listed.append(Input(name, repr(real)))
                continue
            dynamic = [dim for dim, symbol in enumerate(value.symbols) if symbol]
            listed.append(
                Input(
                    name,
                    dtype=value.dtype,
                    shape=list(real.shape),
                    dynamic=dynamic,
                    stride=list(real.stride()),
                    device=value.device,
                )
            )
        return listed

    def fallbacks(self) -> dict[str, list[str]]:
        operators = settings.fallback_candidates(self.export(self.case), self.case.setup.backward)
        return {op: settings.fallback_statements(op) for op in operators}

    def passes(self) -> list[str]:
        return settings.pass_names()
