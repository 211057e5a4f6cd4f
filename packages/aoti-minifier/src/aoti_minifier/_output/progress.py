"""Progress on stderr: a live line on a terminal, and a line for each improvement elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text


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
        if not self.console.is_terminal or self.console.quiet:
            yield
            return
        with Live(
            get_renderable=lambda: Text(status(), "dim"),
            console=self.console,
            refresh_per_second=2,
            transient=True,
        ):
            yield
