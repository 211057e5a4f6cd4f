"""Compile and run one stored graph, without the program that it came from."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch._guards import TracingContext, tracing
from torch._inductor import compile_fx, config
from torch._inductor.utils import BoxedBool
from torch._inductor.virtualized import V

from .._common.text import did_you_mean, setting_value, split_setting
from .._format.model import GraphKind
from .._format.recipe import Recipe
from .._format.storage import TraceError
from .rebuild import Rebuilt

# A graph is always replayed in the Python wrapper, where each call can be timed.
_FIXED = {"cpp_wrapper": False, "triton.cudagraphs": False, "fx_graph_cache": False}


def stored_settings(texts: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """The settings that can be applied here, and the names of the others."""
    settings, left_out = {}, []
    for name, text in texts.items():
        if name in _FIXED or name.startswith("aot_inductor"):
            continue
        try:
            getattr(config, name)
            settings[name] = ast.literal_eval(text)
        except (AttributeError, ValueError, SyntaxError):
            left_out.append(name)
    return settings, left_out


def given_setting(text: str) -> tuple[str, Any]:
    try:
        name, word = split_setting(text)
    except ValueError as error:
        raise TraceError(str(error)) from error
    if name not in config._config:
        raise TraceError(f"Inductor has no setting {name!r}{did_you_mean(name, config._config)}")
    if name in _FIXED:
        raise TraceError(f"{name} is always {_FIXED[name]} in a replay")
    value = setting_value(word)
    now = getattr(config, name)
    if isinstance(now, int | float) and not isinstance(value, int | float | None):
        raise TraceError(f"{name} takes a value like {now!r}, not {word!r}")
    return name, word if isinstance(now, str) and not isinstance(value, str | None) else value


def current_value(name: str) -> Any:
    return getattr(config, name)


def load_inputs(file: Path) -> dict[str, torch.Tensor]:
    from safetensors.torch import load_file

    return load_file(file) if file.exists() else {}


def compile_again(
    text: str,
    recipe: Recipe,
    kind: GraphKind,
    settings: Mapping[str, Any],
    saved: Mapping[str, torch.Tensor],
) -> Callable[[], object]:
    """Return a function that runs the graph once."""
    with config.patch({**settings, **_FIXED}), torch.no_grad():
        rebuilt = Rebuilt(text, recipe)
        output: Any = rebuilt.gm.graph.output_node()
        if recipe.visible_outputs is not None:
            output.meta["user_visible_output_idxs"] = recipe.visible_outputs
        else:
            outputs = range(1 if kind == "forward" else len(output.args[0]))
            output.meta["user_visible_output_idxs"] = list(outputs)
        compile_fx.record_original_output_strides(rebuilt.gm)
        context = TracingContext(rebuilt.mode)
        context.fw_metadata = SimpleNamespace(  # type: ignore[assignment]
            bw_donated_idxs=recipe.donated_inputs, static_input_indices=recipe.static_inputs
        )
        with V.set_fake_mode(rebuilt.mode), tracing(context):
            compiled = compile_fx.compile_fx_inner(
                rebuilt.gm,
                rebuilt.inputs,
                cudagraphs=BoxedBool(False),
                static_input_idxs=recipe.static_inputs,
                is_backward=kind == "backward",
                is_inference=kind == "inference",
                layout_opt=recipe.layout_opt,
            )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        inputs = rebuilt.real_inputs(saved)

    @torch.no_grad()
    def run() -> object:
        return compiled(inputs())

    return run
