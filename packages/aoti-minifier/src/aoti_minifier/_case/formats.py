"""The stored formats: `result.json` for people and programs, `case.json` for resuming."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from .._errors import InputError
from .case import Case, Setup
from .failure import Failure, Unsure
from .job import Build
from .limits import read_json

FORMAT = 1
CASE_FILE, RESULT_FILE = "case.json", "result.json"

Status = Literal[
    "minified", "no_failure", "inconclusive", "budget_spent", "unrepeatable", "unfinished"
]


class Result(Struct, frozen=True, kw_only=True):
    """How a search ended. `result.json` holds the same."""

    format: int = FORMAT
    status: Status
    failure: Failure | None
    ops: list[str] = []  # the operators that are left, in order
    original_ops: int = 0
    queries: int = 0
    seconds: float = 0
    # The names of the inputs whose values, strides or dynamic dimensions the fault needs, of
    # those that must be weights, and of the settings.
    needs: dict[str, list[str]] = {}
    other_failures: dict[str, Failure] = {}  # by the folder in which each is saved
    intermittent: bool = False
    notes: list[str] = []
    versions: dict[str, str] = {}
    unsure: Unsure | None = None  # set if no failure was found, but the pass is not clean


class SearchState(Struct, frozen=True):
    """What a search started from and where it stands."""

    fingerprint: str
    original: str  # the path of the case that was given, if it had one
    setup: Setup
    build: Build
    tries: int
    result: Result


class Saved(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    case: Case
    failure: Failure | None = None
    search: SearchState | None = None


class _Version(Struct):
    format: int


def read_saved(folder: Path) -> Saved:
    try:
        content = read_json(folder / CASE_FILE)
        if (found := msgspec.json.decode(content, type=_Version).format) > FORMAT:
            raise InputError(f"{folder} has format {found}, which needs a newer aoti-minifier")
        return msgspec.json.decode(content, type=Saved)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{folder / CASE_FILE} is damaged: {error}") from error
