"""Moves the files of a case between folders without copying their content, where that is safe."""

from __future__ import annotations

import os
import shutil
from pathlib import Path


def link_or_copy(source: Path, destination: Path) -> None:
    try:
        if source.is_symlink():  # it may be the user's file, which they may write to
            raise OSError
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)
