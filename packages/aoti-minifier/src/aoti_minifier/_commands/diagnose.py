"""`diagnose`: runs a program under the checks, and takes each finding to a verified workaround."""

from __future__ import annotations

import hashlib
import math
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from .._case.diagnosis import DIAGNOSIS_FILE, DIAGNOSIS_FORMAT, Diagnosis, Finding
from .._case.failure import Kind, signature
from .._case.limits import read_json
from .._case.records import difference
from .._case.watching import (
    CALLS_AFTER_FAULT,
    TRACED_CALLS,
    Checked,
    Fault,
    Place,
    RecordedCall,
    Spot,
    Watch,
)
from .._common.files import write_atomic
from .._common.text import counted, signal_name
from .._common.torch_version import check_torch
from .._errors import BudgetSpentError, InputError, MachineError
from .._output.folder import REPRO, claimed_folder
from .._output.progress import Progress
from .._queries.fork_client import OUTSIDE_CAUSES
from .._queries.program import Run, run_until_enough
from .._search import stages
from .._search.remedies import Remedy
from .fix import Fix

MAX_CALLS, MOST_FINDINGS = 300, 5
CASES, OUTPUT = "cases", "runs"


def diagnose(
    command: list[str],
    out: Path,
    *,
    budget: float | None,
    max_calls: int,
    timeout: float,
    force: bool,
) -> Diagnosis:
    """`command` holds the arguments of `python`."""
    for name, number in {
        "budget": budget,
        "number of calls": max_calls,
        "timeout": timeout,
    }.items():
        if number is not None and not number > 0:
            raise InputError(f"the {name} must be above 0, not {number}")
    check_torch("aoti-minifier")
    with claimed_folder(out, ours=_is_ours):
        state = _earlier(out, command, max_calls, force)
        if state.status != "finished":
            deadline = time.monotonic() + (budget or math.inf)
            _Diagnoser(state, out.resolve(), max_calls, deadline, timeout).run()
        return state


def _is_ours(folder: Path) -> bool:
    """The name alone does not tell, and `--force` removes folders with common names."""
    try:
        found = msgspec.json.decode(read_json(folder / DIAGNOSIS_FILE), type=dict)
    except (OSError, ValueError, msgspec.DecodeError):
        return False
    return {"format", "command"} <= found.keys()


def _earlier(out: Path, command: list[str], max_calls: int, force: bool) -> Diagnosis:
    script = Path(command[0]).read_bytes() if Path(command[0]).is_file() else b""
    fingerprint = hashlib.sha256(repr((command, max_calls)).encode() + script).hexdigest()
    if (out / DIAGNOSIS_FILE).exists() and not force:
        try:
            state = msgspec.json.decode(read_json(out / DIAGNOSIS_FILE), type=Diagnosis)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InputError(
                f"{out / DIAGNOSIS_FILE} is damaged ({error}); --force starts again"
            ) from error
        if state.format > DIAGNOSIS_FORMAT:
            raise InputError(f"{out} has format {state.format}, which needs a newer aoti-minifier")
        if state.fingerprint != fingerprint:
            raise InputError(f"{out} holds the diagnosis of another program; --force replaces it")
        # The script's text does not tell whether its modules or data have changed since a pass.
        if state.runs != "none" and (state.findings or state.status != "finished"):
            return state
    for path in [out / CASES, out / OUTPUT, *out.glob("finding-[0-9]*")]:
        shutil.rmtree(path, ignore_errors=True)
    return Diagnosis(command=command, fingerprint=fingerprint)


