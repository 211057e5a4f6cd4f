"""Lines and tables in the terminal, in which the user's text stays text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from .._common.text import plain

# Where output is piped there is no width to fit.
_PIPE_WIDTH = 120


class Screen:
    def __init__(self, stderr: bool = False) -> None:
        self._console = Console(stderr=stderr, highlight=False)
        if not self._console.is_terminal:
            self._console.width = max(self._console.width, _PIPE_WIDTH)

    def _heading(self, text: str) -> None:
        self._line()
        self._line((text, "bold underline"))

    def _table(self, rows: Iterable[Sequence[str | Text]], numbers: int = 1) -> None:
        """Aligned columns, the first `numbers` of them to the right. Only the last is cut."""
        cells = [[c if isinstance(c, Text) else Text(plain(c)) for c in row] for row in rows]
        widths = [
            max(cell_len(cell.plain) for cell in column) for column in zip(*cells, strict=True)
        ]
        for row in cells:
            for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
                cell.align("right" if index < numbers else "left", width)
            self._line("  ", Text("  ").join(c for c, w in zip(row, widths, strict=True) if w))

    def _line(self, *parts: str | tuple[str, str] | Text, wrap: bool = False) -> None:
        """Print text as text: rich reads no markup in a `Text`, and `plain` removes escapes."""
        text = Text()
        for part in parts:
            if isinstance(part, Text):
                text.append(part)
            else:
                content, style = (part, "") if isinstance(part, str) else part
                text.append(plain(content), style)
        text.rstrip()
        if not wrap:
            text.truncate(self._console.width, overflow="ellipsis")
        encoding = self._console.encoding
        text.plain = text.plain.encode(encoding, "replace").decode(encoding)
        self._console.print(text, soft_wrap=True)
