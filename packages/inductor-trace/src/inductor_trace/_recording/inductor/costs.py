"""Count the bytes that a kernel moves and the FLOPs that it does, symbolic sizes included.

Everything is plain sympy: comparing a `SymInt` could add a guard to the user's compile.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from .origins import target_name

Shape = Sequence[sympy.Expr]

_NOT_ARITHMETIC = frozenset(
    [
        "load",
        "load_seed",
        "store",
        "store_reduction",
        "constant",
        "index_expr",
        "indirect_indexing",
        "check_bounds",
        "to_dtype",
        "to_dtype_bitcast",
        "identity",
        "masked",
        "output",
    ]
)

# Each random number takes ten rounds of Philox, of about ten operations.
_COSTLY = dict.fromkeys(["rand", "randn", "randint64"], 100)


class Sizes:
    """The symbolic sizes that a graph gets from its inputs."""

    def __init__(self, gm: fx.GraphModule, tensors_only: bool) -> None:
        """With `tensors_only`, inputs are numbered as AOTInductor's loader passes them."""
        self.symbols: dict[str, tuple[int, int | None]] = {}
        self._hints: dict[sympy.Symbol, int] = {}
        values = [node.meta.get("val") for node in gm.graph.nodes if node.op == "placeholder"]
        if tensors_only:
            values = [value for value in values if isinstance(value, torch.Tensor)]
        for index, value in enumerate(values):
            sizes = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
            for dim, size in sizes:
                if (
                    isinstance(size, torch.SymInt)
                    and size.node.expr.is_Symbol
                    and size.node.has_hint()
                ):
                    self.symbols.setdefault(size.node.expr.name, (index, dim))
                    self._hints[size.node.expr] = size.node.hint

    def value(self, expr: sympy.Expr | None) -> int | None:
        """At the sizes that the graph was compiled with; None if it depends on data."""
        if expr is None:
            return None
        known = sympy.sympify(expr).xreplace(self._hints)
        return int(known) if isinstance(known, int) or known.is_number else None

    def python(self, expr: sympy.Expr | None) -> str | None:
        from torch.utils._sympy.printers import PythonPrinter

        return None if self.value(expr) is None else str(PythonPrinter().doprint(expr))

    def smaller(self, first: sympy.Expr, second: sympy.Expr) -> sympy.Expr:
        one, other = self.value(first), self.value(second)
        return second if other is not None and (one is None or other < one) else first


def moved_bytes(leaves: Sequence[Any], graph: Any, sizes: Sizes) -> sympy.Expr:
    """What fused scheduler nodes read and write, each element once. What stays inside is free."""
    if leaves[0].is_extern():
        return _library_bytes(leaves[0].node, sizes)
    inside = {leaf.get_name() for leaf in leaves}
    made = {buffer.get_name(): buffer for leaf in leaves for buffer in leaf.get_outputs()}
    accesses: dict[tuple[str, str], dict[Any, sympy.Expr]] = {}
    for leaf in leaves:
        # A write into a buffer depends on all of it, but reads only what it adds to.
        targets = {name for buffer in leaf.get_outputs() for name in buffer.get_mutations()}
        targets |= {leaf.mutation_renames.get(name, name) for name in targets}
        adds = any(getattr(dep, "mode", None) == "atomic_add" for dep in leaf.read_writes.writes)
        for dep in leaf.read_writes.reads:
            kind = type(dep).__name__
            if kind == "StarDep" and dep.name in targets:
                if adds:
                    accesses.setdefault(("read", dep.name), {})[dep] = loop_elements(leaf)
            elif dep.name not in made and kind != "WeakDep":
                accesses.setdefault(("read", dep.name), {})[dep] = elements(dep, leaf, graph)
        for dep in leaf.read_writes.writes:
            buffer = made.get(dep.name)
            users = {user.node.get_name() for user in buffer.users} if buffer else set()
            if buffer is None or buffer.get_mutations() or not users <= inside:
                accesses.setdefault(("write", dep.name), {})[dep] = elements(dep, leaf, graph)
    total = sympy.Integer(0)
    for (_, name), counts in accesses.items():
        count = sizes.smaller(sympy.Add(*counts.values()), buffer_elements(name, graph))
        total += count * item_size(name, graph)
    return total


def _library_bytes(kernel: Any, sizes: Sizes) -> sympy.Expr:
    """All of each operand, except for the table of a scatter or a gather."""
    inputs, outputs = _operands(kernel)
    moved = [_tensor_bytes(tensor) for tensor in (*inputs, *outputs)]
    name = target_name(getattr(kernel, "op_overload", None) or "").rpartition(".")[2]
    if len(inputs) < 2:
        return sympy.Add(*moved)
    if type(kernel).__name__ == "IndexPutFallback":
        touched = moved[1]
    elif type(kernel).__name__ == "ScatterFallback":
        touched = _product(inputs[1].get_size()) * inputs[0].get_dtype().itemsize
    elif name in ("index", "index_select", "gather", "embedding") and outputs:
        touched = moved[len(inputs)]
    elif name in ("_embedding_bag", "_embedding_bag_forward_only"):
        count = _product([*inputs[1].get_size(), *inputs[0].get_size()[1:]])
        touched = count * inputs[0].get_dtype().itemsize
    else:
        touched = moved[0]
    return sympy.Add(sizes.smaller(moved[0], touched), *moved[1:])


