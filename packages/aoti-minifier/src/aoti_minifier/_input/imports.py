"""From the modules and `.py` files that a user names to what another process needs to find them."""

from __future__ import annotations

import ast
import importlib.machinery
import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from .._case.case import Setup
from .._common.text import did_you_mean
from .._errors import InputError


def module_name(name_or_file: str) -> str:
    return Path(name_or_file).resolve().stem if name_or_file.endswith(".py") else name_or_file


def with_imports(setup: Setup, given: Iterable[str]) -> Setup:
    """Add modules, each given by its name or as a `.py` file."""
    imports, paths = list(setup.imports), list(setup.paths)
    files: dict[str, str] = {}
    for name_or_file in map(str, given):
        name = module_name(name_or_file)
        if name_or_file.endswith(".py"):
            file = _existing(Path(name_or_file))
            if files.setdefault(name, str(file)) != str(file):
                raise InputError(f"cannot import both {files[name]} and {file}; rename one of them")
            folder: Path | None = file.parent
        else:
            folder = _folder_of(name.partition(".")[0])
        if not all(part.isidentifier() for part in ([name] if name in files else name.split("."))):
            raise InputError(f"cannot import {name!r}: it is not the name of a module")
        imports.append(name)
        paths += [str(folder)] if folder else []
    return replace(
        setup,
        imports=tuple(dict.fromkeys(imports)),
        paths=tuple(dict.fromkeys(paths)),
        import_files=setup.import_files | files,
    )


def is_importable_script(script: Path) -> bool:
    """Whether it does its work only under `if __name__ == "__main__":`, as far as can be seen."""
    if script.suffix != ".py" or not script.is_file() or not script.stem.isidentifier():
        return False
    tests = (s.test for s in ast.parse(script.read_bytes()).body if isinstance(s, ast.If))
    return any("__main__" in ast.unparse(test) for test in tests)


def _existing(file: Path) -> Path:
    if not file.is_file():
        hint = did_you_mean(file.name, (other.name for other in file.parent.glob("*.py")))
        raise InputError(f"cannot import {file}: there is no such file{hint}")
    return file.resolve()


def _folder_of(package: str) -> Path | None:
    """The folder that holds a package, or None if the package is installed."""
    installed = {*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")}
    for folder in [*sys.path, str(Path.cwd())]:
        if importlib.machinery.PathFinder.find_spec(package, [folder]):
            return None if folder in installed else Path(folder).resolve()
    return None
