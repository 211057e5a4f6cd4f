"""What the commands share."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from .._common.files import write_atomic
from .._common.text import plain
from .._format import storage
from .._format.storage import TraceError

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A trace: a folder, or its archive.")]


def print_json(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(storage.encode(value), indent=1) + b"\n")
    sys.stdout.buffer.flush()


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"inductor-trace: {plain(note)}", file=sys.stderr)


def refuse_to_replace(file: Path, force: bool) -> None:
    if file.is_dir():
        raise TraceError(f"{file} is a folder; -o takes the name of a file")
    if file.exists() and not force:
        raise TraceError(f"{file} exists; replace it with --force")


def write_file(file: Path, content: str | bytes) -> None:
    try:
        write_atomic(file, content)
    except OSError as error:
        raise TraceError(f"cannot write {file}: {error.strerror or error}") from error
