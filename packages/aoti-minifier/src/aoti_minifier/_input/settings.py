"""From the Inductor settings and environment variables that a user gives to a `Setup`."""

from __future__ import annotations

import ast
import inspect
import os
import pickle
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from .._case.case import Setup
from .._case.script import quote
from .._common.text import setting_value, split_setting
from .._errors import InputError
from .imports import module_name, with_imports

# Settings and variables that say where files go or what is logged, and those that torch adds.
_IGNORED_SETTINGS = re.compile(
    r"trace\.|compile_threads"
    r"|aot_inductor\.(package$|output_path|serialized_|dump_aoti|repro_level|metadata)"
)
_VARIABLES = re.compile(r"(TORCHINDUCTOR|INDUCTOR|AOT_INDUCTOR|AOTINDUCTOR|AOTI)_|ATEN_CPU_CAP")
_IGNORED_VARIABLES = re.compile(r".*(_DIR|COMPILE_THREADS|REPRO_LEVEL|PROVENANCE)$|AOTI_MINIFIER")


class Expression(str):
    """A setting's value that is Python source already."""


def inductor_variables(variables: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The variables that change what Inductor generates."""
    return {
        name: value
        for name, value in sorted(variables.items())
        if _VARIABLES.match(name) and not _IGNORED_VARIABLES.match(name)
    }


def parse_settings(pairs: Iterable[str], imports: Iterable[str]) -> dict[str, object]:
    """`KEY=VALUE` pairs. A value is a literal, a name in an imported module, or else text."""
    modules = tuple(f"{module_name(name)}." for name in imports)
    settings: dict[str, object] = {}
    for pair in pairs:
        try:
            key, text = split_setting(pair)
        except ValueError as error:
            raise InputError(str(error)) from None
        is_name = text.startswith((*modules, "torch."))
        settings[key] = Expression(text) if is_name else setting_value(text)
    return settings


def with_settings(setup: Setup, settings: Mapping[str, object]) -> Setup:
    written = dict(setup.settings)
    for name, value in settings.items():
        if not _IGNORED_SETTINGS.match(name):
            written[name], modules = _as_source(name, value)
            setup = with_imports(setup, modules)
    return replace(setup, settings=written)


def with_target(setup: Setup, target: str) -> Setup:
    """`target` is aoti, a backend's name, `module:attribute` or `file.py:attribute`."""
    module, _, attribute = target.rpartition(":")
    if not module:
        return replace(setup, target=target, backend="")
    if not all(part.isidentifier() for part in attribute.split(".")):
        raise InputError(f"the target {target} does not end in the name of a backend")
    name = f"{module_name(module)}.{attribute}"
    return replace(with_imports(setup, [module]), target=name, backend=name)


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
