"""Changes that may avoid a fault, each as an edit of a case and as Python for the user."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import PurePath

from msgspec import Struct

from .._case.case import Case, Setup
from .._case.script import as_comment
from .._case.watching import Place

PASS, CODEGEN = "Inductor pass", "code generation"
# Each turns off one optimisation, with its stage if it has one. The cheapest in speed come first.
SETTINGS: list[tuple[str, dict[str, object]]] = [
    (CODEGEN, {"inplace_buffers": False}),
    (CODEGEN, {"allow_buffer_reuse": False}),
    (PASS, {"joint_graph_constant_folding": False}),
    ("", {"layout_optimization": False}),
    (CODEGEN, {"split_reductions": False}),
    ("", {"emulate_precision_casts": True}),
    (CODEGEN, {"epilogue_fusion": False}),
    (PASS, {"pattern_matcher": False}),
    (CODEGEN, {"cpp.enable_tiling_heuristics": False}),
    (CODEGEN, {"triton.persistent_reductions": False}),
    (CODEGEN, {"max_fusion_size": 1}),
    (CODEGEN, {"realize_opcount_threshold": 0, "realize_reads_threshold": 0, "max_fusion_size": 1}),
    (CODEGEN, {"cpp.simdlen": 1}),
    (PASS, {"use_pre_grad_passes": False}),
    (PASS, {"use_joint_graph_passes": False}),
    (PASS, {"use_post_grad_passes": False}),
    (CODEGEN, {"cpp.threads": 1}),
]
CHEAP_SETTINGS = 5  # the first so many cost less than most fallbacks
MOST_VERIFIED = 3  # how many that avoid the fault in the repro are tried on the user's own


class Remedy(Struct, frozen=True):
    description: str
    add: dict[str, str] = {}  # Inductor's settings
    drop: str = ""
    statements: tuple[str, ...] = ()
    uncompiles: bool = False

    def applied(self, case: Case) -> Case:
        setup = case.setup
        settings = {k: v for k, v in setup.settings.items() if k != self.drop} | self.add
        return case.with_setup(settings=settings, statements=setup.statements + self.statements)

    def for_configs(self) -> str:
        """Python for the dictionary that is given to AOTInductor."""
        if self.drop:
            return f"del inductor_configs[{self.drop!r}]"
        lines = [f"inductor_configs[{key!r}] = {value}" for key, value in self.add.items()]
        return "\n".join([*lines, *self.statements])

    def for_script(self, setup: Setup) -> str:
        """Python for the top of a script. What the script sets itself must be overridden."""
        lines = ["import torch._inductor.config" if self.add or self.drop else "import torch"]
        entry = "torch._inductor.config._config[{!r}]".format
        if self.drop:
            lines.append(f"_setting = {entry(self.drop)}")
            lines.append("_setting.env_value_force = _setting.default")
        for key, value in self.add.items():
            overrides = key in setup.settings
            name = f"{entry(key)}.env_value_force" if overrides else f"torch._inductor.config.{key}"
            lines.append(f"{name} = {value}")
        heading = as_comment(f"Works around a compiler bug: {self.description}.")
        return heading + "\n".join([*lines, *self.statements]) + "\n"


def setting(*groups: dict[str, object]) -> Remedy:
    add = {key: repr(value) for group in groups for key, value in group.items()}
    return Remedy("set " + ", ".join(f"{key}={value}" for key, value in add.items()), add)


def all_settings_of(stage: str) -> Remedy:
    return setting(*(group for own, group in SETTINGS if own == stage))


def own_settings(setup: Setup) -> list[Remedy]:
    return [Remedy(f"leave out the setting {key}", drop=key) for key in setup.settings]


def settings(on_cpu: bool) -> list[Remedy]:
    other = "triton." if on_cpu else "cpp."
    return [setting(group) for _, group in SETTINGS if not any(k.startswith(other) for k in group)]


def fallback(op: str, statements: tuple[str, ...]) -> Remedy:
    return Remedy(f"run {op} as a fallback", statements=statements)


def _config(description: str, module: str, **values: object) -> Remedy:
    lines = [f"torch.{module}.config.{name} = {value!r}" for name, value in values.items()]
    return Remedy(description, statements=(f"import torch.{module}.config", *lines))


def before_inductor(case: Case) -> Iterator[Remedy]:
    ops = " ".join(case.graph.ops()) if case.graph else ""
    if any("autocast" in statement for statement in case.setup.statements):
        description = "trace each backward without the forward's autocast"
        yield _config(description, "_functorch", backward_pass_autocast="off")
    if "invoke_subgraph" in ops:
        yield _config("inline nested compile regions", "_dynamo", inline_invoke_subgraph=True)
    if case.setup.backward:
        yield _config("keep common subexpressions in training graphs", "_functorch", cse=False)


PLAIN_ATTENTION = Remedy(
    "compute attention without its fused kernels",
    statements=(
        "torch.backends.cuda.enable_flash_sdp(False)  # on the CPU too",
        "torch.backends.cuda.enable_mem_efficient_sdp(False)",
        'torch.compiler.config.cache_key_tag += "math"  # or cached code would be used',
    ),
)
STATIC_SHAPES = Remedy(
    "compile anew for each size and each float, up to Dynamo's limit on recompiles",
    statements=(
        "import torch._dynamo",
        "torch._dynamo.config.specialize_float = True",
        "torch._dynamo.config._config['automatic_dynamic_shapes'].env_value_force = False",
        "torch._dynamo.config._config['assume_static_by_default'].env_value_force = True",
    ),
)
_GRAPH_BREAKS = """
def _with_graph_breaks(*args, _compile=torch.compile, **options):
    return _compile(*args, **options | {"fullgraph": False})

