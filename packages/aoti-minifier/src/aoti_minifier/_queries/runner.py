"""Runs each task on a case in a child process. Nothing here decides what to try."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import msgspec
import psutil
from msgspec.structs import replace

from .._case.case import Case
from .._case.graph import Graph, Value
from .._case.job import Build, FinalProgram, Input, Job, Reply, Task
from .._common.torch_version import check_torch
from .._errors import BudgetSpentError, InputError, MachineError, MinifierError
from .._input.open import Source
from . import remote
from .answer import Answer, read_answer
from .fork_client import ForkClient
from .tensor_store import TensorStore

TIMEOUT = 900.0
WORKER_LOSSES = 3


class QueryRunner:
    """Owns the child processes and the store of tensors. Use it as a context manager."""

    def __init__(
        self,
        source: Source,
        *,
        accuracy: bool = True,
        timeout: float = TIMEOUT,
        deadline: float = math.inf,
        memory_gb: float | None = None,
        jobs: int = 1,
        executor: Executor | None = None,
        save_dir: Path | None = None,
        save_intermediates: bool = True,
        follows_run: bool = False,
    ) -> None:
        """After `deadline`, a time of `time.monotonic`, tasks raise `BudgetSpentError`.

        If it `follows_run` of the program, it uses the kernels that Inductor has cached, and its
        server stays warm past the confirming script, for the queries that come after.
        """
        check_torch("aoti-minifier")
        self.accuracy, self.jobs, self.executor = accuracy, jobs, executor
        self.forks = source.devices <= {"cpu", "meta"}
        # A short timeout is not meant for loading and saving.
        self.limits = {"": max(timeout, TIMEOUT)} | dict.fromkeys(
            ("compile", "load", "run"), timeout
        )
        share = psutil.virtual_memory().total * 0.8 / (1 if executor else jobs)
        self.memory = int(memory_gb * 2**30 if memory_gb else share)
        self.queries = 0
        self.threads = 0  # torch's default in the children, once one has run
        self.notes: list[str] = []
        self._deadline = deadline
        self._eager_seconds, self._follows_run = 0.0, follows_run
        self._save_intermediates = save_intermediates
        self._threads = ThreadPoolExecutor(jobs)
        self._client = ForkClient(source.case.setup, self.forks, save_dir)
        try:
            self.store = TensorStore(self._client.scratch / "store")
            self.store.add(source.files)
        except OSError:
            self._client.close()
            raise
        remote.register(str(self.store.folder), self._client)

    def __enter__(self) -> QueryRunner:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        remote.release(str(self.store.folder))
        self._client.close()

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def resume(self, queries: int, notes: Iterable[str]) -> None:
        """Continue the count of queries and the notes of an earlier run."""
        self.queries, self.notes = queries, list(notes)

    def lift_deadline(self) -> None:
        self._deadline = math.inf

    def fastest_build(self, case: Case) -> Build:
        """The fast build exists only for AOTInductor on the CPU."""
        return Build.FAST if case.setup.target == "aoti" and self.forks else Build.STANDARD

    def check(self, case: Case) -> None:
        """Raise `InputError` if a setting, an operator or a class of the case is unknown."""
        self._call("check", case, None)

    def load(self, case: Case) -> Graph | str:
        """Check the case, and return its graph or the reason why it has none."""
        loaded: Graph | str = self._call("load", case, Graph | str)
        return loaded

    def record(self, case: Case) -> Graph | None:
        """The graph with the values that eager gives it, or None if eager fails."""
        assert case.graph is not None
        self.fetch(case)
        fetch: dict[str, str] | None = None if self._save_intermediates else {}
        started = time.monotonic()
        values = self._call("record", case, dict[str, Value] | None, fetch=fetch)
        if values is None:
            return None
        # An edit can make a loop endless, but no part takes much longer than the whole did.
        self._eager_seconds = max(self._eager_seconds, 3 + 20 * (time.monotonic() - started))
        self.store.remember_unsaved(case, values)
        return case.graph.with_values(values)

    def fetch(self, case: Case) -> None:
        """Compute the files of `case` that were not saved when they were recorded."""
        for origin, files in self.store.take_unsaved(case):
            self._call("record", origin, Any, fetch=files)

    def finish(self, case: Case, path: Path, *, drop_checks: bool = True) -> FinalProgram:
        """Export the case and save it as the `.pt2` file `path`."""
        options = {"path": str(path), "drop_checks": drop_checks}
        final: FinalProgram = self._call("finish", case, FinalProgram, **options)
        return final

    def inputs(self, case: Case) -> list[Input]:
        return list(self._call("inputs", case, list[Input]))

    def fallbacks(self, case: Case) -> dict[str, tuple[str, ...]]:
        """For each operator of the case, the statements that make it a fallback."""
        return dict(self._call("fallbacks", case, dict[str, tuple[str, ...]]))

    def passes(self, case: Case) -> list[str]:
        """The names of Inductor's passes, if this torch can turn them off by name."""
        return list(self._call("passes", case, list[str]))

    def ask(self, case: Case, build: Build, **options: Any) -> Answer:
        return self.ask_all([case], build, local=True, **options)[0]

    def ask_all(
        self, cases: list[Case], build: Build, *, local: bool = False, **options: Any
    ) -> list[Answer]:
        """Compile, run and judge these cases in parallel. `options` are fields of `Job`."""
        for case in cases:
            self.fetch(case)
        jobs = [self._job("query", case, build=build, **options) for case in cases]
        if self._eager_seconds and not local:
            jobs = [
                replace(job, limits=job.limits | {"eager": self._eager_seconds}) for job in jobs
            ]
        run = self._client.run if local or self.executor is None else self._run_remotely
        replies = self._wait([self._threads.submit(run, job) for job in jobs])
        self.queries += len(jobs)
        return [read_answer(self._checked(reply)) for reply in replies]

    def run_script(self, path: Path, case: Case, limits: dict[str, float]) -> Answer:
        """Run a `repro.py` as a user would: in a new interpreter, on a standard build."""
        job = replace(self._job("script", case, path=str(path.resolve())), limits=limits)
        reply = self._run_here(job)
        self.queries += 1
        if not (reply.stage or reply.timed_out or reply.bad_input or reply.machine_fault):
            return Answer(invalid=f"it does not start: {_last_line(reply)}", stage="start")
        return read_answer(self._checked(reply))

    def _call(self, task: Task, case: Case, result_type: Any, **options: Any) -> Any:
        reply = self._checked(self._run_here(self._job(task, case, **options)))
        if reply.death and task == "load":
            raise InputError(f"loading the program ends in {reply.death}")
        if reply.death and task != "record":
            raise MinifierError(f"the {task} step ended in {reply.death}: {_last_line(reply)}")
        return msgspec.convert(reply.result, result_type)

    def _job(self, task: Task, case: Case, **options: Any) -> Job:
        # A query needs only the values of its own inputs.
        if case.graph is not None and task == "query":
            names = case.graph.free_names()
            values = {name: case.graph.values[name] for name in names if name in case.graph.values}
            case = case.with_graph(replace(case.graph, values=values))
        return Job(
            task,
            case,
            str(self.store.folder),
            self.limits,
            self.memory,
            self.forks,
            accuracy=self.accuracy,
            follows_run=self._follows_run,
            **options,
        )

    def _run_here(self, job: Job) -> Reply:
        return self._wait([self._threads.submit(self._client.run, job)])[0]

    def _wait(self, futures: list[Future[Reply]]) -> list[Reply]:
        left = self._deadline - time.monotonic()
        if wait(futures, None if left == math.inf else max(left, 0)).not_done:
            # Threads may still wait on the old pool for work that no one wants.
            self._threads.shutdown(wait=False, cancel_futures=True)
            self._threads = ThreadPoolExecutor(self.jobs)
            self._client.interrupt()
            raise BudgetSpentError
        return [future.result() for future in futures]

    def _run_remotely(self, job: Job) -> Reply:
        assert self.executor is not None
        losses = 0
        while True:
            try:
                reply = self.executor.submit(remote.run_on_worker, job).result()
            except Exception as error:  # each executor has its own exception for a lost worker
                if not self._client.alive:
                    raise
                if (losses := losses + 1) == WORKER_LOSSES:
                    self.note(f"queries ran on this machine, since the executor failed: {error!r}")
                    return self._client.run(replace(job, uploads={}))
                continue
            if isinstance(reply, Reply):
                return reply
            job = replace(job, uploads=job.uploads | self.store.read(reply.names))

    def _checked(self, reply: Reply) -> Reply:
        if reply.bad_input:
            raise InputError(reply.bad_input)
        if reply.machine_fault:
            raise MachineError(reply.machine_fault)
        if reply.error:
            raise MinifierError(reply.error)
        self.threads = reply.threads or self.threads
        if reply.note:
            self.note(reply.note)
        return reply


def _last_line(reply: Reply) -> str:
    return (reply.log.strip().splitlines() or [reply.death])[-1]
