"""Make Inductor's cache miss when this package has changed."""

from __future__ import annotations

import functools
import hashlib
import os
from pathlib import Path

_PACKAGE = Path(__file__).parents[2]


@functools.cache
def code_version(package: Path = _PACKAGE) -> str:
    """A hash of all source files. Data that other code has cached may have another form."""
    # In a checkout `_common` is a link, which `Path.rglob` would not follow.
    files = (
        Path(folder, name)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if name.endswith(".py")
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()
