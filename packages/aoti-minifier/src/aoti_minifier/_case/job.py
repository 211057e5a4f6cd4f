"""What is asked of a child process, and what comes back."""

from __future__ import annotations

from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct

from .case import Case
from .graph import Graph

Task = Literal[
    "check", "load", "record", "query", "finish", "inputs", "fallbacks", "passes", "script"
]

JOB_FILE, EVENTS_FILE, LOG_FILE = "job.json", "events.jsonl", "log.txt"
# A traced build logs this, and a kernel's name, before each call.
CALL_MARK = "aoti-minifier calls "


class Build(StrEnum):
    """How AOTInductor's C++ is compiled. The values are stored in `case.json`."""

    FAST = "light"
    STANDARD = "stock"


class Job(Struct, frozen=True):
    task: Task
    case: Case
    store: str  # the folder with the case's files; it also names the session
    limits: dict[str, float]  # seconds for each stage; "" is for all others
    memory: int  # bytes
    forks: bool = True  # False if the device needs a new interpreter for each job
    build: Build = Build.STANDARD
    until: str = ""  # stop once this stage is passed
    trace: bool = False  # find out which nodes each kernel comes from
    accuracy: bool = True
    follows_run: bool = False  # see `QueryRunner`
    guess: bool = False  # the verdict only guides the search, so one rounded run is enough
    isolate: bool = True  # judge operators on identical inputs if the verdict is unsure
    path: str = ""  # the file to run, or to write
    drop_checks: bool = True  # drop the checks that export adds from the file that is written
    fetch: dict[str, str] | None = None  # record only these values, in these files
    uploads: dict[str, bytes] = {}  # the case's files, for a machine that cannot see the store


class Reply(Struct, frozen=True):
    """How a job ended.

    A child appends lines of JSON to its events file, and each line sets some of the first group of
    fields. The harness in every released folder writes `stage` and `result`, so those names stay.
    """

    stage: str = ""
    result: Any = None  # its type depends on the task, and `QueryRunner` decodes it
    provisional: Any = None  # the report that holds if the test of the operators never ends
    origins: dict[str, list[str]] = {}  # for each kernel, the stack traces of its nodes
    note: str = ""
    threads: int = 0  # how many the child computes on
    bad_input: str = ""
    machine_fault: str = ""
    error: str = ""  # the traceback of an internal error

    finished: bool = False  # whether the child reported a result
    log: str = ""
    death: str = ""  # why the child ended without a result
    timed_out: bool = False
    over_memory: bool = False


class FinalProgram(Struct, frozen=True):
    """The result of the task `finish`."""

    graph: Graph | None  # written with torch's public functions where that is possible
    ops: list[str]
    dropped_checks: bool
    versions: dict[str, str]


class Input(Struct, frozen=True, omit_defaults=True):
    """An item of the result of the task `inputs`: a plain `value`, or else a tensor."""

    name: str
    value: str | None = None
    dtype: str | None = None
    shape: list[int] | None = None
    dynamic: list[int] | None = None
    stride: list[int] | None = None
    device: str | None = None
