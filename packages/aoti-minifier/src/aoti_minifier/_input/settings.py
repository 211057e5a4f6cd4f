"""From what a user gives, on the command line or in code, to a `Setup`."""

from __future__ import annotations

import ast
import importlib.machinery
import inspect
import os
import pickle
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from .._case.case import Setup
from .._case.script import quote
from .._common.text import setting_value
from .._errors import InputError

# Settings and variables that say where files go or what is logged, and those that torch adds.
_NOT_OF_THE_CASE = re.compile(
    r"trace\.|compile_threads|aot_inductor\.(package$|output_path|serialized_|dump_aoti|repro_level)"
)
_VARIABLES = re.compile(r"(TORCHINDUCTOR|INDUCTOR|AOT_INDUCTOR|AOTINDUCTOR|AOTI)_|ATEN_CPU_CAP")
_OTHER_VARIABLES = re.compile(r".*(_DIR|COMPILE_THREADS|REPRO_LEVEL|PROVENANCE)$|AOTI_MINIFIER")


class Expression(str):
    """A setting's value that is Python source already."""


def inductor_variables(variables: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The variables that change what Inductor generates."""
    return {
        name: value
        for name, value in sorted(variables.items())
        if _VARIABLES.match(name) and not _OTHER_VARIABLES.match(name)
    }


def parse_settings(pairs: Iterable[str], imports: Iterable[str]) -> dict[str, object]:
    """`KEY=VALUE` pairs. A value is a literal, a name in an imported module, or else text."""
    modules = tuple(f"{Path(name).stem if name.endswith('.py') else name}." for name in imports)
    settings: dict[str, object] = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not key or not equals:
            raise InputError(f"--config takes KEY=VALUE, not {pair!r}")
        is_name = text.startswith((*modules, "torch."))
        settings[key] = Expression(text) if is_name else setting_value(text)
    return settings


def with_imports(setup: Setup, names: Iterable[str]) -> Setup:
    """Add modules, each given by its name or as a `.py` file."""
    imports, paths = list(setup.imports), list(setup.paths)
    for name in map(str, names):
        if name.endswith(".py"):
            if not Path(name).is_file():
                raise InputError(f"cannot import {name}: there is no such file")
            folder: Path | None = Path(name).resolve().parent
            name = Path(name).stem
        else:
            folder = _folder_of(name.partition(".")[0])
        if not all(part.isidentifier() for part in name.split(".")):
            raise InputError(f"cannot import {name!r}: it is not the name of a module")
        imports.append(name)
        paths += [str(folder)] if folder else []
    return replace(setup, imports=tuple(dict.fromkeys(imports)), paths=tuple(dict.fromkeys(paths)))


def _folder_of(package: str) -> Path | None:
    """Where a package that is not installed lies."""
    installed = {*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")}
    for folder in [*sys.path, str(Path.cwd())]:
        if importlib.machinery.PathFinder.find_spec(package, [folder]):
            return None if folder in installed else Path(folder).resolve()
    return None


def with_settings(setup: Setup, settings: Mapping[str, object]) -> Setup:
    written = dict(setup.settings)
    for name, value in settings.items():
        if not _NOT_OF_THE_CASE.match(name):
            written[name], modules = _as_source(name, value)
            setup = with_imports(setup, modules)
    return replace(setup, settings=written)


def _as_source(name: str, value: object) -> tuple[str, list[str]]:
    """Source that gives `value` in another process, and the modules that it needs."""
    if isinstance(value, Expression):
        return str(value), []
    with suppress(ValueError, SyntaxError, TypeError):
        if ast.literal_eval(repr(value)) == value:
            return quote(value) if type(value) is str else repr(value), []
    module = getattr(value, "__module__", None) or type(value).__module__
    with suppress(pickle.PicklingError, AttributeError, TypeError):
        pickled = pickle.dumps(value)
        if b"__main__" not in pickled:
            if inspect.isfunction(value) or inspect.isclass(value):
                return f"{module}.{value.__qualname__}", [module]
            return f"pickle.loads({pickled!r})", [module] * (module not in ("builtins", "torch"))
    raise InputError(
        f"the setting {name} cannot be handed to another process; define {value!r} at the top of "
        "a module that can be imported"
    )
