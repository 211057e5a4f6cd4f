"""Keep each FX node's source line, module and pre-grad node through the compiler's passes.

Torch's own metadata is incomplete on backward nodes and on those that a pass creates. So each node
of the joint graph gets a stamp, and a node that replaces another inherits its stamp.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.utils._dtype_abbrs import dtype_abbrs

from ..._common.frames import user_frames
from ..._format.model import CALLER, Node, Origin
from ..._parsing import operators, source_lines
from ..._parsing.stacks import module_path, stack_in
from .attribution import weight_of

_KEY = "inductor_trace_origin"
_ABSORBED = "inductor_trace_absorbed"
_PRODUCT = re.compile(r"mm$|linear|conv[^e]|attention")
_LARGEST_PATTERN = 64
# The share of a fused product's cost that goes to the other lines fused into it.
_ABSORBED_SHARE = 0.1
_INPUT_OPS = ("placeholder", "get_attr")

# Stack text, module path, pre-grad nodes. A plain tuple, since torch may pickle a node's metadata.
Stamp = tuple[str, str | None, tuple[str, ...]]


def graphs_of(gm: fx.GraphModule) -> Iterator[tuple[str, fx.Graph]]:
    for name, module in gm.named_modules():
        if isinstance(module, fx.GraphModule):
            yield name, module.graph


def stamp(gm: fx.GraphModule) -> None:
    """Stamp the nodes that have no stamp yet."""
    pre_grad_id = getattr(sys.modules.get("torch._inductor.debug"), "_pre_grad_graph_id", None)
    for _, graph in graphs_of(gm):
        forward: dict[int, Stamp] = {}
        for node in graph.nodes:
            if _KEY in node.meta or not node.meta:
                continue
            found = _from_metadata(node, pre_grad_id)
            if node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward"):
                found = _completed_from_forward(node, found, forward)
            elif found and node.op not in _INPUT_OPS and "seq_nr" in node.meta:
                # Later nodes with the same number have no backward of their own.
                forward.setdefault(node.meta["seq_nr"], found)
            node.meta[_KEY] = found


def _from_metadata(node: fx.Node, pre_grad_id: int | None) -> Stamp | None:
    if not (stack := node.meta.get("stack_trace")):
        return None
    pre_grad, sources = [], list(node.meta.get("from_node", ()))
    while sources:
        source = sources.pop()
        if source.graph_id == pre_grad_id:
            pre_grad.append(source.name)
        else:
            sources += source.from_node
    return stack, _module(node), tuple(dict.fromkeys(pre_grad))


def _module(node: fx.Node) -> str | None:
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    return str(list(modules.values())[-1][0]) if modules else None


def _completed_from_forward(
    node: fx.Node, own: Stamp | None, forward: dict[int, Stamp]
) -> Stamp | None:
    if own and own[2]:
        return own
    if own and "Gradient addition node" in own[0]:
        # It carries the stack of the backward node that has just run, which made one of its inputs.
        stamps = (argument.meta.get(_KEY) for argument in reversed(node.all_input_nodes))
        return next((s for s in stamps if s and own[0].startswith(s[0])), own)
    twin = forward.get(node.meta.get("seq_nr", -1))
    if own is None or twin is None:
        return own or twin
    return own[0], own[1] or twin[1], twin[2]


def inherit(old: fx.Node, new: fx.Node, is_new: bool) -> None:
    """Stamp the nodes that a pass has made in place of `old` and of what only `old` used.

    `is_new` says that `new` had no users before, so that a stamp on it is a copy of `old`'s.
    """
    if not old.meta.get(_KEY):
        return
    made: dict[fx.Node, None] = {}
    pending = [new]
    while pending:
        node = pending.pop()
        copied = node is new and is_new and node.meta.get(_KEY) is old.meta[_KEY]
        if (copied or _KEY not in node.meta) and node not in made and node.op not in _INPUT_OPS:
            made[node] = None
            pending += node.all_input_nodes
    replaced = _replaced_nodes(old) if made else []
    for node in made:
        marks = _marks(node, replaced)
        # Torch asserts in places that a new node's metadata is still empty.
        if node.meta:
            node.meta.update(marks)
        if node is new:
            old.meta.update(marks)  # Some passes copy the old node's metadata afterwards.


def _replaced_nodes(old: fx.Node) -> list[fx.Node]:
    """`old` and the stamped nodes before it that nothing else uses, the nearest first."""
    replaced = [old]
    for node in replaced:
        for source in node.all_input_nodes:
            is_free = source.op not in _INPUT_OPS and all(user in replaced for user in source.users)
            if is_free and source not in replaced and len(replaced) < _LARGEST_PATTERN:
                replaced.append(source)
    return [node for node in replaced if node.meta.get(_KEY)]


def _marks(node: fx.Node, replaced: list[fx.Node]) -> dict[str, Any]:
    """Torch would credit `addmm` to the addition. The product is what takes the time."""
    products = [old for old in replaced if _PRODUCT.search(target_name(old.target))]
    # A target that is no operator is a function that lowers a whole pattern to one kernel.
    is_pattern = inspect.isfunction(node.target) or isinstance(node.target, functools.partial)
    if products and (is_pattern or _PRODUCT.search(target_name(node.target))):
        main = products[-1].meta[_KEY]
        others = [old.meta[_KEY] for old in reversed(replaced) if weight_of(old)]
        others += [earlier for old in replaced for earlier in old.meta.get(_ABSORBED, ())]
        return {_KEY: main, _ABSORBED: tuple(s for s in dict.fromkeys(others) if s != main)}
    twin = next((old for old in replaced if old.target == node.target), replaced[0])
    return {_KEY: twin.meta[_KEY]}


def fingerprint(gm: fx.GraphModule) -> str:
    """Differs whenever a node of the graph comes from another place."""
    digest = hashlib.sha256()
    for _, graph in graphs_of(gm):
        for node in graph.nodes:
            found = node.meta.get(_KEY) or _from_metadata(node, None) or _module(node)
            digest.update(ascii((node.name, found, node.meta.get(_ABSORBED))).encode())
    return digest.hexdigest()


class NodeTable:
    """The nodes of a post-grad graph and its subgraphs, with their origins."""

    def __init__(self, gm: fx.GraphModule) -> None:
        stamp(gm)
        self._gm = gm
        self._prefixes = {graph: f"{name}." if name else "" for name, graph in graphs_of(gm)}
        self._parsed: dict[Stamp, Origin | None] = {}
        self._origins: dict[fx.Node, Origin | None] = {}
        self._covered: set[fx.Graph] = set()

    def name(self, node: fx.Node) -> str:
        return self._prefixes.get(node.graph, "") + node.name

    def origin(self, node: fx.Node) -> Origin | None:
        if node.graph not in self._covered:
            self._covered.add(node.graph)
            self._cover(list(node.graph.nodes))
        return self._origins.get(node)

    def shares(self, node: fx.Node) -> list[tuple[Origin, float]]:
        """The node's own origin, then those of the operators that a pass has fused into it."""
        own = self.origin(node)
        absorbed = list(filter(None, map(self._parse, node.meta.get(_ABSORBED, ()))))
        if own is None or not absorbed:
            return [(own, 1.0)] if own else []
        each = _ABSORBED_SHARE / len(absorbed)
        return [(own, 1 - _ABSORBED_SHARE), *((origin, each) for origin in absorbed)]

    def export(self) -> tuple[tuple[Node, ...], tuple[Origin, ...]]:
        indices: dict[Origin, int] = {}
        nodes = []
        for _, graph in graphs_of(self._gm):
            for node in graph.nodes:
                if node.op == "output":
                    continue
                shares = [] if node.op in _INPUT_OPS else self.shares(node)
                nodes.append(
                    Node(
                        name=self.name(node),
                        op="input" if node.op in _INPUT_OPS else target_name(node.target),
                        value=describe(node.meta.get("val")),
                        inputs=tuple(map(self.name, node.all_input_nodes)),
                        origins=tuple(indices.setdefault(o, len(indices)) for o, _ in shares),
                        arguments=operators.arguments(
                            repr([*node.args, *node.kwargs.values()]),
                            [source.name for source in node.all_input_nodes],
                        ),
                    )
                )
        return tuple(nodes), tuple(indices)

    def _cover(self, nodes: list[fx.Node]) -> None:
        origins = self._origins
        origins.update(
            (node, self._parse(node.meta.get(_KEY) or _from_metadata(node, None))) for node in nodes
        )
        self._infer_missing(nodes)
        # Dynamo keeps no stack inside torch's own modules, as in a bare `nn.Sequential`.
        bare = {node: path for node in nodes if origins[node] is None and (path := _module(node))}
        if bare:
            for node, path in bare.items():
                origins[node] = Origin((CALLER,), module_path(path), inferred=True)
            self._infer_missing(nodes)

    def _infer_missing(self, nodes: list[fx.Node]) -> None:
        source_lines.infer_missing(
            self._origins,
            nodes,
            lambda node: node.all_input_nodes,
            lambda node: (user for user in node.users if user.op != "output"),
            lambda node: node.op in _INPUT_OPS,
        )

    def _parse(self, found: Stamp | None) -> Origin | None:
        if found is None:
            return None
        if found not in self._parsed:
            stack, module, pre_grad = found
            frames = user_frames(stack_in(stack))
            path = None if module is None else module_path(module)
            self._parsed[found] = Origin(frames, path, pre_grad) if frames else None
        return self._parsed[found]


def target_name(target: Any) -> str:
    """`aten.mm` for `torch.ops.aten.mm.default`."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target.overloadpacket)
    return str(getattr(target, "__name__", target))


def operator_name(node: fx.Node) -> str:
    """The operator that a user would know: `aten._softmax`, for each piece of a softmax."""
    return target_name(node.meta.get("original_aten") or node.target)


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        dtype = dtype_abbrs.get(value.dtype, value.dtype)
        return f"{dtype}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, list | tuple):
        return next(filter(None, map(describe, value)), "")
    return ""
