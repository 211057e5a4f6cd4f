"""The backend that `torch.compile` finds under the name "npugraph"."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from ._analysis.checks import add_checks
from ._analysis.in_place import write_in_place
from ._analysis.piece import aliases_of
from ._analysis.scalars import float_inputs
from ._options import parse_options
from ._replay import registry
from ._replay.graph import Graph
from ._replay.partition import is_accelerated
from ._report import Kind
from ._torch import autograd


class Backend:
    compiler_name = __name__ = "npugraph"
    # `torch.compiler.reset` calls this.
    reset = staticmethod(registry.reset)

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        options: Mapping[str, object] | None = None,
        mode: str | None = None,
    ) -> Callable[..., Any]:
        if mode not in (None, "default", "reduce-overhead"):
            raise ValueError(f"npugraph has no mode {mode!r}; its settings go in `options`")
        settings, name = parse_options(options), autograd.frame_name()
        saved_parameters: set[str] = set()
        direct: list[Graph] = []

        def compile_graph(aten: fx.GraphModule, kind: Kind) -> Graph:
            inputs = list(aten.graph.find_nodes(op="placeholder"))
            if kind == "backward":
                static = [i for i, node in enumerate(inputs) if node.name in saved_parameters]
            else:
                static = autograd.static_inputs()
                parameters = {inputs[i] for i in static}
                # The backward's inputs have the names of the forward's nodes.
                saved_parameters.update(
                    node.name for node in aten.graph.nodes if parameters & {*aliases_of(node)}
                )
            write_in_place(aten.graph)
            aten.recompile()
            saved = autograd.saved_outputs(aten.graph) if kind == "forward" else []
            # The CPU reads a float where it lies, and a tree manager would refuse it.
            by_value = is_accelerated(aten.graph) and not settings.trees
            floats = float_inputs(aten.graph) if by_value else []
            graph = Graph(aten, static, registry.GraphStats(name, kind, settings), saved, floats)
            if kind == "inference" and autograd.needs_no_wrapper(module, aten, example_inputs):
                direct.append(graph)
            return graph

        add_checks(module)
        wrapped = autograd.compile_with_autograd(module, example_inputs, compile_graph)
        if not direct:
            return wrapped
        (graph,) = direct
        return lambda *args: graph([*args])


backend = Backend()


def tuning_candidates(workload: Any) -> dict[str, str]:
    """What `inductor-trace tune` should try. It finds this through an entry point."""
    code = 'model.compile(backend="npugraph")'
    if workload.task == "generate" and workload.transformers:
        # A growing cache would give each token a shape of its own.
        code = f'model.generation_config.cache_implementation = "static"\n{code}'
    return {"npugraph": code}
