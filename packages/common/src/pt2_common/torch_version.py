"""Which torch is installed, and whether the toolkit supports it."""

from __future__ import annotations

import re
import warnings

OLDEST = (2, 11)
NEWEST_TESTED = (2, 16)


def parse_version(text: str) -> tuple[int, int]:
    """The major and minor numbers of a version such as `2.13.0+cpu` or `2.17.0a0+git1234`."""
    match = re.match(r"(\d+)\.(\d+)", text)
    if match is None:
        raise ValueError(f"cannot read the torch version {text!r}")
    return int(match[1]), int(match[2])


def torch_version() -> tuple[int, int]:
    import torch

    return parse_version(torch.__version__)


def check_torch(package: str) -> None:
    """Refuse a torch that is too old, and warn of one newer than any tested.

    Call it where the package's private torch imports are made, so that it runs once.
    """
    found = torch_version()
    if found < OLDEST:
        raise RuntimeError(f"{package} needs torch {_text(OLDEST)} or newer, not {_text(found)}")
    if found > NEWEST_TESTED:
        warnings.warn(
            f"{package} is tested up to torch {_text(NEWEST_TESTED)}; this is {_text(found)}",
            stacklevel=2,
        )


def _text(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
