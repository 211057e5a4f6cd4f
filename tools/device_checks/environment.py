"""Makes the checkout's packages usable without installing them, and finds what they lack."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("npugraph-backend", "regional-inductor", "aot-utils", "inductor-trace", "aoti-minifier")


def _project(package: str) -> Any:
    text = (ROOT / "packages" / package / "pyproject.toml").read_text("utf-8")
    return tomllib.loads(text)["project"]


def requirements(package: str) -> tuple[str, ...]:
    return tuple(_project(package)["dependencies"])


def installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def missing(wanted: Iterable[str]) -> list[str]:
    """Those of the requirements, each `name` or `name>=version`, that are not met."""

    def is_met(requirement: str) -> bool:
        name, _, oldest = requirement.partition(">=")
        version = installed(name)
        return version is not None and _numbers(version) >= _numbers(oldest)

    return [requirement for requirement in dict.fromkeys(wanted) if not is_met(requirement)]


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def child_environment(folder: Path) -> dict[str, str]:
    """Backend names are entry points, so each package gets its metadata, written into `folder`."""
    for package in PACKAGES:
        info = folder / f"{package.replace('-', '_')}-0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 0\n")
        lines = []
        for group, entries in _project(package).get("entry-points", {}).items():
            lines += [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
        (info / "entry_points.txt").write_text("\n".join(lines))
    # Children work in other folders.
    own = [Path(p).resolve() for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
    paths = [folder, *(ROOT / "packages" / package / "src" for package in PACKAGES), ROOT, *own]
    return {
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # A pool in each child costs more than it saves.
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
    }
