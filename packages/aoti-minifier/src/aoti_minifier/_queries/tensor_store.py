"""The folder in which the children find a case's program and tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from .._case.case import Case
from .._case.files import link_or_copy
from .._case.graph import Tensor, Value


class TensorStore:
    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.folder = folder
        # For each file that was named but not written, the case and the value that give it.
        self._unsaved: dict[str, tuple[Case, str]] = {}

    def add(self, files: Mapping[str, Path]) -> None:
        """Put files in the store. The user's own files are only ever read."""
        for name, path in files.items():
            (self.folder / name).unlink(missing_ok=True)
            if name.endswith(".pt2"):
                (self.folder / name).symlink_to(path.resolve())
            else:
                link_or_copy(path, self.folder / name)

    def read(self, names: Iterable[str]) -> dict[str, bytes]:
        return {name: (self.folder / name).read_bytes() for name in names}

    def remember_unsaved(self, case: Case, values: Mapping[str, Value]) -> None:
        """Note which of the values recorded from `case` have no file yet."""
        for name, value in values.items():
            if isinstance(value, Tensor) and value.file and not (self.folder / value.file).exists():
                self._unsaved[value.file] = case, name

    def take_unsaved(self, case: Case) -> Iterator[tuple[Case, dict[str, str]]]:
        """The cases to run again for the missing files of `case`, with the file of each value."""
        while missing := sorted(case.files() & self._unsaved.keys()):
            origin = self._unsaved[missing[0]][0]
            files = [file for file in missing if self._unsaved[file][0] is origin]
            yield origin, {self._unsaved.pop(file)[1]: file for file in files}