def elements(dep: Any, leaf: Any, graph: Any) -> sympy.Expr:
    """How many different elements one access touches."""
    if type(dep).__name__ != "MemoryDep":
        return buffer_elements(dep.name, graph)
    if dep.is_indirect():
        return loop_elements(leaf)
    used = dep.index.free_symbols
    return _product(
        [size for var, size in zip(dep.var_names, dep.size, strict=True) if var in used]
    )


def buffer_elements(name: str, graph: Any) -> sympy.Expr:
    try:
        return sympy.sympify(graph.get_numel(graph.scheduler.mutation_real_name.get(name, name)))
    except (KeyError, NotImplementedError, AttributeError):
        return sympy.Integer(0)  # Not a tensor: an effect token, a generator or a script object.


def item_size(name: str, graph: Any) -> int:
    try:
        return int(graph.get_dtype(name).itemsize)
    except (KeyError, NotImplementedError, AttributeError):
        return 0


def loop_elements(leaf: Any) -> sympy.Expr:
    return _product([size for sizes in leaf.get_ranges() for size in sizes])


def flops(leaf: Any, node: fx.Node | None) -> sympy.Expr | None:
    """Of one scheduler node, which ends in the FX node `node`. None if there is no formula."""
    if not (leaf.is_extern() or leaf.is_template()):
        counts = leaf._body.op_counts.items()
        work = (n * _COSTLY.get(op, 1) for op, n in counts if op not in _NOT_ARITHMETIC)
        return loop_elements(leaf) * sum(work)
    if node is not None and isinstance(node.target, torch._ops.OpOverload):
        inputs = _shapes(fx.node.map_arg(node.args, lambda argument: argument.meta.get("val")))
        return _formula(target_name(node.target), inputs, _shapes(node.meta.get("val")), node.args)
    if node is not None and isinstance(node.target, torch._ops.HigherOrderOperator):
        return None  # Such as FlexAttention, whose work depends on its mask.
    # A pattern that lowers straight to a kernel, as with frozen weights.
    tensors, outputs = _operands(leaf.node)
    name = target_name(getattr(leaf.node, "op_overload", None) or "linear")
    return _formula(name, [t.get_size() for t in tensors], [t.get_size() for t in outputs], ())


def _formula(
    operator: str, inputs: list[Shape], outputs: list[Shape], args: Sequence[Any]
) -> sympy.Expr | None:
    name = operator.rpartition(".")[2]
    if len(inputs) < 2 or not outputs or not operator.startswith(_LIBRARIES):
        return None
    if name in ("mm", "bmm", "_int_mm", "_scaled_mm") or _LINEAR.search(name):
        return 2 * _product(outputs[0]) * inputs[0][-1]
    if name in ("addmm", "baddbmm"):
        return 2 * _product(outputs[0]) * inputs[1][-1]
    if name == "convolution_backward":
        gradient, image, weight = inputs[:3]
        return (
            sum(args[10][:2]) * 2 * _product(image if args[7] else gradient) * _product(weight[1:])
        )
    if name == "convolution" and args:
        return 2 * _product(inputs[0] if args[6] else outputs[0]) * _product(inputs[1][1:])
    if name == "_convolution_pointwise" and len(inputs[1]) > 2 and inputs[1] != outputs[0]:
        return 2 * _product(outputs[0]) * _product(inputs[1][1:])
    if name.startswith("_scaled_dot_product"):
        backward = name.endswith("_backward")
        query, key, value = inputs[1:4] if backward else inputs[:3]
        # The backward computes the scores again, then has two products on each side of them.
        width = 3 * query[-1] + 2 * value[-1] if backward else query[-1] + value[-1]
        return 2 * _product(query[:-1]) * key[-2] * width
    return None


_LIBRARIES = ("aten.", "mkl.", "mkldnn.", "onednn.", "linear")
_LINEAR = re.compile(r"(?<!bi)(?<!tri)linear(_pointwise)?$")


def _operands(kernel: Any) -> tuple[list[Any], list[Any]]:
    from torch._inductor import ir

    def tensors(values: Any) -> list[Any]:
        leaves = tree_leaves(list(values) if isinstance(values, list | tuple) else [values])
        return [v for v in leaves if isinstance(v, ir.IRNode) and v.has_tensor_output()]

    return tensors(kernel.inputs), tensors(kernel) or tensors(getattr(kernel, "outputs", []))


def _tensor_bytes(tensor: Any) -> sympy.Expr:
    size = tensor.get_size()
    stride = tensor.maybe_get_stride() or [1] * len(size)
    stored = [length for length, step in zip(size, stride, strict=True) if step != 0]
    return _product(stored) * tensor.get_dtype().itemsize


def _shapes(values: Any) -> list[Shape]:
    return [
        [s.node.expr if isinstance(s, torch.SymInt) else sympy.Integer(s) for s in value.shape]
        for value in tree_leaves(values)
        if isinstance(value, torch.Tensor)
    ]


def _product(sizes: Shape) -> sympy.Expr:
    return math.prod(sizes, start=sympy.Integer(1))
