"""Read a scheduler after code generation: the work of each call, and what was not fused."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
from torch import fx

from ..._format.model import CallKind, StepKind
from ..._parsing.kernel_calls import library_kind
from . import costs
from .attribution import Attribution, weight_of
from .fusion_reasons import Access, Candidate, explain
from .origins import describe, operator_name, target_name

# Scheduler nodes that count as extern, but launch nothing themselves.
_NO_CALL = frozenset(
    [
        "MultiOutput",
        "AssertScalar",
        "MemoryCheckKernel",
        "Conditional",
        "Switch",
        "WhileLoop",
        "InvokeSubgraph",
        "DynamicSelectStorageOffset",
        "DynamicSliceSize",
        "ResizeStorageBytes",
        "OrderingBarrier",
    ]
)
# Stands in for a size that depends on data, where only an order of magnitude is needed.
_UNKNOWN_SIZE = 4096

Weights = Mapping[fx.Node, float]


@dataclass(eq=False)
class Work:
    """A kernel call, from the moment that its marker is written."""

    leaves: list[Any]
    names: list[str]
    """What the code may call it."""
    kind: CallKind
    device: str | None = None
    weights: Weights = field(default_factory=dict)
    bytes: sympy.Expr | None = None
    flops: sympy.Expr | None = None


@dataclass(eq=False)
class Stage:
    """A scheduler node after fusion."""

    name: str
    kind: StepKind
    work: Work | None
    weights: Weights
    inputs: list[Stage] = field(default_factory=list)

    @property
    def value(self) -> str:
        if not self.weights:
            return ""
        return describe(max(self.weights, key=self.weights.__getitem__).meta.get("val"))


@dataclass
class UnfusedPair:
    first: Work
    second: Work
    first_weights: Weights
    second_weights: Weights
    cause: str
    reason: str
    logged: str | None
    bytes: int | None


def extern_work(node: Any) -> Work | None:
    """The call that an extern scheduler node is about to make, if it makes one."""
    kernel = node.get_nodes()[0].node
    if type(kernel).__name__ in _NO_CALL:
        return None
    names = [getattr(kernel, f"{language}_kernel_name", None) for language in ("python", "cpp")]
    kind = library_kind(names[0] or "")
    if type(kernel).__name__ == "UserDefinedTritonKernel":
        kind = "triton"
    return Work(list(node.get_nodes()), [name for name in names if name], kind)


def generated_work(schedule: Iterable[Any], name: str | None, language: CallKind) -> Work:
    # A Triton schedule also holds classes that switch the reduction loop on and off.
    leaves = [leaf for node in schedule if not isinstance(node, type) for leaf in node.get_nodes()]
    kind = "template" if any(leaf.is_template() for leaf in leaves) else language
    return Work(leaves, [name] if name else [], kind)


class Schedule:
    def __init__(
        self,
        scheduler: Any,
        graph: Any,
        works: Sequence[Work],
        lowered: Mapping[fx.Node, Any],
        sizes: costs.Sizes,
    ) -> None:
        """Fills in `works`, which are the calls that `scheduler` has generated for `graph`."""
        self._graph, self._sizes = graph, sizes
        self._nodes = list(scheduler.nodes)
        self._writers: dict[str, tuple[int, Any]] = {}
        self._weights: dict[str, Weights] = {}
        self._flops: dict[str, sympy.Expr | None] = {}
        self._stage_of: dict[str, int] = {}
        attribution = Attribution(lowered, scheduler.mutation_real_name)
        for index, node in enumerate(self._nodes):
            for leaf in node.get_nodes():
                self._stage_of[leaf.get_name()] = index
                self._writers.update((name, (index, leaf)) for name in leaf.get_buffer_names())
                self._weigh(leaf, attribution.weights(leaf))
        work_of = {leaf.get_name(): work for work in reversed(works) for leaf in work.leaves}
        self.stages = [self._stage(node, work_of) for node in self._nodes]
        for stage, node in zip(self.stages, self._nodes, strict=True):
            writers = (index for _, _, index, _ in self._reads(node))
            stage.inputs = [self.stages[index] for index in dict.fromkeys(writers)]
        for work in works:
            self._measure(work)

    def unfused_pairs(self, logged: Mapping[tuple[str, str], str]) -> Iterator[UnfusedPair]:
        """Each stage with those whose results it reads, and each call with the one before it."""
        previous = None
        linked = set()
        for index, stage in enumerate(self.stages):
            if stage.work is None:
                continue
            links: dict[int, tuple[Any, Any, Any]] = {}
            for reader, dep, source, writer in self._reads_through_nops(self._nodes[index]):
                # Of several reads, one by an index tensor is what rules fusion out for certain.
                if source not in links or _is_indirect(dep):
                    links[source] = writer, reader, dep
            for source, link in links.items():
                linked.add((self.stages[source].work, stage.work))
                yield self._unfused_pair(source, index, *link, logged)
        for index, stage in enumerate(self.stages):
            if stage.work is None:
                continue
            if previous is not None:
                before = self.stages[previous].work
                if before is not stage.work and (before, stage.work) not in linked:
                    last, first = self._nodes[previous].get_nodes(), self._nodes[index].get_nodes()
                    yield self._unfused_pair(previous, index, last[-1], first[0], None, logged)
            previous = index

    def _weigh(self, leaf: Any, shares: Weights) -> None:
        """Scale a leaf's shares by its cost, in units of one simple operation on one element."""
        name = leaf.get_name()
        cost: int | None = 1
        self._flops[name] = None
        if _kind(leaf) != "nop":
            self._flops[name] = costs.flops(leaf, next(reversed(dict(shares)), None))
            arithmetic = self._sizes.value(self._flops[name])
            if _kind(leaf) == "compute":
                accesses = len(leaf.read_writes.reads) + len(leaf.read_writes.writes)
                looped = self._sizes.value(costs.loop_elements(leaf))
                cost = looped and (arithmetic or 0) + 2 * accesses * looped
            else:
                cost = arithmetic
        self._weights[name] = {n: s * (cost or _UNKNOWN_SIZE) for n, s in shares.items()}

    def _sum(self, leaves: Iterable[Any]) -> Weights:
        total: dict[fx.Node, float] = {}
        for leaf in leaves:
            for node, weight in self._weights.get(leaf.get_name(), {}).items():
                total[node] = total.get(node, 0.0) + weight
        return total

    def _stage(self, node: Any, work_of: Mapping[str, Work]) -> Stage:
        leaves = node.get_nodes()
        works = (work_of.get(leaf.get_name()) for leaf in leaves)
        return Stage(
            node.get_name(), _kind(node), next(filter(None, works), None), self._sum(leaves)
        )

    def _measure(self, work: Work) -> None:
        leaves = [leaf for leaf in work.leaves if leaf.get_name() in self._stage_of]
        work.weights = self._sum(leaves)
        work.device = next((d.type for leaf in leaves if (d := leaf.get_device())), None)
        # A C++ kernel is a sequence of loops, and each goes through memory on its own.
        loops = itertools.groupby(leaves, lambda leaf: self._stage_of[leaf.get_name()])
        moved = (costs.moved_bytes(list(loop), self._graph, self._sizes) for _, loop in loops)
        work.bytes = self._graph.sizevars.simplify(sympy.Add(*moved))
        counts = [self._flops[leaf.get_name()] for leaf in leaves]
        if None not in counts:
            work.flops = self._graph.sizevars.simplify(sympy.Add(*counts))

    def _reads(self, node: Any) -> Iterator[tuple[Any, Any, int, Any]]:
        """Reader, access, the writer's stage and the writer, for what other stages have written."""
        own = self._stage_of[node.get_nodes()[0].get_name()]
        for reader in node.get_nodes():
            for dep in reader.read_writes.reads:
                index, writer = self._writers.get(dep.name, (own, None))
                if index < own and type(dep).__name__ != "WeakDep":
                    yield reader, dep, index, writer

    def _reads_through_nops(self, node: Any) -> Iterator[tuple[Any, Any, int, Any]]:
        for reader, dep, index, writer in self._reads(node):
            if self.stages[index].work:
                yield reader, dep, index, writer
            elif self.stages[index].kind == "nop":
                for _, _, source, first in self._reads_through_nops(self._nodes[index]):
                    yield reader, dep, source, first

    def _unfused_pair(
        self,
        first: int,
        second: int,
        writer: Any,
        reader: Any,
        dep: Any,
        logged: Mapping[tuple[str, str], str],
    ) -> UnfusedPair:
        one, other = self.stages[first], self.stages[second]
        assert one.work and other.work
        refusal = logged.get((one.name, other.name))
        access = self._access(writer, reader, dep)
        cause, reason = explain(
            self._candidate(one, writer), self._candidate(other, reader), access, refusal
        )
        moved = None
        if dep is not None:
            # Through a concatenation, only the writer's part of what is read.
            count = costs.buffer_elements(
                writer.node.get_name() if access == "joined" else dep.name, self._graph
            )
            moved = self._sizes.value(count * costs.item_size(dep.name, self._graph))
        ends = self._edge_nodes(writer, reader)
        return UnfusedPair(one.work, other.work, *ends, cause, reason, refusal, moved)

    def _edge_nodes(self, writer: Any, reader: Any) -> tuple[Weights, Weights]:
        """The last node that the writer computes, and the first of the reader's to use it."""
        written, read = self._sum([writer]), self._sum([reader])
        last = [node for node, weight in written.items() if weight][-1:]
        users, pending, seen = [], list(last), set()
        while pending:
            for user in pending.pop().users:
                if read.get(user):
                    users.append(user)
                elif user not in seen and not _computes(user):
                    seen.add(user)
                    pending.append(user)
        return dict.fromkeys(last, 1.0), dict.fromkeys(users[:1], 1.0) or read

    def _access(self, writer: Any, reader: Any, dep: Any) -> Access:
        if dep is None:
            return "none"
        if type(dep).__name__ == "StarDep" and reader.has_aliasing_or_mutation():
            return "overwrites"
        if type(dep).__name__ != "MemoryDep" or _kind(reader) != "compute":
            return "plain"
        if dep.name not in writer.get_buffer_names():
            return "joined"
        if _is_indirect(dep):
            return "indirect"
        touched = self._sizes.value(costs.elements(dep, reader, self._graph))
        whole = self._sizes.value(costs.buffer_elements(dep.name, self._graph))
        looped = self._sizes.value(costs.loop_elements(reader))
        if touched is None or whole is None or looped is None:
            return "plain"
        return "part" if touched < whole else "repeated" if looped > whole else "plain"

    def _candidate(self, stage: Stage, leaf: Any) -> Candidate:
        if stage.kind == "template":
            leaf = next(
                x
                for x in self._nodes[self._stage_of[leaf.get_name()]].get_nodes()
                if x.is_template()
            )
        device = leaf.get_device()
        loop = nest = ""
        weights = self._sum([leaf])
        if _kind(leaf) == "compute":
            nest = str(leaf.group[1][0])
            sizes = [leaf.node.data.get_size()]
            if leaf.is_reduction():
                sizes = [*filter(None, sizes), leaf.node.data.get_reduction_size()]
                # It is named after its last operator, which is the one that reduces.
                weights = dict([item for item in weights.items() if item[1]][-1:])
            loop = " x ".join(f"[{', '.join(map(str, size))}]" for size in sizes)
        names = operators(weights, own_names=leaf.is_extern())
        return Candidate(
            kind=stage.kind,
            op=names[0] if names else leaf.get_name(),
            device=device.type if device else None,
            loop=loop,
            nest=nest,
            reduces=bool(leaf.is_reduction()),
            beside_reduction=bool(self._nodes[self._stage_of[leaf.get_name()]].is_reduction()),
        )


def operators(weights: Weights, own_names: bool = False) -> tuple[str, ...]:
    """The operators of some nodes, the heaviest first."""
    totals: Counter[str] = Counter()
    for node, weight in weights.items():
        if weight and node.op == "call_function":
            name = target_name(node.target) if own_names else operator_name(node)
            totals[name] += weight  # type: ignore[assignment]
    return tuple(name for name, _ in totals.most_common())


def _is_indirect(dep: Any) -> bool:
    return type(dep).__name__ == "MemoryDep" and dep.is_indirect()


def _computes(node: fx.Node) -> bool:
    return node.op != "call_function" or weight_of(node) > 0


def _kind(node: Any) -> StepKind:
    if node.is_template():
        return "template"
    if node.is_extern():
        return "nop" if type(node.get_nodes()[0].node).__name__ in _NO_CALL else "extern"
    if type(node).__name__ == "NopKernelSchedulerNode":
        return "nop"
    return "fused" if len(node.get_nodes()) > 1 else "compute"
