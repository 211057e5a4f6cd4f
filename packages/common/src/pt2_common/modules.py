"""Import what a user names: a module, or a `.py` file."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from .text import did_you_mean, error_line


class ModuleError(Exception):
    """The message is one line, which names the module and the cause."""


def load_module(name_or_file: str) -> ModuleType:
    """Import a module by name, or that very file even if an installed module has its name.

    A name is also looked for in the working directory. A file's folder goes to the front of
    `sys.path`, as under `python FILE`. Both stay there, since the module may import more later.
    """
    file = Path(name_or_file)
    try:
        if name_or_file.endswith(".py"):
            return _from_file(file.resolve(strict=True))
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        return importlib.import_module(name_or_file)
    except (Exception, SystemExit) as error:
        cause = error_line(error)
        if (
            isinstance(error, FileNotFoundError)
            and name_or_file.endswith(".py")
            and not file.exists()
        ):
            others = [other.name for other in file.parent.glob("*.py")]
            cause = f"there is no such file{did_you_mean(file.name, others)}"
        raise ModuleError(f"cannot import {name_or_file}: {cause}") from error


def _from_file(file: Path) -> ModuleType:
    alias = f"{file.stem}_{hashlib.sha256(os.fsencode(file)).hexdigest()[:8]}"
    for name in (file.stem, alias):
        loaded = getattr(sys.modules.get(name), "__file__", None)
        if loaded and Path(loaded).resolve() == file:
            return sys.modules[name]
    name = alias if file.stem in sys.modules else file.stem
    spec: Any = importlib.util.spec_from_file_location(name, file)
    sys.path.insert(0, str(file.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