torch.compile = _with_graph_breaks"""
GRAPH_BREAKS = Remedy("allow graph breaks", statements=(_GRAPH_BREAKS,))
OTHER_EXPORT = Remedy(
    "export in the other of the two modes, strict and non-strict",
    statements=(
        """
def _other_mode(*args, strict=False, _export=torch.export.export, **options):
    return _export(*args, strict=not strict, **options)

torch.export.export = _other_mode""",
    ),
)


def without_function(place: Place, fullgraph: bool) -> Remedy:
    """The graph breaks around it, and what it calls is compiled apart."""
    # The user may rename their own files, while a library's functions often share a name.
    in_file = f" and code.co_filename.endswith({PurePath(place.file).name!r})"
    in_file *= "-packages" in place.file
    code = f"""\
from torch._dynamo import trace_rules

def _skipping(function, *args, _check=trace_rules.check_verbose, **kwargs):
    code = function.get_code() if hasattr(function, "get_code") else function
    if getattr(code, "co_qualname", "") == {place.function!r}{in_file}:
        return trace_rules.SkipResult(True, "it is compiled wrongly")
    return _check(function, *args, **kwargs)

trace_rules.check_verbose = _skipping"""
    statements = (code, _GRAPH_BREAKS) if fullgraph else (code,)
    return Remedy(f"leave {place.function} uncompiled", statements=statements, uncompiles=True)


def without_graphs(place: Place, line: str) -> Remedy:
    """Run in eager mode each graph that holds this line of code."""
    code = f"""\
from torch._dynamo.output_graph import OutputGraph

def _eager_if_faulty(output, module, inputs, _compile=OutputGraph.call_user_compiler):
    graphs = [inner.graph for inner in module.modules() if hasattr(inner, "graph")]
    traces = [node.stack_trace or "" for graph in graphs for node in graph.nodes]
    if any({line!r} in trace for trace in traces):
        output.compiler_fn = torch._dynamo.lookup_backend("eager")
    return _compile(output, module, inputs)

OutputGraph.call_user_compiler = _eager_if_faulty"""
    description = f"run the faulty graph of {place.function} in eager mode"
    return Remedy(description, statements=(code,), uncompiles=True)


def without_compile(place: Place) -> Remedy:
    """For a function that is given to torch.compile itself."""
    code = f"""
def _compile_the_rest(model=None, _compile=torch.compile, **options):
    if model is None:
        return lambda model: _compile_the_rest(model, **options)
    owner = getattr(model, "__self__", model)
    names = [getattr(x, "__qualname__", "") for x in (model, getattr(owner, "forward", None))]
    return model if {place.function!r} in names else _compile(model, **options)

torch.compile = _compile_the_rest"""
    return Remedy(f"leave {place.function} uncompiled", statements=(code,), uncompiles=True)
