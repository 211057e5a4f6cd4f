"""An `ExportedProgram` has a graph already, so it is recorded without a trace."""

from __future__ import annotations

import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
from torch import fx

from .._analysis.layouts import layout_of
from .._analysis.operators import base_name, named_arguments
from .._analysis.piece import attribute_of, operator_of
from .._common.text import error_line
from .._options import Options
from .._replay.graph import Graph
from .._replay.registry import GraphStats
from .._report import CaptureError
from .._torch import exporting
from .._torch.basics import plain_execution, unflatten

_MOST_KNOWN_SHAPES = 4096


class Exported:
    def __init__(
        self, program: torch.export.ExportedProgram | str | os.PathLike[str], options: Options
    ) -> None:
        self.__name__ = "exported program"
        if isinstance(program, str | os.PathLike):
            self.__name__, program = Path(program).name, _load(Path(program))
        module = program.module()
        self._signature = exporting.Signature(module)
        self._state = _lift_state(module.graph)
        _drop_idle_dropout(module.graph)
        count = len(module.graph.find_nodes(op="placeholder"))
        static = range(count - len(self._state), count)
        self._graph = Graph(module, static, GraphStats(self.__name__, "inference", options))
        self._known_shapes: set[Hashable] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outputs = self._graph([*self._checked(args, kwargs), *self._state])
        return unflatten(outputs, self._signature.output_structure)

    def run_unrecorded(self, /, *args: Any, **kwargs: Any) -> Any:
        with plain_execution():
            outputs = self._graph.uncut.run([*self._checked(args, kwargs), *self._state])
        return unflatten(outputs, self._signature.output_structure)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Graph]:
        return self(*args, **kwargs), self._graph

    def _checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        try:
            leaves = self._signature.flatten(args, kwargs)
            if (shapes := tuple(map(layout_of, leaves))) not in self._known_shapes:
                self._signature.check(leaves)
                if len(self._known_shapes) >= _MOST_KNOWN_SHAPES:
                    self._known_shapes.clear()
                self._known_shapes.add(shapes)
        except (AssertionError, RuntimeError, ValueError, TypeError, IndexError) as error:
            raise CaptureError(
                f"{self.__name__} was not exported for these arguments: {error_line(error)}"
            ) from error
        return leaves


def _load(path: Path) -> torch.export.ExportedProgram:
    with path.open("rb") as file:
        try:
            return torch.export.load(file)
        except Exception as error:
            raise CaptureError(
                f"{path} is not a file of torch.export.save: {error_line(error)}"
            ) from error


def _lift_state(graph: fx.Graph) -> list[torch.Tensor]:
    """Make the weights inputs, so that a recording treats them as it does a module's."""
    state, given = [], graph.find_nodes(op="placeholder")
    first = given[-1].next if given else next(iter(graph.nodes))
    attributes = [node for node in graph.nodes if node.op == "get_attr"]
    tensors = [node for node in attributes if isinstance(attribute_of(node), torch.Tensor)]
    for node in (node for node in tensors if node.users):
        state.append(attribute_of(node))
        with graph.inserting_before(first):
            lifted = graph.placeholder(f"state_{len(state)}")
        lifted.meta["val"] = node.meta.get("val", state[-1])
        node.replace_all_uses_with(lifted)
    for node in tensors:
        graph.erase_node(node)
    return state


def _drop_idle_dropout(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        op = operator_of(node)
        if op and base_name(op) == "dropout":
            named = named_arguments(op, node.args, node.kwargs)
            if not named["train"]:
                node.replace_all_uses_with(named["input"])
                graph.erase_node(node)
