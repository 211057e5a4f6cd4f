"""What the module of an `ExportedProgram` knows of its arguments and results."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx
from torch._export.utils import _check_input_constraints_for_graph
from torch.export._tree_utils import reorder_kwargs
from torch.export._unlift import eq_spec
from torch.utils import _pytree


class Signature:
    """It takes the check of sizes out of the module's graph, to make it once for each shape."""

    def __init__(self, module: Any) -> None:
        self._inputs, self.output_structure = module._in_spec, module._out_spec
        self._placeholders: list[fx.Node] = list(module.graph.find_nodes(op="placeholder"))
        self._ranges, self._guards = module.range_constraints, getattr(module, "_guards_fn", None)
        for node in module.graph.find_nodes(op="call_module"):
            if node.target == "_guards_fn":
                module.graph.erase_node(node)

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        given = args, reorder_kwargs(kwargs, self._inputs)
        leaves, structure = _pytree.tree_flatten(given)
        if structure != self._inputs and not eq_spec(structure, self._inputs):
            raise ValueError("pass each as in the export: by position, or by the same keyword")
        return leaves

    def check(self, leaves: list[Any]) -> None:
        for node, leaf in zip(self._placeholders, leaves, strict=True):
            example = node.meta.get("val")
            if isinstance(example, Tensor) and isinstance(leaf, Tensor):
                wanted, found = (f"{one.dtype} on {one.device}" for one in (example, leaf))
                if wanted != found:
                    raise ValueError(f"{node.name} must be {wanted}, not {found}")
        paths = _pytree.tree_flatten_with_path(_pytree.tree_unflatten(leaves, self._inputs))[0]
        _check_input_constraints_for_graph(self._placeholders, paths, self._ranges)
        if self._guards is not None:
            self._guards(*leaves)
