"""The two ways to compile marked regions: a Dynamo backend, and a pass for AOTAutograd's graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from .._torch import compilers, graphs, nested_regions
from .rewrite import Rewriter
from .settings import Settings


def regional(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`backend="regional"`. The mode or options of `torch.compile` lie beneath a region's own."""
    nested_regions.refuse_unsafe_uses()
    common = compilers.checked_options(mode, options)
    Rewriter(lambda settings: settings.over(common), default=Settings({}, {})).rewrite(gm)
    return gm


def compile_subgraphs(
    gm: fx.GraphModule, example_inputs: Sequence[Any] = ()
) -> Callable[[list[Any]], Any]:
    """Compile the regions of a forward, backward or inference graph, and run the rest as traced.

    Use it as AOTAutograd's `fw_compiler` and `bw_compiler`. Regions are the `invoke_subgraph` nodes
    that carry a `nested_region_config`, at any depth, and code marked with `region`.

    Args:
        gm: The graph, which is changed in place.
        example_inputs: Not needed, as each region is compiled for the inputs of its first call.

    Returns:
        A function of one list of inputs, as AOTAutograd expects of a compiler.
    """
    if not isinstance(gm, fx.GraphModule):
        raise TypeError(f"expected a torch.fx.GraphModule, not {type(gm).__name__}")
    nested_regions.refuse_unsafe_uses()
    backward = graphs.is_backward(gm)

    def one_direction(settings: Settings) -> Settings:
        compiler = settings.backward if backward else settings.forward
        return Settings(compiler, compiler)

    # AOTAutograd calls compilers in its fake mode, where a graph's constants cannot be copied.
    with compilers.without_modes():
        Rewriter(one_direction, default=None).rewrite(gm)
    return compilers.boxed(gm)
