"""Run the user's program in a child process, and return how it ended."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def check_program(name: str, is_module: bool) -> None:
    """Refuse a program that is not there, before an earlier result is replaced for it."""
    if not is_module:
        if not Path(name).exists():
            raise FileNotFoundError(f"the script {name} does not exist")
        return
    package = name.partition(".")[0]
    in_cwd = package and PathFinder.find_spec(package, [str(Path.cwd())])
    if not (in_cwd or (package and find_spec(package))):
        raise FileNotFoundError(f"there is no module named {name!r}")


def python_path_with(folder: str) -> str:
    """A PYTHONPATH on which Python finds this folder's `sitecustomize.py` first."""
    others = [p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p and p != folder]
    return os.pathsep.join([folder, *others])


def run_program(arguments: list[str], variables: dict[str, str]) -> int:
    """Return the exit code of `python ARGUMENTS`, negative for a signal."""
    env = {**os.environ, **variables}
    child = subprocess.Popen([sys.executable, *arguments], env=env, close_fds=False)

    def forward(number: int, _frame: object) -> None:
        if not (number == signal.SIGINT and _in_foreground()):
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
    before = {number: signal.signal(number, forward) for number in numbers}
    try:
        return child.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    """Whether Ctrl-C reaches the child from the terminal, so that it must not be sent twice."""
    if os.name == "nt":
        return True
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def exit_like(exit_code: int) -> NoReturn:
    """End this process as the child ended, by the same signal if it was killed."""
    if exit_code < 0 and os.name == "posix":
        import resource

        sys.stdout.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Keep the child's core file.
        if -exit_code != signal.SIGKILL:
            signal.signal(-exit_code, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_code)
    sys.exit(exit_code)
