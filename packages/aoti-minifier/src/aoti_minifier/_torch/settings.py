"""Inductor's settings: checking them, reading those in force, and operators as fallbacks."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch._inductor import config
from torch.export import ExportedProgram

from .._common.text import did_you_mean, error_line
from .._errors import InputError


def check(names: Iterable[str], evaluate: Callable[[], dict[str, Any]]) -> None:
    for name in names:
        if name not in config._config:
            raise InputError(f"Inductor has no setting {name}{did_you_mean(name, config._config)}")
    try:
        values = evaluate()
    except Exception as error:
        raise InputError(f"cannot apply the settings: {error_line(error)}") from error
    for name, value in values.items():
        default = config._config[name].default
        if isinstance(default, bool | int | float) and isinstance(value, str):
            kind = "True or False" if isinstance(default, bool) else "a number"
            raise InputError(f"the setting {name} takes {kind}, not {value!r}")


def in_force() -> dict[str, Any]:
    """The settings that this process has changed from what they were at import."""
    changed = {}
    for name, entry in config._config.items():
        if getattr(entry, "alias", None) is None and not name.startswith("_"):
            with warnings.catch_warnings(action="ignore"):  # of settings that the user never named
                value = operator.attrgetter(name)(config)
            if value is not entry.default and value != entry.default:
                changed[name] = value
    return changed


def precision_statements() -> tuple[str, ...]:
    with suppress(RuntimeError):  # raised when torch's two ways to set it have been mixed
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            return (f"torch.set_float32_matmul_precision({precision!r})",)
    return ()


def fallback_candidates(program: ExportedProgram) -> list[str]:
    """The operators that Inductor would see, before and after its decompositions."""
    from torch._inductor.decomposition import select_decomp_table

    found = []
    tables: list[Any] = [{}, select_decomp_table()]
    for table in tables:
        with suppress(Exception):  # a decomposition may be the very fault
            for module in program.run_decompositions(dict(table)).graph_module.modules():
                found += [
                    str(node.target)
                    for node in module.graph.nodes
                    if isinstance(node.target, torch._ops.OpOverload)
                    and node.target.namespace in ("aten", "prims")
                    and node.target._schema.returns
                    and not node.target.is_view
                ]
    return list(dict.fromkeys(found))


def fallback_statements(op: str) -> list[str]:
    """Source that makes Inductor call eager's kernel for `op` from then on."""
    return [
        "from torch._inductor import decomposition, lowering",
        f"decomposition.decompositions.pop(torch.ops.{op}, None)",
        f"decomposition.fast_random_decomps().pop(torch.ops.{op}, None)",
        f"lowering.make_fallback(torch.ops.{op}, warn=False, override_decomp=True)",
    ]