class _Diagnoser:
    def __init__(
        self, state: Diagnosis, out: Path, max_calls: int, deadline: float, timeout: float
    ) -> None:
        self.state, self.out, self.max_calls = state, out, max_calls
        self.deadline, self.timeout = deadline, timeout
        self.progress = Progress(shown=True)
        self._eager: Run | None = None

    def run(self) -> None:
        state = self.state
        state.status, state.machine_fault = "unfinished", ""
        self.save()
        try:
            if state.runs == "none":
                self.check_graphs()
                state.runs = "graphs"
                self.save()
            if state.runs == "graphs":
                self.check_tracing()
                state.runs = "all"
                self.save()
            for number, finding in enumerate(state.findings, 1):  # a fix can uncover another
                if number > MOST_FINDINGS:
                    note = f"only the first {MOST_FINDINGS} findings are minified and worked around"
                    finding.notes += [note] * (note not in finding.notes)
                elif finding.done != "finished":
                    self.progress.say(f"finding {number}, in {finding.function}: {finding.message}")
                    Fix(
                        finding,
                        script=Path(state.command[0]),
                        out=self.out,
                        folder=self.out / f"finding-{number}",
                        progress=self.progress,
                        deadline=self.deadline,
                        timeout=self.timeout,
                        verify=self.verify,
                        save=self.save,
                    ).run()
                    self.save()
            state.status = "finished"
        except BudgetSpentError:
            state.status = "budget_spent"
        except MachineError as error:
            state.machine_fault = str(error)
        self.save()

    def save(self) -> None:
        text = msgspec.json.format(msgspec.json.encode(self.state))
        write_atomic(self.out / DIAGNOSIS_FILE, text + b"\n")

    def watch(self, **options: Any) -> Watch:
        return Watch(diagnosing=True, cases=str(self.out / CASES), timeout=self.timeout, **options)

    def again(self, name: str, workaround: str = "", **options: Any) -> Run:
        """Run the program once more, for not much longer than it first took."""
        left, limit = self.deadline - time.monotonic(), 120 + 10 * self.state.seconds
        watch = self.watch(**options)
        (self.out / OUTPUT).mkdir(exist_ok=True)
        output = self.out / OUTPUT / f"{name}.txt"
        with self.progress.live(lambda: "running the program again"):
            run = run_until_enough(self.state.command, watch, min(left, limit), output, workaround)
        if run.timed_out and left < limit:
            raise BudgetSpentError
        _refuse_outside_end(run)
        return run

    def check_graphs(self) -> None:
        """The one run whose output the user sees."""
        state = self.state
        watch = self.watch(max_calls=self.max_calls)
        # The other half of a budget is for the findings.
        run = run_until_enough(state.command, watch, (self.deadline - time.monotonic()) / 2, None)
        state.checked, state.not_checked = run.graphs, run.gaps
        state.checked_calls = sum(graph.checked for graph in run.graphs)
        state.exit_code, state.seconds, state.functions = run.exit_code, run.seconds, run.functions
        if run.timed_out and not (state.checked_calls or run.faults):
            state.not_checked += [
                f"{spot.place}, which was not yet compiled" for spot in run.died_in
            ]
            raise BudgetSpentError
        if run.exit_code is None and not run.hung:
            calls = counted(max(graph.calls for graph in run.graphs), "call")
            reason = "half of the budget was spent" if run.timed_out else "that is enough"
            state.not_checked.append(
                f"what follows {calls} of a graph: the program was stopped, since {reason}"
            )
        # A script may try one way to export, and go on with another.
        self.add(
            [
                f
                for f in run.faults
                if run.exit_code or (f.compiler, f.kind) != ("export", "compile")
            ]
        )
        _refuse_outside_end(run)
        if run.died_in and (run.exit_code or run.hung):
            self._save_death(run)

    def _save_death(self, run: Run) -> None:
        death = signal_name(-code) if (code := run.exit_code or 0) < 0 else "a crash"
        self.progress.say("the program ended in compiled code; running it again to save that")
        kind: Kind = "timeout" if run.hung else "crash"
        message = f"no end after {self.timeout:g} s" if run.hung else f"the process dies of {death}"
        saved = [
            f for f in self.again("crash", save_before=run.died_in).faults if f.kind == "crash"
        ]
        self.add([replace(fault, kind=kind, message=message) for fault in saved])
        if not saved:
            place = run.died_in[0].place
            self.state.not_checked.append(f"{place}, where the first run ended: {message}")

    def check_tracing(self) -> None:
        """Compare a run in eager mode with one in which Dynamo traces, but nothing is compiled."""
        state = self.state
        if not state.functions:
            self._explain_exit(state.exit_code)
            return
        self.progress.say("running the program in eager mode and as Dynamo traces it")
        eager, traced = self.eager(), self.recorded("traced")
        state.fails_in_eager = bool(eager.exit_code)
        state.traced_calls, wrong = _compared(eager.calls, traced.calls)
        if state.traced_calls < len(traced.calls) and not wrong:
            state.not_checked.append(
                f"Dynamo's tracing in {counted(len(traced.calls) - state.traced_calls, 'call')}, "
                "whose inputs or state were not the same in the two runs"
            )
        for name, run in {"eager": eager, "traced": traced}.items():
            failed = run.exit_code and not state.exit_code and not wrong
            if failed or run.timed_out or (state.checked_calls and not run.calls):
                state.not_checked.append(
                    f"Dynamo's tracing, or some of it: a later run of the program ended early, "
                    f"as {OUTPUT}/{name}.txt shows"
                )
                break
        if wrong:
            self._confirm_tracing(eager, *wrong)
        self._explain_exit(state.exit_code)

    def recorded(self, mode: str, workaround: str = "", save_call: str = "") -> Run:
        """A run that records the first calls of each function, also of one that comes late."""
        calls, most = _calls(self.state.checked), TRACED_CALLS
        if len(calls) > 1:
            most = max(most, *calls.values())
        most = min(most, self.max_calls)
        return self.again(mode, workaround, mode=mode, max_calls=most, save_call=save_call)

    def eager(self) -> Run:
        self._eager = self._eager or self.recorded("eager")
        return self._eager

    def _confirm_tracing(self, eager: Run, call: RecordedCall, message: str) -> None:
        second = self.recorded("eager", save_call=call.key)
        same = [other for other in second.calls if other.key == call.key]
        if not same or _compared(eager.calls, same)[1]:
            self.state.not_checked.append(
                f"Dynamo's tracing of {call.place}, whose results vary in eager mode too"
            )
            return
        saved = second.faults[0]
        kind = "compile" if call.results.error else "accuracy"
        self.add([replace(saved, kind=kind, message=message, ops=call.ops)])  # type: ignore[arg-type]

    def _explain_exit(self, code: int | None) -> None:
        state = self.state
        if code and (state.fails_in_eager or not state.findings):
            ending = f"ends with code {code}" if code > 0 else f"dies of {signal_name(-code)}"
            cause = (
                "and fails in eager mode too"
                if state.fails_in_eager
                else "for a cause that was not found"
            )
            state.not_checked.append(f"the rest of the program, which {ending}, {cause}")

    def add(self, faults: Sequence[Fault], behind: str = "") -> None:
        for fault in faults:
            if _identity(fault) in [_identity(finding.fault) for finding in self.state.findings]:
                continue  # from another rank
            cases = [str(Path(case).relative_to(self.out)) for case in fault.cases]
            fault = replace(fault, cases=cases)
            finding = Finding(
                kind=fault.kind, function=str(fault.spot.place), message=fault.message, fault=fault
            )
            if fault.compiler in ("dynamo", "export"):
                finding.stage = stages.DYNAMO if fault.compiler == "dynamo" else stages.EXPORT
                self._take_function(finding)
            finding.behind = behind
            # A graph that was traced wrongly may show other faults, so that finding comes first.
            position = 0 if fault.compiler == "dynamo" else len(self.state.findings)
            self.state.findings.insert(position, finding)

    def _take_function(self, finding: Finding) -> None:
        """A function and its inputs are the repro as they are."""
        fault = finding.fault
        if not fault.cases:
            finding.notes.append(f"there is no repro, since {fault.unsaved}")
            return
        repro = self.out / fault.cases[0] / REPRO
        finding.repro, finding.ops = str(repro.relative_to(self.out)), fault.ops
        with suppress(subprocess.TimeoutExpired):
            done = subprocess.run(
                [sys.executable, "-B", repro], capture_output=True, timeout=self.timeout
            )
            said = done.stdout.decode(errors="replace").partition("differs from eager: ")[2]
            # The first word names the value or the error. Another one is another failure.
            if said.split()[:1] == fault.message.split()[:1]:
                return
        finding.notes.append("the repro does not fail alone: the fault needs more of the program")

    def verify(self, finding: Finding, remedy: Remedy, code: str) -> bool:
        """Run the program with this workaround, under the checks that found the fault."""
        state, fault = self.state, finding.fault
        if fault.compiler == "dynamo":
            eager, traced = self.eager().calls, self.recorded("traced", code).calls
            own = [call for call in traced if call.place == fault.spot.place]
            if _compared(eager, traced)[1] or not (_compared(eager, own)[0] or remedy.uncompiles):
                return False
        # It must come as far as the run that met the fault. Only the first run is on record.
        reached = [self.max_calls] if finding.behind else _calls(state.checked).values()
        most = max([*reached, fault.spot.call + CALLS_AFTER_FAULT])
        run = self.again("workaround", code, max_calls=most)
        known = [_identity(other.fault) for other in state.findings if other is not finding]
        new = [other for other in run.faults if _identity(other) not in known]
        # A program that ended in this fault had not come to those behind it.
        hidden = [other for other in new if _may_hide(fault, other)]
        verified = new == hidden and self._ran_well(run, fault, remedy)
        for other in run.faults:
            for case in () if verified and other in hidden else other.cases:
                shutil.rmtree(case, ignore_errors=True)
        if verified:
            if run.timed_out:
                note = f"with the workaround, the program was stopped after {run.seconds:.0f} s"
                finding.notes.append(note)
            self.add(hidden, behind=code)
            before = _speedup(state.checked, fault.spot)
            finding.speedup = before, 1.0 if remedy.uncompiles else _speedup(run.graphs, fault.spot)
            if any(graph.timing and graph.timing.busy for graph in state.checked + run.graphs):
                finding.notes.append("the machine was busy, so the speeds below may be far off")
        return verified

    def _ran_well(self, run: Run, fault: Fault, remedy: Remedy) -> bool:
        """Whether it was checked as before, and ended as well as its other faults let it."""
        checked = any(graph.checked for graph in run.graphs)
        excused = self.state.exit_code and (run.faults or (self.state.fails_in_eager and checked))
        if run.exit_code and (run.died_in or not excused):
            return False
        if run.hung or set(run.gaps) - set(self.state.not_checked):
            return False
        if remedy.uncompiles:
            # With nothing left to compile, no call counts towards stopping a long program.
            return not (run.timed_out and self.state.exit_code == 0)
        # A remedy can give the faulty graph a new place. A fault of tracing has no graph.
        others = _calls(self.state.checked).keys() - {fault.spot.place}
        own = (g for g in run.graphs if g.place not in others or fault.compiler == "dynamo")
        return any(graph.checked for graph in own) and not run.timed_out


