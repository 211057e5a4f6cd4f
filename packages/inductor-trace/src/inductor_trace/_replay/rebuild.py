"""Build an FX graph and its inputs from the printed form.

The script that torch writes for this purpose is traced again when it runs, which loses the
operators that kernels are named after, the outputs' strides and which inputs may be overwritten.
The printed expressions are evaluated, so this runs code from the trace.
"""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._dtype_abbrs import dtype_abbrs

from .._format.recipe import Recipe
from .._format.storage import TraceError
from .._parsing import printed_graph
from .._parsing.printed_graph import PrintedGraph, Statement

_TENSOR = re.compile(r"(\w+)\[(.*?)\](?:\[(.*?)\])?(\w+(?::\d+)?)?")
_SYMBOL = re.compile(r"(?<=\W)[su]\d+\b")
_DTYPES = {name: dtype for dtype, name in dtype_abbrs.items()}
_UNKNOWN_SIZE = 16
_GLOBALS = {
    "torch": torch,
    "device": torch.device,
    "inf": math.inf,
    "nan": math.nan,
    "math": math,
    "operator": operator,
    "_operator": operator,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    **{f"math_{name}": getattr(math, name) for name in ("ceil", "floor", "trunc", "sqrt")},
}


class Rebuilt:
    def __init__(self, text: str, recipe: Recipe) -> None:
        self._recipe = recipe
        self._printed = {graph.path: graph for graph in printed_graph.parse(text)}
        if "" not in self._printed:
            raise TraceError("its fx_graph_readable.py holds no graph")
        self.mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        self._symbols: dict[str, Any] = {}
        self.gm, self.inputs = self._module(self._printed[""])

    def real_inputs(self, saved: Mapping[str, torch.Tensor]) -> Callable[[], list[Any]]:
        """A function that makes a fresh copy of the inputs: the saved ones, or else random ones."""
        statements = [s for s in self._printed[""].statements if not s.expression]
        sizes = {name: self._recipe.sizes.get(name, _UNKNOWN_SIZE) for name in self._symbols}
        values = [self._value(statement, sizes, filled=True) for statement in statements]
        for index, value in enumerate(values):
            if torch.is_tensor(value) and (found := saved.get(str(index))) is not None:
                # An expanded tensor has one element in memory for all of a dimension.
                once = tuple(slice(None) if step else slice(0, 1) for step in value.stride())
                value[once] = found[once].to(value.device)
        return lambda: [_copy(value) if torch.is_tensor(value) else value for value in values]

    def _module(self, printed: PrintedGraph) -> tuple[fx.GraphModule, list[Any]]:
        graph, root = fx.Graph(), torch.nn.Module()
        prefix = f"{printed.path}." if printed.path else ""
        nodes: dict[str, fx.Node] = {}
        inputs = []
        for statement in printed.statements:
            if not statement.expression:
                node = graph.placeholder(statement.name)
                with self.mode:
                    inputs.append(self._value(statement, self._symbolic(statement), filled=False))
            elif re.fullmatch(r"self\.[\w.]+|getattr\(.*", statement.expression):
                setattr(root, f"_{statement.name}", self._attribute(statement, prefix))
                node = graph.create_node("get_attr", f"_{statement.name}", name=statement.name)
            else:
                node = _call(graph, statement, nodes)
            nodes[statement.name] = node
            self._annotate(node, statement, prefix + statement.name)
        graph.output(eval(printed.result, dict(_GLOBALS), nodes))
        gm = fx.GraphModule(root, graph)
        FakeTensorProp(gm, self.mode).propagate_dont_convert_inputs(*inputs)
        return gm, inputs

    def _attribute(self, statement: Statement, prefix: str) -> Any:
        if subgraph := self._printed.get(prefix + statement.expression.removeprefix("self.")):
            return self._module(subgraph)[0]
        value = self._value(statement, {}, filled=True)
        if known := self._recipe.constants.get(prefix + statement.name):
            value.copy_(torch.tensor(eval(known, dict(_GLOBALS)), dtype=value.dtype))
        return value

    def _annotate(self, node: fx.Node, statement: Statement, name: str) -> None:
        if at := statement.frame:
            place = f'File "{at.file}", line {at.line}, in {at.function}'
            node.meta["stack_trace"] = f"  {place}\n    {statement.code}\n"
        if whole := self._recipe.operators.get(name):
            node.meta["original_aten"] = reduce(getattr, whole.split("."), torch.ops)
        elif not self._recipe.operators and isinstance(node.target, torch._ops.OpOverload):
            node.meta["original_aten"] = node.target
        if name in self._recipe.rounded:
            node.meta["low_precision_pointwise_barrier"] = True

    def _symbolic(self, statement: Statement) -> dict[str, Any]:
        shapes = self.mode.shape_env
        assert shapes is not None
        for name in _SYMBOL.findall(statement.annotation):
            if name not in self._symbols:
                hint, source = self._recipe.sizes.get(name, _UNKNOWN_SIZE), ConstantSource(name)
                # Under its old name, since kernels take their sizes in the order of the names.
                with mock.patch.object(shapes, "_generate_unique_id", return_value=int(name[1:])):
                    symbol = shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
                self._symbols[name] = shapes.create_symintnode(symbol, hint=hint, source=source)
        return self._symbols

    def _value(self, statement: Statement, sizes: dict[str, Any], filled: bool) -> Any:
        if statement.annotation.startswith("Sym("):
            return eval(statement.annotation.removeprefix("Sym"), dict(_GLOBALS), sizes)
        match = _TENSOR.fullmatch(statement.annotation)
        if match is None or match[1] not in _DTYPES:
            raise TraceError(f"its input {statement.name} is neither a tensor nor an integer")
        kind = (match[4] or "cpu").partition(":")[0]
        # Without its extension, torch does not even know a name such as "npu".
        if kind not in ("cpu", getattr(torch.accelerator.current_accelerator(True), "type", None)):
            raise TraceError(f"it is for {kind}, which this machine lacks")
        device = torch.device("cpu" if kind == "cpu" else f"{kind}:0")
        shape = eval(f"[{match[2]}]", dict(_GLOBALS), sizes)
        strides = eval(f"[{match[3]}]", dict(_GLOBALS), sizes) if match[3] else None
        strides = strides or torch._prims_common.make_contiguous_strides_for(shape)
        offset = self._recipe.offsets.get(statement.name, 0)
        dtype = _DTYPES[match[1]]
        if not (filled or offset):
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)
        length = offset + 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        # Zero is a valid index into anything.
        flat = torch.zeros(torch.sym_max(length, 0), dtype=dtype, device=device)
        if filled and (dtype.is_floating_point or dtype == torch.bool):
            flat.copy_(
                torch.rand(len(flat)).round() if dtype == torch.bool else torch.rand(len(flat))
            )
        return flat.as_strided(shape, strides, offset)


