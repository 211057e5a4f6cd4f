"""What is asked of a child process, and what comes back."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from .case import Case

Build = Literal["light", "stock"]
Task = Literal["check", "load", "record", "query", "finish", "inputs", "fallbacks", "script"]

JOB_FILE, EVENTS_FILE, LOG_FILE = "job.json", "events.jsonl", "log.txt"
# A traced build logs this, and a kernel's name, before each call.
CALL_MARK = "aoti-minifier calls "


class Job(Struct, frozen=True):
    task: Task
    case: Case
    store: str  # the folder with the case's files; it also names the session
    limits: dict[str, float]  # seconds for each stage; "" is for all others
    memory: int  # bytes
    forks: bool = True  # False if the device needs a new interpreter for each job
    build: Build = "stock"
    until: str = ""  # stop once this stage is passed
    trace: bool = False  # find out which nodes each kernel comes from
    accuracy: bool = True
    guess: bool = False  # the verdict only guides the search, so one rounded run will do
    path: str = ""  # the file to run, or to write
    tidy: bool = True  # drop the checks that export adds from the file that is written
    fetch: dict[str, str] | None = None  # record only these values, in these files
    uploads: dict[str, bytes] = {}  # the case's files, for a machine that cannot see the store


class Reply(Struct):
    events: dict[str, Any]  # the last of each that the child told: stage, result, note, error...
    log: str
    death: str = ""  # why the child ended without a result
    timed_out: bool = False
