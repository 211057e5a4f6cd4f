"""Which torch is installed, and whether the toolkit supports it."""

from __future__ import annotations

import re
import sys
import warnings
from functools import cache
from importlib import metadata

OLDEST = (2, 11)
NEWEST_TESTED = (2, 16)


def parse_version(text: str) -> tuple[int, int]:
    """The major and minor numbers of a version such as `2.13.0+cpu` or `2.17.0a0+git1234`."""
    match = re.match(r"(\d+)\.(\d+)", text)
    if match is None:
        raise ValueError(f"cannot read the torch version {text!r}")
    return int(match[1]), int(match[2])


def torch_version() -> tuple[int, int]:
    """Without importing torch, which a command that leaves the work to its children need not do."""
    loaded = getattr(sys.modules.get("torch"), "__version__", None)
    return parse_version(loaded or metadata.version("torch"))


def check_torch(package: str) -> None:
    """Refuse a torch that is too old, and warn once of one newer than any tested.

    Call it where private torch names are imported, and before starting a child that does so unseen.
    """
    found = torch_version()
    if found < OLDEST:
        raise RuntimeError(f"{package} needs torch {_text(OLDEST)} or newer, not {_text(found)}")
    if found > NEWEST_TESTED:
        _warn_once(
            f"{package} is tested up to torch {_text(NEWEST_TESTED)}; this is {_text(found)}"
        )


# Python's own record of what it has shown is lost whenever a library changes the filters.
@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def _text(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
