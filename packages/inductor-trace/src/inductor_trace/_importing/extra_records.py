"""Keep the records that a trace has no file for."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path

from .._common.files import write_atomic


class ExtraRecords:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._taken: Counter[str] = Counter()
        self._headers: list[str] = []

    def add_payload(self, kind: str, text: str) -> None:
        name = re.sub(r"[^A-Za-z0-9_-]", "_", kind)[:80].lower() or "record"
        self._taken[name] += 1
        number = f".{self._taken[name]}" if self._taken[name] > 1 else ""
        write_atomic(self._folder / f"{name}{number}.txt", text)

    def add_header(self, text: str) -> None:
        self._headers.append(text + "\n")
        if len(self._headers) >= 200:
            self.flush()

    def flush(self) -> None:
        if self._headers:
            self._folder.mkdir(parents=True, exist_ok=True)
            with (self._folder / "other.jsonl").open("a", encoding="utf-8") as file:
                file.writelines(self._headers)
            self._headers = []
