"""Experiments on cases, each in a child process. Nothing here decides what to try."""

from __future__ import annotations

import os
import re
import shutil
import time
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import psutil
from msgspec.structs import replace

from .._case.case import Case
from .._case.failure import Failure, from_death, from_report
from .._case.graph import Graph, Value
from .._case.job import CALL_MARK, Build, Job, Reply, Task
from .._common.torch_version import check_torch
from .._errors import BudgetSpentError, InputError, MinifierError
from .._input.open import Source
from . import fork_client

TIMEOUT = 900.0
WORKER_LOSSES = 3


@dataclass
class Answer:
    failure: Failure | None = None
    invalid: str = ""  # why the case is no test of the compiler: export or eager fails
    stage: str = ""
    # Stack traces of the nodes in the kernel that failed, if the query was traced.
    origins: list[str] = field(default_factory=list)


class Lab:
    """Owns the child processes and the store of tensors. Use it as a context manager."""

    def __init__(
        self,
        source: Source,
        *,
        timeout: float = TIMEOUT,
        memory_gb: float | None = None,
        jobs: int = 1,
        executor: Executor | None = None,
        save_dir: Path | None = None,
        save_intermediates: bool = True,
    ) -> None:
        check_torch("aoti-minifier")
        self.jobs, self.executor = jobs, executor
        self.forks = source.devices <= {"cpu", "meta"}
        # Loading and saving are not what a short timeout is meant for.
        self.limits = {"": max(timeout, TIMEOUT)} | dict.fromkeys(
            ("compile", "load", "run"), timeout
        )
        share = psutil.virtual_memory().total * 0.8 / (1 if executor else jobs)
        self.memory = int(memory_gb * 2**30 if memory_gb else share)
        self.accuracy = True
        self.deadline = float("inf")
        self.queries = 0
        self.notes: list[str] = []
        self._save_intermediates = save_intermediates
        self._unsaved: dict[str, tuple[Case, str]] = {}  # how to compute a file that is not there
        self._threads = ThreadPoolExecutor(jobs)
        self._client = fork_client.Client(source.case.setup, self.forks, save_dir)
        self.store = self._client.scratch / "store"
        self.store.mkdir()
        fork_client.register(str(self.store), self._client)
        self.add_files(source.files)

    def __enter__(self) -> Lab:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        fork_client.release(str(self.store))
        self._client.close()

    def add_files(self, files: dict[str, Path]) -> None:
        """Put files in the store. The user's own are only ever read."""
        for name, path in files.items():
            (self.store / name).unlink(missing_ok=True)
            if name.endswith(".pt2"):
                (self.store / name).symlink_to(path.resolve())
            else:
                link_or_copy(path, self.store / name)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def load(self, case: Case) -> Graph | str:
        """Check the case, and return its graph or the reason why it has none."""
        result = self.call("load", case)
        return result if isinstance(result, str) else msgspec.convert(result, Graph)

    def record(self, case: Case) -> Graph | None:
        """The graph with the values that eager gives it, or None if eager fails."""
        assert case.graph is not None
        self.fetch(case)
        result = self.call("record", case, fetch=None if self._save_intermediates else {})
        if result is None:
            return None
        values = msgspec.convert(result, dict[str, Value])
        for name, value in values.items():
            if (file := getattr(value, "file", "")) and not (self.store / file).exists():
                self._unsaved[file] = case, name
        return case.graph.with_values(values)

    def fetch(self, case: Case) -> None:
        """Compute the files of `case` that were not saved when they were recorded."""
        while missing := sorted(case.files() & self._unsaved.keys()):
            origin = self._unsaved[missing[0]][0]
            files = [file for file in missing if self._unsaved[file][0] is origin]
            self.call("record", origin, fetch={self._unsaved.pop(f)[1]: f for f in files})

    def ask(self, case: Case, build: Build, **options: Any) -> Answer:
        return self.ask_all([case], build, local=True, **options)[0]

    def ask_all(
        self, cases: list[Case], build: Build, *, local: bool = False, **options: Any
    ) -> list[Answer]:
        """Compile, run and judge these cases side by side."""
        for case in cases:
            self.fetch(case)
        jobs = [self._job("query", case, build=build, **options) for case in cases]
        run = self._client.run if local or self.executor is None else self._run_elsewhere
        replies = self._wait([self._threads.submit(run, job) for job in jobs])
        self.queries += len(jobs)
        return [self._answer(reply) for reply in replies]

    def run_script(self, path: Path, case: Case, limits: dict[str, float]) -> Answer:
        """Run a `repro.py` as a user would: in a new interpreter, on a stock build."""
        job = replace(self._job("script", case, path=str(path.resolve())), limits=limits)
        reply = self._run_here(job)
        self.queries += 1
        if "stage" not in reply.events:
            return Answer(invalid=f"it does not start: {_last_line(reply)}", stage="start")
        return self._answer(reply)

    def call(self, task: Task, case: Case, **options: Any) -> Any:
        reply = self._run_here(self._job(task, case, **options))
        self._check(reply)
        if reply.death and task == "load":
            raise InputError(f"loading the program ends in {reply.death}")
        if reply.death and task != "record":
            raise MinifierError(f"the {task} step ended in {reply.death}: {_last_line(reply)}")
        return reply.events.get("result")

    def _job(self, task: Task, case: Case, **options: Any) -> Job:
        # A job needs no values but those of its own inputs, unless it records.
        if case.graph is not None and task == "query":
            names = case.graph.free_names()
            values = {name: case.graph.values[name] for name in names if name in case.graph.values}
            case = case.with_graph(replace(case.graph, values=values))
        store = str(self.store)
        return Job(
            task,
            case,
            store,
            self.limits,
            self.memory,
            self.forks,
            accuracy=self.accuracy,
            **options,
        )

    def _run_here(self, job: Job) -> Reply:
        return self._wait([self._threads.submit(self._client.run, job)])[0]

    def _wait(self, futures: list[Future[Reply]]) -> list[Reply]:
        left = self.deadline - time.monotonic()
        if wait(futures, None if left == float("inf") else max(left, 0)).not_done:
            # Threads may still wait on the old pool for work that no one wants.
            self._threads.shutdown(wait=False, cancel_futures=True)
            self._threads = ThreadPoolExecutor(self.jobs)
            self._client.interrupt()
            raise BudgetSpentError
        return [future.result() for future in futures]

    def _run_elsewhere(self, job: Job) -> Reply:
        assert self.executor is not None
        losses = 0
        while True:
            try:
                reply = self.executor.submit(fork_client.run_as_guest, job).result()
            except Exception as error:  # each kind of executor has its own word for a lost worker
                if not self._client.alive:
                    raise
                if (losses := losses + 1) == WORKER_LOSSES:
                    self.note(f"queries ran on this machine, since the executor failed: {error!r}")
                    return self._client.run(replace(job, uploads={}))
                continue
            if isinstance(reply, Reply):
                return reply
            uploads = {name: (self.store / name).read_bytes() for name in reply}
            job = replace(job, uploads=job.uploads | uploads)

    def _check(self, reply: Reply) -> None:
        if "bad_input" in reply.events:
            raise InputError(reply.events["bad_input"])
        if "error" in reply.events:
            raise MinifierError(reply.events["error"])
        if "note" in reply.events:
            self.note(reply.events["note"])

    def _answer(self, reply: Reply) -> Answer:
        self._check(reply)
        stage, report = reply.events.get("stage", ""), reply.events.get("result")
        calls = re.findall(rf"^{CALL_MARK}(\S+)\n", reply.log, re.MULTILINE)
        log = re.sub(rf"(?m)^{CALL_MARK}\S+\n", "", reply.log)
        if reply.death and stage in ("", "export", "eager"):
            return Answer(invalid=reply.death, stage=stage)
        if reply.timed_out:
            failure = Failure("timeout", stage, "", reply.death, log)
        elif reply.death:
            failure = from_death(reply.death, stage, log)
        elif report is None:
            return Answer()
        elif report["kind"] == "invalid":
            return Answer(invalid=report["message"], stage=stage)
        else:
            failure = from_report(report, log)

        origins: dict[str, list[str]] = reply.events.get("origins", {})
        if failure.stage == "run":
            return Answer(failure, origins=origins.get(calls[-1], []) if calls else [])
        named = re.search(r"In .*?\b(cpp_fused\w+)", failure.details)
        guilty = [key for key in origins if named and key.startswith(named[1] + ":")]
        return Answer(failure, origins=origins[guilty[0]] if guilty else [])


def link_or_copy(source: Path, destination: Path) -> None:
    try:
        if source.is_symlink():  # it may be the user's file, which they may write to
            raise OSError
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)


def _last_line(reply: Reply) -> str:
    return (reply.log.strip().splitlines() or [reply.death])[-1]
