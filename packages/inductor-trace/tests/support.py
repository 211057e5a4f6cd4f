"""Helpers for the tests. A line of a test program is named by a comment such as `# @gate`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"


def cli(*args, cwd=None, env=None, **kwargs):
    command = [sys.executable, "-m", "inductor_trace", *map(str, args)]
    env = {**os.environ, **(env or {})}
    return subprocess.run(
        command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900, **kwargs
    )


def tag_at(file, line):
    text = Path(file).read_text(encoding="utf-8-sig").split("\n")[line - 1]
    match = re.search(r"# @(\w+)", text)
    return match[1] if match else f"{Path(file).name}:{line}"


def tag(place):
    return tag_at(place.file, place.line)


def tags(call):
    return [tag(source) for source in call.sources]


def line_of(file, name):
    lines = Path(file).read_text().split("\n")
    (number,) = [n for n, text in enumerate(lines, 1) if re.search(rf"# @{name}\b", text)]
    return number


def need(*programs):
    """The path of the first of `programs` that is installed. Without one: skip, or fail in CI."""
    path = next(filter(None, map(shutil.which, programs)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{programs[0]} is not installed")
    return path


def launches(code):
    """The lines of a Python wrapper that launch something, found without the package's help."""
    body = code[: code.index("\ndef get_args" if "\ndef get_args" in code else "\ndef benchmark")]
    call = r"^\s+(\w+ = )?(cpp_\w+|\w+\.run|extern_kernels\.\w+|torch\.ops\.[\w.]+|aten\.[\w.]+)\("
    return [n for n, line in enumerate(body.split("\n"), 1) if re.match(call, line)]
