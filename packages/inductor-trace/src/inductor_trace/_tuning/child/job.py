"""A model with a sample of its calls, as one file for the candidates' processes."""

from __future__ import annotations

import contextlib
import copy
import itertools
import marshal
import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import cloudpickle
import torch
from torch.utils import _pytree as pytree

_MOST_SAMPLES, _FEWEST_SAMPLES, _PASS_SECONDS = 12, 2, 2.0
_CONFIGS = ("torch._inductor.config", "torch._dynamo.config", "torch._functorch.config")
_MODULE_NAMES = ("__file__", "__package__")
_LOADS = itertools.count()


class Mode(NamedTuple):
    method: str
    """`__call__` or `generate`."""
    training: tuple[bool, ...]
    """The flag of each submodule."""
    grad: bool
    inference: bool
    autocast: tuple[tuple[str, torch.dtype], ...]

    @classmethod
    def now(cls, model: torch.nn.Module, method: str, device: str) -> Mode:
        on = torch.is_autocast_enabled(device)
        return cls(
            method,
            tuple(module.training for module in model.modules()),
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            ((device, torch.get_autocast_dtype(device)),) * on,
        )

    @contextlib.contextmanager
    def applied(self, model: torch.nn.Module) -> Iterator[None]:
        for module, flag in zip(model.modules(), self.training, strict=False):
            if module.training != flag:
                module.training = flag
        with torch.inference_mode(self.inference), torch.set_grad_enabled(self.grad):
            yield


@dataclass
class Sample:
    """One call, which stands for `weight` like it."""

    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    mode: Mode
    size: int
    weight: float = 0
    seconds: float = 0
    """About how long it takes."""
    backward: set[int] = field(default_factory=set)
    """The output tensors that a gradient came back to."""


@dataclass
class Job:
    model: torch.nn.Module
    samples: list[Sample]
    shapes: int
    """How many distinct calls the samples were chosen from."""


def device_of(model: torch.nn.Module) -> str:
    return next((p.device.type for p in model.parameters() if p.device.type != "cpu"), "cpu")


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Also those in a mapping or a dataclass that torch does not know."""
    found = []
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif hasattr(type(leaf), "values") and hasattr(type(leaf), "keys"):
            found += tensors_in(list(leaf.values()))
        elif hasattr(type(leaf), "__dataclass_fields__"):
            found += tensors_in([getattr(leaf, name) for name in leaf.__dataclass_fields__])
        elif isinstance(leaf, torch.distributions.Distribution):
            found += tensors_in(vars(leaf))
    return found


def copied(inputs: Any, model: torch.nn.Module) -> Any:
    """A call may change its inputs. A view gets its own memory, and keeps its layout if dense."""
    memo: dict[int, Any] = {id(model): model}
    for tensor in tensors_in(inputs):
        memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return copy.deepcopy(inputs, memo)


def choose(samples: Sequence[Sample]) -> list[Sample]:
    """For each mode, a few calls that are spread over the sizes, with the weight of the rest."""
    groups: dict[tuple[Mode, bool], list[Sample]] = {}
    for sample in samples:
        groups.setdefault((sample.mode, bool(sample.backward)), []).append(sample)
    chosen = []
    for group in groups.values():
        mean = sum(sample.seconds for sample in group) / len(group)
        fitting = int(_PASS_SECONDS / mean) if mean else _MOST_SAMPLES
        count = max(min(fitting, _MOST_SAMPLES // len(groups)), _FEWEST_SAMPLES)
        if len(group) > count:
            ordered, whole = sorted(group, key=lambda it: it.size), sum(s.weight for s in group)
            picks: dict[int, float] = {}
            index, below = 0, 0.0
            for share in range(count):
                while below + ordered[index].weight < (share + 0.5) * whole / count:
                    below, index = below + ordered[index].weight, index + 1
                picks[index] = picks.get(index, 0) + whole / count
            for index, weight in picks.items():
                ordered[index].weight = weight
            group = [s for s in group if any(s is ordered[index] for index in picks)]
        chosen += group
    return chosen


class _ScriptGlobals:
    """Stands for the globals of the script's functions, until `load` has made a module for them."""

    def __reduce__(self) -> tuple[Any, ...]:
        names = {name: getattr(sys.modules["__main__"], name, None) for name in _MODULE_NAMES}
        return _script_globals, (names,)


def _script_globals(names: dict[str, Any]) -> dict[str, Any]:
    return names


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.globals_ref[id(vars(sys.modules["__main__"]))] = _ScriptGlobals()

    def reducer_override(self, value: Any) -> Any:
        # cloudpickle drops a function's file name, which the times by line need.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def save(job: Job, path: Path) -> None:
    """With what the process has set that bears on speed or results."""
    settings = {
        "path": sys.path,
        "cwd": str(Path.cwd()),
        "threads": torch.get_num_threads(),
        "dtype": torch.get_default_dtype(),
        "precision": torch.get_float32_matmul_precision(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "benchmark": torch.backends.cudnn.benchmark,
        "configs": [
            f"import {name}\n{sys.modules[name].codegen_config()}"
            for name in _CONFIGS
            if name in sys.modules
        ],
    }
    path.with_suffix(".settings").write_bytes(pickle.dumps(settings))
    torch.save(job, path, pickle_module=SimpleNamespace(Pickler=_Pickler, __name__="pickle"))


def apply_settings(path: Path) -> None:
    settings = pickle.loads(path.with_suffix(".settings").read_bytes())
    sys.path[:] = settings["path"]
    os.chdir(settings["cwd"])
    torch.set_num_threads(settings["threads"])
    torch.set_default_dtype(settings["dtype"])
    torch.set_float32_matmul_precision(settings["precision"])
    if settings["deterministic"]:
        torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = settings["benchmark"]
    for code in settings["configs"]:
        exec(code, {})


def load(path: Path, importable: bool = True) -> Job:
    """Each load has its own copy of the script's classes and globals.

    Dynamo finds a function's globals by their module's name, so to compile it must be `importable`.
    """
    script = ModuleType(name := f"_tuned_script_{next(_LOADS)}")
    with (
        # Loading imports the model's modules, where `@torch.compile` would compile eager mode.
        mock.patch.object(torch, "compile", uncompiled),
        # cloudpickle would find the user's own classes there, and replace their methods.
        mock.patch("cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID", {}),
        mock.patch(f"{__name__}._script_globals", lambda names: vars(script).__ior__(names)),
    ):
        job: Job = torch.load(path, weights_only=False)
    script.__name__ = name
    if importable:
        sys.modules[name] = script
    return job


def uncompiled(model: Any = None, **_settings: Any) -> Any:
    """Stands in for `torch.compile`."""
    return uncompiled if model is None else model
