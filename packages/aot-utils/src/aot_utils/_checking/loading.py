"""Name a backend so that another process can load it, and load it there."""

from __future__ import annotations

import base64
import io
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import cloudpickle

from .._common.modules import ModuleError, load_module
from .._common.text import did_you_mean, error_line
from .results import BackendLoadError

AnyBackend = str | Callable[..., Any]


@dataclass(frozen=True)
class Handle:
    name: str
    pickled: str | None = None

    @property
    def loading(self) -> str:
        """Code for a printed program, which sets `backend`."""
        place, _, attribute = self.name.rpartition(":")
        if self.pickled:
            return f"backend = ...  # Put {self.name!a} here."
        if not place:
            return f"backend = {self.name!r}"
        first, dot, rest = attribute.partition(".")
        if place.endswith(".py"):
            file = Path(place).resolve()
            setup = f"import sys\nsys.path.insert(0, {str(file.parent)!r})\n"
            # As a module the backend has a name, which aoti-minifier's repro can use.
            if _imports_by_name(file):
                return f"{setup}backend = __import__({file.stem!r}).{attribute}"
            loaded = f"runpy.run_path({str(file)!r})[{first!r}]{dot}{rest}"
            return f"{setup}import runpy\nbackend = {loaded}"
        return f"import {place}\nbackend = {place}.{attribute}"


def _imports_by_name(file: Path) -> bool:
    """Not if its name is no module's, or another module or a package beside it may have it."""
    name = file.stem
    if not name.isidentifier() or file.with_suffix("").is_dir():
        return False
    others = [folder for folder in sys.path if Path(folder).resolve() != file.parent]
    return name not in sys.stdlib_module_names and not PathFinder.find_spec(name, others)


def handle_of(backend: AnyBackend) -> Handle:
    if not isinstance(backend, str):
        if not callable(backend):
            raise BackendLoadError(f"a backend is a name or a function, not {backend!r}")
        return Handle(getattr(backend, "__name__", type(backend).__name__), _pickled(backend))
    if ":" not in backend and "torch._dynamo" in sys.modules:
        from .._torch.checking import registered

        # A name that only this process has registered.
        found = registered(backend)
        if found and not (getattr(found, "__module__", None) or "").startswith("torch."):
            return Handle(backend, _pickled(found))
    return Handle(backend)


def load(handle: Handle) -> AnyBackend:
    """One of torch's names stays a name, since `torch.compile` treats `"inductor"` specially."""
    try:
        if handle.pickled:
            return pickle.loads(base64.b64decode(handle.pickled))  # type: ignore[no-any-return]
        return _by_attribute(handle.name) if ":" in handle.name else _by_name(handle.name)
    except BackendLoadError:
        raise
    except ModuleError as error:
        raise BackendLoadError(str(error)) from error
    except (Exception, SystemExit) as error:
        raise BackendLoadError(f"cannot load {handle.name}: {error_line(error)}") from error


def _by_name(name: str) -> str:
    import torch

    from .._torch.checking import registered

    if registered(name) is None:
        hint = did_you_mean(name, torch.compiler.list_backends(exclude_tags=()))
        if name.endswith(".py") or not hint:
            hint = "; give a registered name, module:attr or file.py:attr"
        raise BackendLoadError(f"no backend is registered as {name!r}{hint}")
    return name


def _by_attribute(text: str) -> AnyBackend:
    place, _, attribute = text.rpartition(":")
    module = load_module(place)
    try:
        backend = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        functions = [name for name in dir(module) if callable(getattr(module, name))]
        hint = did_you_mean(attribute, functions)
        raise BackendLoadError(f"{place} has no {attribute!r}{hint}") from None
    if not callable(backend):
        raise BackendLoadError(f"{text} is a {type(backend).__name__}, not a function")
    return backend  # type: ignore[no-any-return]


def _pickled(backend: Callable[..., Any]) -> str:
    from .._torch.checking import reduce_operator

    by_value = []

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            if (reduced := reduce_operator(obj)) is not NotImplemented:
                return reduced
            name = obj.__name__ if isinstance(obj, type(sys)) else getattr(obj, "__module__", None)
            module = sys.modules.get(name) if isinstance(name, str) else None
            known = cloudpickle.list_registry_pickle_by_value()
            if module and name not in known and not _is_importable(module):
                cloudpickle.register_pickle_by_value(module)
                by_value.append(module)
            return super().reducer_override(obj)

    file = io.BytesIO()
    try:
        Pickler(file).dump(backend)
    except Exception as error:
        raise BackendLoadError(
            f"{backend!r} cannot be sent to the process that runs the checks ({error}); "
            "name it as module:attr or file.py:attr"
        ) from error
    finally:
        for module in by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return base64.b64encode(file.getvalue()).decode()


def _is_importable(module: Any) -> bool:
    """False for a module that was loaded by its path, as pytest may load a test's."""
    file, top = getattr(module, "__file__", None), module.__name__.partition(".")[0]
    if not isinstance(file, str) or top in ("__main__", "torch", *sys.stdlib_module_names):
        return True
    finders = (f for f in sys.meta_path if "pytest" not in type(f).__module__)
    spec = next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)
    if spec is None:
        return False
    homes = [*(spec.submodule_search_locations or ())]
    # A bare folder on the path may only happen to have the package's name.
    return spec.origin == file or (spec.origin is not None and file.startswith(tuple(homes)))
