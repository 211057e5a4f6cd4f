"""Save what `replay` needs of a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import fx

from ..._common.files import replacing
from ..._format.layout import INPUTS_FILE
from ..._format.recipe import Recipe
from ..._format.storage import encode
from .origins import graphs_of

_LARGEST_INLINED = 8


def describe(gm: fx.GraphModule, arguments: Mapping[str, Any]) -> str:
    """`arguments` are those that Inductor's inner compile was given."""
    from torch._inductor.utils import get_donated_idxs

    recipe = Recipe(
        static_inputs=list(arguments.get("static_input_idxs") or ()),
        donated_inputs=get_donated_idxs() if arguments.get("is_backward") else None,
        visible_outputs=list(gm.graph.output_node().meta.get("user_visible_output_idxs", ())),
        layout_opt=arguments.get("layout_opt"),
    )
    for path, graph in graphs_of(gm):
        prefix = f"{path}." if path else ""
        for node in graph.nodes:
            name, value = prefix + node.name, node.meta.get("val")
            if isinstance(whole := node.meta.get("original_aten"), torch._ops.OpOverload):
                recipe.operators[name] = str(whole)
            if node.meta.get("low_precision_pointwise_barrier"):
                recipe.rounded.append(name)
            if node.op == "get_attr" and _is_inlined(found := attrgetter(prefix + node.target)(gm)):
                recipe.constants[name] = repr(found.tolist())
            elif node.op == "placeholder" and not path:
                _note_input(recipe, name, value)
    return encode(recipe).decode()


def _is_inlined(value: object) -> bool:
    return type(value) is torch.Tensor and value.dim() <= 1 and value.numel() <= _LARGEST_INLINED


def _note_input(recipe: Recipe, name: str, value: Any) -> None:
    sizes = [value]
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        sizes = [*value.shape, *value.stride()]
        if type(offset := value.storage_offset()) is int and offset:
            recipe.offsets[name] = offset
    for size in sizes:
        if isinstance(size, torch.SymInt):
            known = size.node.shape_env.backed_var_to_val
            symbols = size.node.expr.free_symbols
            recipe.sizes.update((str(s), int(known[s])) for s in symbols if s in known)


def save_inputs(inputs: Sequence[object], folder: Path) -> None:
    """Each tensor under its position."""
    from safetensors.torch import save_file

    tensors = {}
    for index, value in enumerate(inputs):
        if isinstance(value, torch.Tensor):
            copy = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            tensors[str(index)] = copy.contiguous()
    with replacing(folder / INPUTS_FILE) as temporary:
        save_file(tensors, temporary)
