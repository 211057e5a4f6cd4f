"""What a graph's printed form leaves out, and `replay` needs to get the same kernels."""

from __future__ import annotations

from msgspec import Struct


class Recipe(Struct, kw_only=True):
    """A node of a subgraph is named `subgraph.name`."""

    static_inputs: list[int] = []
    donated_inputs: list[int] | None = None
    """The inputs that a backward may overwrite."""
    visible_outputs: list[int] | None = None
    """The outputs that must keep eager's strides."""
    layout_opt: bool | None = None
    sizes: dict[str, int] = {}
    """The value that each symbolic size had."""
    offsets: dict[str, int] = {}
    """The storage offsets of inputs, where they are not zero."""
    operators: dict[str, str] = {}
    """The operator that each node was decomposed from. Kernels are named after these."""
    rounded: list[str] = []
    """Nodes whose results are rounded as in eager."""
    constants: dict[str, str] = {}
    """As Python text, the values of tensors so small that Inductor writes them into the code."""
