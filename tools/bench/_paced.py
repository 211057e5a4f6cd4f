"""Compare programs that cannot share a process, on a machine whose speed changes by the second.

Each does one pass of its work for each line on its standard input, and prints its CPU seconds.
All are kept on one core, so passes that run together take turns every few milliseconds, and
meet the same load.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Mapping
from typing import Self

import psutil

_CORE = min(os.sched_getaffinity(0))


class PassError(Exception):
    """The program ended before it had printed the time of a pass."""


class Paced:
    def __init__(self, *command: object, env: Mapping[str, str]) -> None:
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = psutil.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env={**os.environ, **env, "PYTHONUNBUFFERED": "1"},
            text=True,
            preexec_fn=lambda: os.sched_setaffinity(0, {_CORE}),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.finish()
        self._errors.close()

    def start_pass(self) -> None:
        print("go", file=self._process.stdin, flush=True)

    def seconds(self) -> float:
        for line in self._process.stdout:
            if line[:1].isdigit():
                return float(line)
        self._errors.seek(0)
        raise PassError(self._errors.read()[-300:])

    def cpu_seconds(self) -> float:
        """So far, with the children that have ended."""
        return float(sum(self._process.cpu_times()[:4]))

    def finish(self) -> str:
        """What it prints after its last pass."""
        with contextlib.suppress(BrokenPipeError, ValueError):
            self._process.stdin.write("\n")
            self._process.stdin.close()
        rest = str(self._process.stdout.read())
        self._process.wait()
        return rest


def together(*programs: Paced) -> list[float]:
    for program in programs:
        program.start_pass()
    return [program.seconds() for program in programs]


def ratio(one: Paced, other: Paced) -> float:
    first, second = together(one, other)
    return first / second
