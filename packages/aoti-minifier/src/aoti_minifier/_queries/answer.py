"""What the reply to a query says about the compiler."""

from __future__ import annotations

import re

import msgspec
from msgspec import Struct

from .._case.environment import environment_fault
from .._case.failure import Failure, Mismatch, Report, Unsure, from_death, from_report
from .._case.job import CALL_MARK, Reply
from .._errors import InputError, MachineError


class Answer(Struct, frozen=True):
    failure: Failure | None = None
    invalid: str = ""  # why the case is no test of the compiler: export or eager fails
    stage: str = ""
    # Stack traces of the nodes in the kernel that failed, if the query was traced.
    origins: list[str] = []
    mismatches: list[Mismatch] = []  # the wrong results of an accuracy failure
    unsure: Unsure | None = None

    @property
    def passes(self) -> bool:
        checked = self.unsure is None or self.unsure.explained
        return checked and self.failure is None and not self.invalid

    def require_valid(self) -> Answer:
        """For a case that the user gave, an invalid answer is bad input."""
        if self.invalid:
            if self.stage == "compare":
                raise InputError(f"the results cannot be compared: {self.invalid}")
            when = "in eager too" if self.stage == "eager" else "before it is compiled"
            raise InputError(f"the program fails {when}: {self.invalid}")
        return self


def read_answer(reply: Reply) -> Answer:
    """Raises `MachineError` for what says nothing about the compiler."""
    stage, report = reply.stage, msgspec.convert(reply.result, Report | None)
    log = re.sub(rf"(?m)^{CALL_MARK}\S+\n", "", reply.log)
    if reply.death and stage in ("", "export", "eager", "trace"):
        return Answer(invalid=reply.death, stage=stage)
    if reply.death and stage == "operators":
        differences = msgspec.convert(reply.provisional, Report).mismatches
        reason = f"testing the operators on identical inputs ended in: {reply.death}"
        return Answer(unsure=Unsure(differences, explained=False, reason=reason))
    if stage == "compare" and (reply.timed_out or reply.over_memory):
        # The compiled program has finished. What takes the time and the memory is float64.
        remedy = f"raise --{'timeout' if reply.timed_out else 'memory'}, or pass --no-accuracy"
        return Answer(invalid=f"{reply.death}; {remedy}", stage=stage)
    if reply.timed_out:
        failure = Failure("timeout", stage, "", reply.death, log)
    elif reply.death:
        failure = from_death(reply.death, stage, log)
    elif report is None:
        return Answer()
    elif report.kind == "environment":
        raise MachineError(report.message)
    elif report.kind == "invalid":
        return Answer(invalid=report.message, stage=stage)
    elif report.kind in ("explained", "inconclusive"):
        return Answer(unsure=Unsure(report.mismatches, report.kind == "explained", report.message))
    else:
        failure = from_report(report, log)
        # The message may come from the log, which the harness does not see.
        if fault := environment_fault(failure.message, memory=stage != "run"):
            raise MachineError(fault)
    mismatches = report.mismatches if report else []
    return Answer(failure, origins=_origins(failure, reply), mismatches=mismatches)


def _origins(failure: Failure, reply: Reply) -> list[str]:
    """The stack traces of the kernel that was called last, or that the C++ compiler names."""
    if failure.stage == "run":
        calls = re.findall(rf"^{CALL_MARK}(\S+)\n", reply.log, re.MULTILINE)
        return reply.origins.get(calls[-1], []) if calls else []
    named = re.search(r"In .*?\b(cpp_fused\w+)", failure.details)
    kernels = [key for key in reply.origins if named and key.startswith(named[1] + ":")]
    return reply.origins[kernels[0]] if kernels else []
