"""Pickles a block's call for the compiling process. Tensors go without their values."""

from __future__ import annotations

import importlib
import io
import pickle
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from .._guards.describe import PLAIN, NotPortableError
from .._torch.blanks import Blank


def dumps(value: Any, classes: Iterable[type]) -> bytes:
    """The globals of the modules that define `classes` go by name, as the code will meet them."""
    file = io.BytesIO()
    _Pickler(file, classes).dump(value)
    return file.getvalue()


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, classes: Iterable[type]) -> None:
        super().__init__(file)
        self._named: dict[int, Any] = {}
        for module in {base.__module__ for kind in classes for base in kind.__mro__} - {"__main__"}:
            for name, value in vars(sys.modules.get(module, sys)).items():
                if not issubclass(type(value), (*PLAIN, tuple, type, FunctionType, ModuleType)):
                    self._named[id(value)] = module, name
        # Dynamo reads a function's globals from the module of that name, so the script's functions
        # must bring theirs into the other process's `__main__`.
        self._script: dict[str, Any] = {"__name__": "__main__"}
        self.globals_ref[id(vars(sys.modules["__main__"]))] = self._script
        self._named[id(self._script)] = "__main__", "__dict__"
        self._blanks: dict[int, Blank] = {}

    def persistent_id(self, value: Any) -> Any:
        if id(value) in self._named:
            return self._named[id(value)]
        if not issubclass(type(value), torch.Tensor):
            return None
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            raise NotPortableError(f"it has a tensor of the class {type(value).__name__}")
        if id(value) not in self._blanks:
            self._blanks[id(value)] = Blank.like(value)
        return self._blanks[id(value)]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._tensors: dict[int, torch.Tensor] = {}
        self._storages: dict[int, torch.UntypedStorage] = {}

    def persistent_load(self, key: Any) -> Any:
        if not isinstance(key, Blank):
            return getattr(importlib.import_module(key[0]), key[1])
        if key.address not in self._tensors:
            self._tensors[key.address] = key.make(self._storages)
        return self._tensors[key.address]
