"""Inductor's settings: checking them, reading those in force, and operators as fallbacks."""

from __future__ import annotations

import operator
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch._inductor import config
from torch.export import ExportedProgram

from .._common.text import did_you_mean, error_line
from .._errors import InputError
from .control_flow import AS_PYTHON, rewritten, with_bodies
from .eager import flat_inputs
from .training import Step, autocast_devices, joint_program, with_weights_as_inputs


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


def check_backend(name: str) -> None:
    if name not in (known := torch.compiler.list_backends(exclude_tags=())):
        raise InputError(f"torch.compile has no backend {name}{did_you_mean(name, known)}")


def in_force(config: Any = config) -> dict[str, Any]:
    """The settings that this process has changed from what they were at import."""
    changed = {}
    for name, entry in config._config.items():
        if getattr(entry, "alias", None) is None and not name.startswith("_"):
            with warnings.catch_warnings(action="ignore"):  # of settings that the user never named
                value = operator.attrgetter(name)(config)
            if value is not entry.default and value != entry.default:
                changed[name] = value
    return changed


def global_statements() -> tuple[str, ...]:
    """Source that sets what else this process has changed, of all that a compile depends on."""
    lines = []
    with suppress(RuntimeError):  # raised when torch's two ways to set it have been mixed
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            lines.append(f"torch.set_float32_matmul_precision({precision!r})")
    if torch.are_deterministic_algorithms_enabled():
        lines.append("torch.use_deterministic_algorithms(True, warn_only=True)")
    return tuple(lines)


def autograd_statements() -> tuple[str, ...]:
    """The same for the autocast around a compiled function, and for AOTAutograd's settings."""
    lines = []
    for device in filter(torch.is_autocast_enabled, autocast_devices()):
        options = f"{device!r}, {torch.get_autocast_dtype(device)}, cache_enabled=False"
        lines.append(f"torch.autocast({options}).__enter__()")
    return tuple(lines) + tuple(
        f"torch._functorch.config.{name} = {value!r}"
        for name, value in in_force(autograd_config).items()
        if isinstance(value, bool | int | float | str)
    )


def fallback_candidates(program: ExportedProgram, backward: bool) -> list[str]:
    """The operators that Inductor would see, before and after its decompositions."""
    from torch._inductor.decomposition import select_decomp_table

    def operators(table: Any) -> Iterator[Any]:
        if backward:
            flat = with_weights_as_inputs(program)
            inputs, function = flat_inputs(flat), rewritten(flat.graph_module, AS_PYTHON)
            root = joint_program(function, inputs, Step(inputs).run(function), table).graph_module
        else:
            root = program.run_decompositions(table).graph_module
        return (node.target for module in with_bodies(root) for node in module.graph.nodes)

    found = []
    for table in ({}, dict(select_decomp_table())):
        with suppress(Exception):  # a decomposition may be the very fault
            found += [
                target
                for target in operators(table)
                if isinstance(target, torch._ops.OpOverload)
                and target.namespace in ("aten", "prims")
                and target._schema.returns
                and not target.is_view
            ]
    # A pointwise operator is everywhere in a model, and no longer fuses as a fallback.
    return [
        str(op)
        for op in sorted(dict.fromkeys(found), key=lambda op: torch.Tag.pointwise in op.tags)
    ]


def pass_names() -> list[str]:
    """Torch lists them nowhere, but gives each name to an observer."""
    if not hasattr(config, "disabled_passes"):
        return []
    files = (f"fx_passes/{name}.py" for name in ("pre_grad", "joint_graph", "post_grad"))
    source = "".join(
        Path(torch._inductor.__file__).parent.joinpath(f).read_text("utf-8") for f in files
    )
    names = re.findall(r'GraphTransformObserver\(\s*[\w.]+,\s*"(\w+)"', source)
    return list(dict.fromkeys([*names, *(f"pass_pattern_{number}" for number in range(3))]))


def fallback_statements(op: str) -> list[str]:
    """Source that makes Inductor call eager's kernel for `op` from then on."""
    return [
        "from torch._inductor import decomposition, lowering",
        f"decomposition.decompositions.pop(torch.ops.{op}, None)",
        f"decomposition.fast_random_decomps().pop(torch.ops.{op}, None)",
        f"lowering.make_fallback(torch.ops.{op}, warn=False, override_decomp=True)",
        f'torch.compiler.config.cache_key_tag += "{op}"  # or cached code would be used',
    ]
