"""The typed model of a trace. Stored as JSON under the same names, so new fields need defaults."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from .times import Memory, Part, Peaks, RunTime

GraphKind = Literal["inference", "forward", "backward"]
CallKind = Literal["cpp", "triton", "template", "extern", "fallback"]
StepKind = Literal["extern", "template", "nop", "compute", "fused"]
Bound = Literal["compute", "memory", "overhead"]

# A rule of thumb for where the machine's own peaks are not known. Current CPUs and GPUs need
# about ten FLOPs a byte or more to be limited by arithmetic.
COMPUTE_BOUND_FLOPS_PER_BYTE = 8
OVERHEAD_BOUND_BYTES = 32 * 1024
# A call that reaches less than this share of both peaks is limited by something else.
NEAR_PEAK = 0.15
_MODEL_PARTS: tuple[Part, ...] = ("kernels", "model", "optimizer")


class Frame(Struct, frozen=True):
    file: str
    line: int
    function: str


CALLER = Frame("", 0, "")
"""While recording, stands for the line that called a model made only of torch's own modules."""


class Source(Struct, frozen=True):
    """A line of the user's, and its estimated share of a call's work."""

    file: str
    line: int
    module: str | None = None
    share: float = 1.0
    inferred: bool = False
    """The compiler kept no line for this work, so it is that of the nearest node that has one."""


class Call(Struct, frozen=True, kw_only=True):
    """One place in the generated code where a kernel is called."""

    kernel: str
    kind: CallKind
    device: str | None = None
    code_line: int
    """Its line in the graph's `code_file`."""
    sources: tuple[Source, ...] = ()
    """The most relevant first."""
    modules: dict[str, float] = {}
    """Module path to estimated share of the work."""
    nodes: tuple[str, ...] = ()
    """The post-grad nodes that it computes."""
    bytes: int | None = None
    flops: int | None = None
    time_us: float | None = None
    """Mean over `runs`."""
    runs: int = 0
    """How often it ran while profiled, the first time left out."""
    quick_us: float | None = None
    """Its time in a quick run of its graph."""
    peaks: Peaks | None = None
    """Those of its device, if it was timed."""

    @property
    def total_us(self) -> float:
        return (self.time_us or 0.0) * self.runs

    @property
    def gb_per_s(self) -> float | None:
        return giga_rate(self.bytes, self.time_us)

    @property
    def gflops_per_s(self) -> float | None:
        return giga_rate(self.flops, self.time_us)

    @property
    def bound(self) -> Bound | None:
        """What most likely limits it. None if that is unknown, or none of the three."""
        if self.bytes is None or self.flops is None:
            return None
        if self.bytes < OVERHEAD_BOUND_BYTES:
            return "overhead"
        if self.peaks and self.quick_us:
            compute = self.flops / self.quick_us / 1e3 / self.peaks.gflops_per_s
            memory = self.bytes / self.quick_us / 1e3 / self.peaks.gb_per_s
            if max(compute, memory) < NEAR_PEAK:
                return None
            return "compute" if compute > memory else "memory"
        return "compute" if self.flops >= COMPUTE_BOUND_FLOPS_PER_BYTE * self.bytes else "memory"


class Unfused(Struct, frozen=True, kw_only=True):
    """Two neighbours that were not fused. In one C++ kernel, they are two separate loops."""

    first: int
    """Index into the graph's calls."""
    second: int
    first_source: Source | None
    second_source: Source | None
    cause: str
    reason: str
    logged: str | None = None
    """The reason that Inductor logged, if any."""
    bytes: int | None = None
    """What the first writes to memory for the second to read."""


class Origin(Struct, frozen=True):
    """Where in the user's program a node came from."""

    stack: tuple[Frame, ...]
    """Outermost first; the last frame is the node's own line."""
    module: str | None = None
    pre_grad: tuple[str, ...] = ()
    inferred: bool = False


class Node(Struct, frozen=True):
    """A node of the post-grad FX graph. In a subgraph its name is `subgraph.name`."""

    name: str
    op: str
    value: str = ""
    inputs: tuple[str, ...] = ()
    origins: tuple[int, ...] = ()
    """Indices into the graph's origins: its own, then those of operators fused into it."""
    arguments: str = ""
    """Its constants, and `%n` for the n-th of its inputs."""


class Step(Struct, frozen=True, kw_only=True):
    """A node of Inductor's scheduler after fusion."""

    name: str
    kind: StepKind
    call: int | None = None
    ops: tuple[str, ...] = ()
    value: str = ""
    inputs: tuple[int, ...] = ()
    """Indices of the steps whose results it reads."""
    source: Source | None = None


class Layout(Struct, frozen=True):
    dtype: str
    device: str
    size: tuple[str, ...]
    stride: tuple[str, ...] | None


class Choice(Struct, frozen=True):
    name: str
    description: str
    time_us: float | None
    """None if the choice failed."""


class Autotuning(Struct, frozen=True):
    op: str
    inputs: tuple[Layout, ...]
    choices: tuple[Choice, ...]
    """The fastest first."""
    source: Source | None = None