def _call(graph: fx.Graph, statement: Statement, nodes: dict[str, fx.Node]) -> fx.Node:
    def evaluate(part: ast.expr, names: Mapping[str, Any]) -> Any:
        return eval(compile(ast.Expression(part), statement.name, "eval"), dict(_GLOBALS), names)

    tree = ast.parse(statement.expression, mode="eval").body
    if not isinstance(tree, ast.Call):  # An index, or arithmetic on sizes.
        tracer = fx.proxy.GraphAppendingTracer(graph)
        names = {part.id for part in ast.walk(tree) if isinstance(part, ast.Name)} & nodes.keys()
        node: fx.Node = evaluate(tree, {n: fx.Proxy(nodes[n], tracer) for n in names}).node
        return node
    try:
        target = evaluate(tree.func, {})
    except (AttributeError, NameError) as error:
        raise TraceError(
            f"it calls {ast.unparse(tree.func)}, which is not known here; "
            "name the module that defines it with --import"
        ) from error
    args = tuple(evaluate(argument, nodes) for argument in tree.args)
    kwargs = {str(keyword.arg): evaluate(keyword.value, nodes) for keyword in tree.keywords}
    return graph.create_node("call_function", target, args, kwargs, name=statement.name)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.new_empty(0)
    storage = tensor.untyped_storage().clone()
    return copy.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
