"""Undoes the copies that functionalization puts around a write.

AOTAutograd turns `cache[:, i] = k` into a new cache, which a last `copy_` stores in the old one.
Where nothing reads the old values after the write, the write can go to the input again. No node
moves, and a pattern that is not understood stays as it is.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from .._torch.tracing import has_same_strides, is_contiguous, unwrap_mutation
from .operators import PARTIAL_WRITES, addresses_storage, base_name, named_arguments, returns_alias
from .piece import operator_of

aten = torch.ops.aten
_VIEW_OF = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}


class _Write(NamedTuple):
    """`result` is its first argument after `node` has written to it, or to a part of it."""

    result: fx.Node
    node: fx.Node
    scatters: list[fx.Node]  # They only put the part back, outermost first.


def write_in_place(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        _call_directly(node)
    if any(addresses_storage(op) for node in graph.nodes if (op := operator_of(node))):
        return
    for store in graph.find_nodes(op="call_function", target=aten.copy_.default):
        if writes := _writes_stored_by(store):
            store.replace_all_uses_with(store.args[0])
            graph.erase_node(store)
            for write in writes:
                _make_in_place(write)


def _call_directly(node: fx.Node) -> None:
    """Let a custom operator write to clones, so that drivers see the operator, not its wrapper."""
    call = unwrap_mutation(node)
    if call is None or not all(is_contiguous(base.meta.get("val")) for base in call.bases):
        return
    values, count = node.meta["val"], len(node.meta["val"]) - len(call.bases)
    clones = [_insert(node, aten.clone.default, (b,), {}, b.meta["val"]) for b in call.bases]
    args, kwargs = call.arguments(clones)
    direct = _insert(node, call.op, args, kwargs, values[0] if count == 1 else values[:count])
    for user in list(node.users):
        index: Any = user.args[1]
        if index < count > 1:
            user.args = (direct, index)
        else:
            user.replace_all_uses_with([*[direct] * count, *clones][index])
            node.graph.erase_node(user)
    node.graph.erase_node(node)


def _insert(before: fx.Node, target: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta.update(stack_trace=before.meta.get("stack_trace"), val=value)
    return node


def _first(node: fx.Node) -> Any:
    return node.args[0]


def _writes_stored_by(store: fx.Node) -> list[_Write]:
    """The writes that lead from an input to what `store` puts in it, if all can go in place."""
    target: Any = store.args[0]
    value: Any = store.args[1]
    if target.op != "placeholder" or any(user.op == "output" for user in _readers(value)):
        return []
    writes = []
    while value is not target:
        known = value.target in (*_VIEW_OF, aten.clone.default) or _writes_a_part(value)
        if not known or not has_same_strides(value.meta["val"], target.meta["val"]):
            return []
        write = _write_behind(value)
        readers = _readers(_first(value)) - {store, *write.scatters}
        others = (write.node.args[1:], write.node.kwargs)
        sources: list[fx.Node] = []
        fx.map_arg(others, sources.append)
        if any(node > write.node for node in readers) or _views(_first(value)) & {*sources}:
            return []
        writes.append(write)
        value = _first(value)
    return writes


def _writes_a_part(node: fx.Node) -> bool:
    op = operator_of(node)
    return op is not None and op.namespace == "aten" and base_name(op) in PARTIAL_WRITES


def _write_behind(result: fx.Node) -> _Write:
    node, scatters = result, []
    while node.target in _VIEW_OF:
        part: Any = node.args[1]
        known = part.target in (*_VIEW_OF, aten.copy.default) or _writes_a_part(part)
        wanted = [*_path(_first(node)), _step(node)]
        if not known or len(part.users) > 1 or _path(_first(part)) != wanted:
            break
        scatters.append(node)
        node = part
    return _Write(result, node, scatters)


def _step(node: fx.Node) -> tuple[Any, ...]:
    """The part that a view takes, or that a scatter puts back."""
    op: Any = node.target
    named = named_arguments(op, node.args, node.kwargs)
    return _VIEW_OF.get(op, op), *(v for name, v in named.items() if name not in ("self", "src"))


def _path(node: fx.Node) -> list[Any]:
    return [*_path(_first(node)), _step(node)] if node.target in _VIEW_OF.values() else [node]


def _views(node: fx.Node) -> set[fx.Node]:
    """`node`, and all that lies in its memory."""
    found = {node}
    for user in node.users:
        op = operator_of(user)
        if user.target is operator.getitem or (op and returns_alias(op) and _first(user) is node):
            found |= _views(user)
    return found


def _readers(node: fx.Node) -> set[fx.Node]:
    """The nodes that use the values in the memory of `node`."""

    def reads(user: fx.Node) -> bool:
        op = operator_of(user)
        if op is None:
            return user.target is not operator.getitem
        return not (op.is_view or base_name(op).startswith("sym_"))

    return {user for view in _views(node) for user in view.users if reads(user)}


def _make_in_place(write: _Write) -> None:
    result, node, scatters = write
    op: Any = node.target
    unused = list(scatters)
    result.replace_all_uses_with(_first(result))
    if op in _VIEW_OF:
        (view, *place), source = _step(node), node.args[1]
        value = source.meta["val"]  # type: ignore[union-attr]
        part = _insert(node, view, (_first(node), *place), {}, value)
        _insert(node, aten.copy_.default, (part, source), {}, value)
        unused.append(node)
    elif op is aten.clone.default:
        unused.append(node)
    else:
        overload = op.name().partition(".")[2] or "default"
        node.target = getattr(getattr(aten, f"{base_name(op)}_"), overload)
    for one in unused:
        node.graph.erase_node(one)
