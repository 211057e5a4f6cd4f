"""What a graph's printed form leaves out, and `replay` needs to get the same kernels."""

from __future__ import annotations

from msgspec import Struct


class Recipe(Struct, kw_only=True):
    """A node of a subgraph is named `subgraph.name`."""

    static_inputs: list[int] = []
    donated_inputs: list[int] | None = None
    """Those that a backward may overwrite."""
    visible_outputs: list[int] | None = None
    """Those that must keep eager's strides."""
    layout_opt: bool | None = None
    sizes: dict[str, int] = {}
    """The value that each symbolic size had."""
    offsets: dict[str, int] = {}
    """Of the inputs that do not start at the start of their storage."""
    operators: dict[str, str] = {}
    """The operator that a node is a piece of. Kernels are named after these."""
    rounded: list[str] = []
    """Nodes whose results are rounded as in eager."""
    constants: dict[str, str] = {}
    """As Python text, the values of tensors so small that Inductor writes them into the code."""
