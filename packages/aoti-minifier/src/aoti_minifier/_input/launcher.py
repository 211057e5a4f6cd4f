"""Reads the `minifier_launcher.py` or `repro.py` that torch writes, without running it."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from pathlib import Path

from .._case.case import Setup
from .._case.limits import read_limited
from .._errors import InputError
from .settings import inductor_variables, with_settings


@dataclass
class Launcher:
    program: Path
    setup: Setup
    check_str: str | None


def read_launcher(path: Path) -> Launcher:
    text = re.sub(r"\r\n?", "\n", read_limited(path).decode("utf-8-sig", errors="replace"))
    # Torch does not escape its paths, so the file as a whole may not even be Python.
    loaded = re.search(r"^exported_program = torch\.export\.load\('(.*)'\)$", text, re.MULTILINE)
    if loaded is None:
        raise InputError(
            f"{path} is not a launcher that AOTInductor wrote; to catch the failure of a script, "
            "use `aoti-minifier watch`"
        )
    written = Path(loaded[1])
    # The folder may have been moved or copied since, with or without its parents.
    places = [path.parent.joinpath(*written.parts[-n:]) for n in range(1, len(written.parts))]
    program = next((place for place in [*places, written] if place.is_file()), None)
    if program is None:
        raise InputError(f"{path} loads {written}, which is neither there nor beside it")

    def literal(source: str, what: str) -> object:
        try:
            return ast.literal_eval(source)
        except (ValueError, SyntaxError, RecursionError, MemoryError):  # the last two: nesting
            raise InputError(
                f"{path}: {what} is not a plain value; pass {program} with --config instead"
            ) from None

    assignments = re.findall(r"^torch\._inductor\.config\.([\w.]+) = (.*)$", text, re.MULTILINE)
    settings = {name: literal(value, name) for name, value in assignments}
    for patches in re.findall(r"^config_patches ?= ?(.*)$", text, re.MULTILINE):
        value = literal(patches, "config_patches")
        settings |= value if isinstance(value, dict) else {}
    variables = dict(re.findall(r"^os\.environ\['(\w+)'\] = '(.*)'$", text, re.MULTILINE))
    setup = with_settings(Setup(environment=inductor_variables(variables)), settings)
    wanted = re.search(r"check_str=(['\"].*['\"])\)$", text, re.MULTILINE)
    return Launcher(program, setup, str(literal(wanted[1], "check_str")) if wanted else None)