def _refuse_outside_end(run: Run) -> None:
    if (code := run.exit_code or 0) < 0 and code in OUTSIDE_CAUSES:
        name = signal_name(-code)
        raise MachineError(f"the program got {name} from outside, or for lack of a resource")


def _calls(graphs: Sequence[Checked]) -> Counter[Place]:
    """For each function, since the calls of its graphs for several sizes may next go to one."""
    calls: Counter[Place] = Counter()
    for graph in graphs:
        calls[graph.place] += graph.calls
    return calls


def _may_hide(fault: Fault, other: Fault) -> bool:
    moved = signature(other.message) == signature(fault.message)
    return fault.kind != "accuracy" and other.spot.place != fault.spot.place and not moved


def _identity(fault: Fault) -> object:
    return fault.spot.place, fault.kind, fault.compiler


def _compared(
    eager: Sequence[RecordedCall], traced: Sequence[RecordedCall]
) -> tuple[int, tuple[RecordedCall, str] | None]:
    """How many calls could be compared, and the first that differs."""
    expected = {call.key: call.results for call in eager if not call.results.skipped}
    pairs = [(expected[call.key], call) for call in traced if call.key in expected]
    found = ((call, difference(wanted, call.results, call.coarse)) for wanted, call in pairs)
    return len(pairs), next((item for item in found if item[1]), None)


def _speedup(graphs: Sequence[Checked], spot: Spot) -> float | None:
    times = [graph.timing for graph in graphs if graph.timing and graph.place == spot.place]
    return round(sum(t.eager for t in times) / sum(t.compiled for t in times), 2) if times else None
