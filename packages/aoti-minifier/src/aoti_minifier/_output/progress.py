"""Progress on stderr: a live line on a terminal, and elsewhere a line now and then."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

QUIET_SECONDS = 20


class Progress:
    def __init__(self, shown: bool) -> None:
        self.console = Console(stderr=True, quiet=not shown, soft_wrap=True)
        self._said: set[str] = set()

    def say(self, line: str) -> None:
        """Print a line, once."""
        if line not in self._said:
            self._said.add(line)
            self.console.print(Text(line))

    @contextmanager
    def live(self, status: Callable[[], str]) -> Iterator[None]:
        if self.console.quiet:
            yield
            return
        if not self.console.is_terminal:
            with self._repeating(status):
                yield
            return
        with Live(
            get_renderable=lambda: Text(status(), "dim"),
            console=self.console,
            refresh_per_second=2,
            transient=True,
        ):
            yield

    @contextmanager
    def _repeating(self, status: Callable[[], str]) -> Iterator[None]:
        done = threading.Event()

        def repeat() -> None:
            while not done.wait(QUIET_SECONDS):
                self.say(status())

        threading.Thread(target=repeat, daemon=True).start()
        try:
            yield
        finally:
            done.set()