class Graph(Struct, frozen=True, kw_only=True):
    """A graph that Inductor compiled or loaded from its cache."""

    id: str = ""
    """Also the name of its folder under `graphs/`."""
    rank: int = 0
    kind: GraphKind
    compile_id: str = ""
    root_module: str | None = None
    """The class that module paths start from."""
    aot: bool = False
    cached: bool | None = False
    """None if a log does not say."""
    failed: bool = False
    code_file: str = "output_code.py"
    settings: dict[str, str] = {}
    """Inductor's settings that had been assigned, with their values as Python text."""
    runs: int = 0
    spread: tuple[float, float] | None = None
    """The time of a quick run and of a slow one, as factors of the mean."""
    calls: tuple[Call, ...] = ()
    unfused: tuple[Unfused, ...] = ()
    autotuning: tuple[Autotuning, ...] = ()
    steps: tuple[Step, ...] = ()
    nodes: tuple[Node, ...] = ()
    origins: tuple[Origin, ...] = ()

    @property
    def total_us(self) -> float:
        return sum(call.total_us for call in self.calls)


class GraphBreak(Struct, frozen=True, kw_only=True):
    reason: str
    file: str | None
    line: int | None
    details: str = ""
    hints: tuple[str, ...] = ()
    runs_eager: bool = False
    """Dynamo could not resume after it, so a whole function runs uncompiled."""
    count: int = 1


class Recompile(Struct, frozen=True, kw_only=True):
    reason: str
    file: str | None
    line: int | None
    """The line that the failed guard came from, or else the call that failed it."""
    function: str
    compile_id: str
    guards: tuple[str, ...] = ()
    """The failed guard of each earlier compile."""
    hit_limit: bool = False


class Failure(Struct, frozen=True, kw_only=True):
    reason: str
    file: str | None
    line: int | None
    error: str
    """The exception's class."""
    compile_id: str
    details: str = ""
    traceback: str = ""


class FixedSize(Struct, frozen=True):
    """A size that was dynamic until a line needed its value."""

    source: str
    """As in `x.size()[2]`."""
    file: str
    line: int


class Compile(Struct, kw_only=True):
    """One frame that Dynamo compiled, with its backward, or one AOTInductor compile."""

    id: str
    rank: int = 0
    function: str = ""
    module: str | None = None
    """The class of the module that the function works on."""
    file: str | None = None
    line: int | None = None
    started: float | None = None
    finished: bool = False
    phases: dict[str, float] = {}
    """Seconds in each phase, nested phases left out."""
    graphs: list[str] = []
    graph_breaks: list[GraphBreak] = []
    recompile: Recompile | None = None
    failure: Failure | None = None
    fixed_sizes: list[FixedSize] = []
    cache_bypass: str | None = None
    """Why torch does not cache it."""

    @property
    def seconds(self) -> float | None:
        return sum(self.phases.values()) or None


class Gap(Struct, frozen=True):
    """A part of the trace that could not be collected."""

    part: str
    reason: str


class Process(Struct, kw_only=True):
    name: str
    rank: int
    world_size: int | None = None
    torch: str | None = None
    python: str | None = None
    compiles: list[str] = []
    """The names of its folders under `compiles/`."""
    gaps: list[Gap] = []
    run_time: RunTime | None = None
    memory: Memory | None = None


class Trace(Struct, frozen=True, kw_only=True):
    format: int
    command: tuple[str, ...]
    exit_code: int | None
    """Negative for a signal; None if not known."""
    profiled: bool
    imported: bool
    """Made from `TORCH_TRACE` logs."""
    graphs: tuple[Graph, ...]
    graph_breaks: tuple[GraphBreak, ...]
    recompiles: tuple[Recompile, ...]
    failures: tuple[Failure, ...]
    compiles: tuple[Compile, ...]
    processes: tuple[Process, ...]
    gaps: tuple[Gap, ...]

    @property
    def run_time(self) -> RunTime | None:
        """With `--profile`: that of the lowest rank's process with the most time in its model."""
        found = [(p.rank, p.run_time) for p in self.processes if p.run_time]
        found.sort(key=lambda it: (it[0], -sum(it[1].parts.get(p, 0) for p in _MODEL_PARTS)))
        return found[0][1] if found else None

    @property
    def memory(self) -> Memory | None:
        """With `--memory`: that of the process with the highest peak."""
        found = (process.memory for process in self.processes if process.memory)
        return max(found, key=lambda it: (it.device != "cpu", it.peak_bytes), default=None)

    def calls_at(self, file: str, line: int) -> list[tuple[Graph, Call]]:
        """The calls that do work for a line, or for code that the line calls.

        `file` is a whole path or its last parts.
        """
        found = []
        for graph in self.graphs:
            origins = {
                index
                for index, origin in enumerate(graph.origins)
                if any(f.line == line and path_matches(f.file, file) for f in origin.stack)
            }
            nodes = {node.name for node in graph.nodes if not origins.isdisjoint(node.origins)}
            found += [(graph, call) for call in graph.calls if not nodes.isdisjoint(call.nodes)]
        return found


def path_matches(path: str, ending: str) -> bool:
    path, ending = path.replace("\\", "/"), ending.replace("\\", "/").removeprefix("./")
    return path == ending or path.endswith("/" + ending)


def giga_rate(amount: float | None, time_us: float | None) -> float | None:
    return amount / time_us / 1e3 if amount is not None and time_us else None
