"""Try each candidate in a process of its own, within a budget, and choose."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

from msgspec.structs import replace

from .._common.text import did_you_mean, search_words, signal_name
from .._format import storage, words
from .._format.storage import TraceError
from .candidates import COMPILE, Offer, for_script, offers
from .result import EAGER, Candidate, LineTimes, Reply, Request, Tuning, Workload

LOGS, TRACE = "logs", "trace"
# A smaller gain is not worth a compiler, and would not survive another machine.
_LEAST_GAIN = 1.03
_MOST_GAIN_OF_A_VARIANT = 1.25


@dataclass(frozen=True)
class Settings:
    budget: float
    own: Mapping[str, str] = field(default_factory=dict)
    only: str | None = None
    precision: bool = False
    max_memory_mb: float | None = None

    def __post_init__(self) -> None:
        for name in ("budget", "max_memory_mb"):
            value = getattr(self, name)
            if not ((value is None and name != "budget") or (_is_number(value) and value > 0)):
                raise TraceError(f"{name} must be a number above 0, not {value!r}")
        for name, code in self.own.items():
            if name == EAGER or not isinstance(code, str):
                raise TraceError(f"the candidate {name!r} needs code as text, and not eager's name")
            try:
                compile(code, name, "exec")
            except (SyntaxError, ValueError) as error:
                raise TraceError(f"the candidate {name!r} is not Python: {error}") from None


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and value < float("inf")


class Race:
    def __init__(
        self, job: Path, settings: Settings, deadline: float, say: Callable[[str], None]
    ) -> None:
        """Logs and the winner's trace are written beside `job`."""
        self._job, self._settings, self._deadline, self._say = job, settings, deadline, say
        self._found: dict[str, Candidate] = {}
        self._offers: dict[str, Offer] = {}
        self._unchecked: set[str] = set()
        self._seconds: dict[str, float] = {}
        self._runs = 0

    def run(self, work: Workload) -> Tuning:
        settings = self._settings
        offered, notes = offers(
            work, settings.own, settings.precision, bool(settings.max_memory_mb)
        )
        chosen = self._selected(offered)
        self._offers = {offer.name: offer for offer in (Offer(EAGER, ""), *chosen)}
        self._try(self._offers[EAGER], is_last=True)
        if (eager := self._found[EAGER]).correct is not True:
            raise TraceError(f"{work.model} cannot be tuned; in eager mode, {eager.problem}")
        lines: Sequence[LineTimes] = ()
        try:
            for offer in chosen:
                self._try(offer, is_last=offer is chosen[-1] and not self._unchecked)
            while (best := self._best()).name in self._unchecked:
                self._check_draws(best)
            if best.name != EAGER:
                lines = self._lines(best, notes)
        except KeyboardInterrupt:
            notes.append("The race was interrupted.")
        for name, offer in self._offers.items():
            skipped = Candidate(name=name, code=offer.code, problem="not tried: interrupted")
            self._found.setdefault(name, skipped)
        best = self._best(checked=True)
        if best.problem:
            notes.append("No candidate stays within the limit on memory, and neither does eager.")
        ranked = sorted(self._found.values(), key=lambda c: (bool(c.problem), -(c.speedup or 0)))
        share, speedup = work.share, best.speedup or 1
        return Tuning(
            best=best.name,
            code=for_script(best.code, work),
            script_speedup=None if share is None else 1 / (1 - share + share / speedup),
            workload=work,
            candidates=tuple(replace(c, code=for_script(c.code, work)) for c in ranked),
            lines=tuple(lines),
            notes=(*work.notes, *notes),
        )

    def _selected(self, offered: list[Offer]) -> list[Offer]:
        wanted, own = search_words(self._settings.only), self._settings.own
        chosen = [o for o in offered if o.name in own or any(w in o.name.lower() for w in wanted)]
        if not chosen and wanted != [EAGER]:
            names = [offer.name for offer in offered]
            close = did_you_mean(wanted[0], names) or f"; there are: {'; '.join(names)}"
            raise TraceError(f"no candidate for this model matches {self._settings.only!r}{close}")
        return chosen

    def _try(self, offer: Offer, is_last: bool) -> None:
        share, start = 1 if is_last else 0.5, monotonic()  # A hang must leave time for the others.
        if reason := self._reason_to_skip(offer, (self._deadline - start) * share):
            found = Candidate(name=offer.name, code=offer.code, problem=f"not tried: {reason}")
        else:
            self._say(f"Trying {offer.name} ({len(self._found) + 1} of {len(self._offers)})")
            reply = self._ask("time", offer, share, to_beat=self._best().speedup or 1)
            self._seconds[offer.name] = monotonic() - start
            found, limit = reply.candidate, (self._settings.max_memory_mb or 0) * 1e6
            if limit and not found.problem and not (found.peak_bytes or limit + 1) <= limit:
                size = words.size(found.peak_bytes) if found.peak_bytes else "unknown"
                found = replace(
                    found, problem=f"its peak is {size}; the limit is {words.size(limit)}"
                )
            found = _on_eagers_scale(found, self._found.get(EAGER))
            if reply.is_random:
                self._unchecked.add(offer.name)
            self._say(f"  {found.problem or f'{found.speedup:.2f}x'}")
        self._found[offer.name] = found

    def _reason_to_skip(self, offer: Offer, seconds: float) -> str | None:
        took = self._seconds.get(COMPILE, 0)
        # A relative finds some of its kernels in the cache.
        if offer.is_whole_compile and took / 2 > max(seconds, 0):
            return f"{COMPILE} took {took:.0f} s, so this needs a larger budget"
        if self._settings.only:
            return None
        relative = self._found.get(offer.only_after or "")
        if relative and (relative.speedup or 0) < 1:
            how = "was no faster than eager" if relative.speedup else "could not be timed"
            return f"{relative.name} {how}"
        relative, leader = self._found.get(offer.variant_of or ""), self._best(checked=True)
        within_reach = (leader.speedup or 0) / _MOST_GAIN_OF_A_VARIANT
        # One that gains nothing may have run eagerly, past the limit on recompiles.
        if relative and _LEAST_GAIN <= (relative.speedup or 0) < within_reach:
            return f"{relative.name} is far behind {leader.name}"
        return None

    def _check_draws(self, timed: Candidate) -> None:
        """It takes a second compile, so it is done only for the one that would win."""
        self._say(f"Checking {timed.name} with eager's random numbers")
        checked = self._ask("check draws", self._offers[timed.name], 1).candidate
        self._found[timed.name] = replace(timed, correct=checked.correct, problem=checked.problem)
        self._unchecked.remove(timed.name)

    def _lines(self, best: Candidate, notes: list[str]) -> Sequence[LineTimes]:
        self._say(f"Timing {best.name} by source line")
        trace = str(self._job.with_name(TRACE))
        reply = self._ask("lines", self._offers[best.name], 1, trace=trace)
        if not reply.lines:
            why = reply.candidate.problem or "it has no kernels of Inductor's"
            notes.append(f"{best.name} has no times by line: {why}.")
        return reply.lines

    def _best(self, checked: bool = False) -> Candidate:
        """Of those that may be the fastest, the one that starts soonest."""
        fit = [c for c in self._found.values() if not c.problem and (c.correct or not checked)]
        eager = self._found.get(EAGER) or Candidate(name=EAGER, code="")
        if not eager.problem:
            fit = [c for c in fit if _lowest(c) > 1 and (c.speedup or 0) >= _LEAST_GAIN]
        if not fit:
            return eager
        fastest = max(fit, key=lambda c: c.speedup or 0)
        level = max(_lowest(fastest), (fastest.speedup or 0) / _LEAST_GAIN)
        tied = [c for c in fit if (c.speedup or 0) >= level]
        return min(tied, key=lambda c: c.first_calls_us or 0)

    def _ask(self, action: Any, offer: Offer, share: float, **details: Any) -> Reply:
        """`share` is the part of the remaining budget that it may use."""

        def lost(problem: str) -> Reply:
            return Reply(candidate=Candidate(name=offer.name, code=offer.code, problem=problem))

        if (seconds := (self._deadline - monotonic()) * share) < 1:
            what = {"time": "not tried: ", "check draws": "not checked: "}.get(action, "")
            return lost(f"{what}the budget was spent")
        self._runs += 1
        request, reply = (self._job.with_name(f"{n}-{self._runs}") for n in ("request", "reply"))
        storage.write(
            request,
            Request(
                action=action,
                job=str(self._job),
                name=offer.name,
                code=offer.code,
                lower_precision=offer.lower_precision,
                **details,
            ),
        )
        slug = re.sub(r"\W+", "-", f"{offer.name} {action}", flags=re.ASCII)[:60]
        log = self._job.with_name(LOGS) / f"{self._runs}-{slug}.txt"
        log.parent.mkdir(exist_ok=True)
        with log.open("wb") as output:
            # -P keeps a file in the working directory from hiding a module.
            arguments = ["-P", "-m", f"{__package__}.child.trial", str(request), str(reply)]
            exit_code = run_limited(arguments, seconds, stdout=output, stderr=output)
        if reply.exists():
            return storage.read(reply, Reply)
        if exit_code is None:
            return lost(f"stopped after {seconds:.0f} s: it hangs, or needs a larger budget")
        how = signal_name(-exit_code) if exit_code < 0 else f"exit code {exit_code}"
        return lost(f"crashed ({how}); see {LOGS}/{log.name}")


def _on_eagers_scale(found: Candidate, eager: Candidate | None) -> Candidate:
    """Each process meets another load, so only its ratios to eager can be compared."""
    if not (eager and eager.call_us and found.call_us and found.p99_us and found.speedup):
        return found
    call_us = eager.call_us / found.speedup
    scale = call_us / found.call_us
    first = found.first_calls_us and found.first_calls_us * scale
    return replace(found, call_us=call_us, p99_us=found.p99_us * scale, first_calls_us=first)


def _lowest(candidate: Candidate) -> float:
    return candidate.speedup_range[0] if candidate.speedup_range else candidate.speedup or 0


def run_limited(arguments: list[str], seconds: float, **options: Any) -> int | None:
    """The exit code of `python ARGUMENTS`, or None if it took too long. Ends its children too."""
    child = subprocess.Popen([sys.executable, *arguments], start_new_session=True, **options)
    try:
        return child.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
