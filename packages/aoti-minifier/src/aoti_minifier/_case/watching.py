"""What the processes of a watched program are asked to do, and what they report."""

from __future__ import annotations

import os
from collections.abc import Iterable
from itertools import takewhile
from typing import Literal

from msgspec import Struct, field

from .failure import Kind
from .records import Record

RUN_VARIABLE, OPTIONS_FILE, WORKAROUND_FILE = "AOTI_MINIFIER_RUN", "options", "workaround.py"
REPRO_ONLY, MINIFY, SAVE_FIRST, ACCURACY = LEVELS = (1, 2, 3, 4)
# Once a program has shown a fault, a few more calls are enough to meet its other graphs.
CALLS_AFTER_FAULT = 16
TRACED_CALLS = 20  # how many of each function are compared for Dynamo's tracing


class Place(Struct, frozen=True):
    """A function of the user's."""

    file: str
    function: str  # its qualified name
    line: int = 0

    def __str__(self) -> str:
        name = self.file.rpartition("/")[2]
        return f"{self.function} ({name}:{self.line})" if name else self.function


def shared_place(stacks: Iterable[list[Place]]) -> Place | None:
    """The innermost function that all these stacks go through."""
    levels = takewhile(lambda level: len(set(level)) == 1, zip(*stacks, strict=False))
    return next(reversed([level[0] for level in levels]), None)


class Spot(Struct, frozen=True):
    """One call of one compiled graph or package, by which another run finds it again."""

    place: Place
    number: int  # of the graph, among those of its place
    call: int  # counted from 1; 0 is the compile


class Watch(Struct, frozen=True, kw_only=True):
    # "graphs" checks compiled code. The other two record the calls of compiled functions, which
    # run in eager mode or as Dynamo traced them.
    mode: Literal["graphs", "eager", "traced"] = "graphs"
    level: int = ACCURACY
    cases: str = ""  # the folder in which cases are saved, if any are
    diagnosing: bool = False  # print nothing, mark every call for a crash, and time the graphs
    max_calls: int = 0  # ask to be stopped once a graph has been called this often
    timeout: float = 0  # the seconds after which a marked compile or call counts as hanging
    parent: int = field(default_factory=os.getpid)
    save_before: list[Spot] = []  # where an earlier run died
    save_call: str = ""  # the key of a recorded call to save, with those before it


class Fault(Struct, frozen=True, kw_only=True):
    """A difference from eager mode, as the running program met it."""

    spot: Spot
    kind: Kind
    message: str
    compiler: str  # aoti, export, dynamo, or the name of a backend
    fullgraph: bool = False
    root: Place | None = None  # the function whose frame was compiled, if that is not the spot's
    cases: list[str] = []  # folders, the most faithful first
    unsaved: str = ""  # why there is no case
    # For the `source` of each node of a case, the functions that it lies in, outermost first.
    stacks: dict[str, list[Place]] = {}
    ops: list[str] = []  # of a function that Dynamo traced wrongly


class Timing(Struct, frozen=True):
    """The seconds of one call."""

    eager: float
    compiled: float
    busy: bool  # other processes took cores that it needed


class Checked(Struct):
    """What was checked of one graph or package."""

    place: Place
    compiler: str
    calls: int = 0
    checked: int = 0
    gradients: bool = False
    random: bool = False  # it was checked with fixed draws in place of random operators
    rounding: str = ""  # a result that is past the tolerance, but within what rounding can do
    timing: Timing | None = None


class Log(Struct):
    """All that one process has to report. It is written again with each change."""

    graphs: list[Checked] = []
    faults: list[Fault] = []
    gaps: list[str] = []  # what could not be checked, and why
    functions: int = 0  # how many were given to torch.compile


class RecordedCall(Struct, frozen=True):
    key: str  # the same in two runs if the function, its inputs and its state are
    place: Place
    results: Record
    ops: list[str] = []
    coarse: bool = False  # it computes in half precision
