"""A case as the text of `repro.py`. Queries run this same text, so what fails is what is saved."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from importlib.resources import files
from itertools import groupby

from msgspec.structs import replace

from .case import ARCHIVE, Case, Setup
from .graph import (
    Arg,
    Body,
    Code,
    Graph,
    Items,
    Node,
    Ref,
    Scalar,
    Size,
    Tensor,
    bodies,
    results,
    uses,
    walk,
)

HARNESS = "repro_harness"
DATA = "data"
# These need only torch and each other, and no two of them define the same name.
_HARNESS_FILES = (
    "_case/environment",
    "_torch/accelerator",
    "_torch/control_flow",
    "_torch/eager",
    "_torch/judge",
    "_torch/isolate",
    "_torch/training",
    "_torch/harness",
)
FUNCTION_HARNESS = "_case/records", "_torch/accelerator", "_torch/calls"
_HARNESS_HEADER = '''\
"""Compiles, runs and judges the program of repro.py. Written by aoti-minifier; needs only torch."""

from __future__ import annotations
'''

_STRIDED = '''\
def strided(values, stride, offset=0):
    """The same values in another memory layout."""
    span = sum((size - 1) * step for size, step in zip(values.shape, stride))
    result = values.new_zeros(offset + span + 1).as_strided(values.shape, stride, offset)
    once = tuple(slice(None) if step else slice(1) for step in stride)
    result[once] = values[once]
    return result'''

_LOAD = f"""\
def load(name):
    return torch.load(Path(__file__).parent / "{DATA}" / name, mmap=True, weights_only=True)"""

# A repro needs only torch, so it cannot call this package's loader.
_IMPORT_FILE = '''\
def import_file(path):
    """Load this file, or a copy beside this script, and never another module of its name."""
    file = Path(path) if Path(path).exists() else Path(__file__).with_name(Path(path).name)
    if not file.exists():
        raise ImportError(f"{path} is missing; put a copy of it beside this script")
    if file.stem not in sys.modules:
        sys.path.insert(0, str(file.parent))
        spec = importlib.util.spec_from_file_location(file.stem, file)
        sys.modules[file.stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[file.stem])
    loaded = getattr(sys.modules[file.stem], "__file__", None)
    if not loaded or not file.samefile(loaded):
        raise ImportError(f"cannot import {file}: {sys.modules[file.stem]} has its name")'''


def harness_source(names: Iterable[str] = _HARNESS_FILES) -> str:
    """The code that judges a query, as the one file that lies beside `repro.py`."""
    parts = [(files("aoti_minifier") / f"{name}.py").read_text("utf-8") for name in names]
    own_import = re.compile(r"^from (\.|__future__)\S* import (\([^)]*\)|.*)\n", re.MULTILINE)
    return "\n\n".join([_HARNESS_HEADER, *(own_import.sub("", part) for part in parts)])


def repro_source(case: Case, heading: str = "", limits: dict[str, float] | None = None) -> str:
    """The whole file. `limits` are the seconds after which a stage counts as hanging."""
    options = "".join(
        [
            f", target={target_source(case.setup)}" if case.setup.target != "aoti" else "",
            f", limits={limits!r}" if limits else "",
            ", backward=True" if case.setup.backward else "",
        ]
    )
    main = f"""\
if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parent))
    import {HARNESS}

    sys.exit({HARNESS}.main(export, SETTINGS{options}))"""
    return as_comment(heading) + program_source(case, main) + "\n"


def as_comment(text: str) -> str:
    return "".join(f"# {line}".rstrip() + "\n" for line in map(_plain, text.splitlines()))


def target_source(setup: Setup) -> str:
    return "BACKEND" if setup.backend else quote(setup.target)


def program_source(case: Case, ending: str = "", *, observed: bool = False) -> str:
    """Source that defines `export()` and `SETTINGS`, then `ending`.

    An `observed` module hands each value to a global function, `observe(name, value)`.
    """
    if case.graph is not None:
        blocks = _module(case.graph, case.setup.strict, observed)
    else:
        path = f'Path(__file__).parent / "{DATA}" / "{ARCHIVE}"'
        blocks = [f"def export():\n    return torch.export.load({path})"]
    settings = "".join(f"    {quote(k)}: {v},\n" for k, v in case.setup.settings.items())
    blocks.append("SETTINGS = {" + (settings and "\n" + settings) + "}")
    blocks[-1] += f"\nBACKEND = {case.setup.backend}" if case.setup.backend else ""
    text = "\n\n\n".join(filter(None, [*blocks, ending]))
    helpers = [h for h, call in ((_LOAD, 'load("'), (_STRIDED, "strided(")) if _calls(text, call)]
    text = "\n\n\n".join([*helpers, text])
    return _header(case.setup, text) + "\n\n\n" + text


def forward_source(graph: Graph) -> list[str]:
    """The statements of the module's `forward`."""
    return _forward(graph, observed=False)


def _calls(text: str, call: str) -> bool:
    return re.search(r"(?<![\w.])" + re.escape(call), text) is not None


def _header(setup: Setup, text: str) -> str:
    before = [
        *(f"os.environ.setdefault({quote(k)}, {quote(v)})" for k, v in setup.environment.items()),
        *(f"sys.path.append({quote(path)})" for path in setup.paths),
    ]
    loader = [f"\n{_IMPORT_FILE}\n"] if setup.import_files else []
    everything = "\n".join([*loader, *before, *setup.statements, text])
    standard = [
        f"import {name}"
        for name in ("importlib.util", "math", "operator", "os", "pickle", "sys")
        if _calls(everything, name + ".")
    ]
    if loader or "Path(" in text:
        standard.append("from pathlib import Path")
    modules = ["import torch"]
    for name in setup.imports:
        if name in setup.import_files:
            modules.append(f"import_file({quote(setup.import_files[name])})")
        modules.append(f"import {name}")
    if "torch.ops.prims." in text or "torch.ops.inductor." in text:
        modules.append("import torch._inductor.lowering")  # registers Inductor's own operators
    if "torch._functorch.config" in everything:
        modules.append("import torch._functorch.config")
    threads = [f"torch.set_num_threads({setup.threads})"] if setup.threads else []
    groups = [standard, loader, before, modules, [*threads, *setup.statements]]
    return "\n\n".join("\n".join(group) for group in groups if group)


def _module(graph: Graph, strict: bool, observed: bool) -> list[str]:
    tensors = graph.inputs()
    inputs = {name: t for name, t in tensors.items() if t.role == "input"}
    lines = ["class Repro(torch.nn.Module):"]
    if weights := [_weight(name, t) for name, t in tensors.items() if t.role != "input"]:
        lines += _indent(["def __init__(self):", *_indent(["super().__init__()", *weights]), ""])
    signature = f"def forward({', '.join(['self', *inputs])}):"
    lines += _indent([signature, *_indent(_forward(graph, observed))])

    written = any(node.mutates for node in walk(graph.nodes))
    build = [f"{name} = {_tensor(t, written)}" for name, t in inputs.items()]
    regions = {b.name for n in walk(graph.nodes) if n.op == "invoke_subgraph" for b in bodies(n)}
    options = ", strict=True" if strict or regions else ""  # the other mode inlines regions
    export = ["torch.manual_seed(0)"]
    if any(any(t.symbols) for t in inputs.values()):
        export += [
            "dynamic = {",
            *_indent(f"{quote(name)}: {_dynamic(t, graph)}," for name, t in inputs.items()),
            "}",
        ]
        options += ", dynamic_shapes=dynamic"
    if any(t.traced_shape != t.shape for t in inputs.values()):
        zeros = [f"{name}.new_zeros({list(t.traced_shape)})" for name, t in inputs.items()]
        export += [
            "# It is compiled for other sizes than it runs with.",
            f"{_tuple(list(inputs))} = given = inputs()",
            f"program = torch.export.export(Repro(), {_tuple(zeros)}{options})",
            "program._example_inputs = given, {}",
            "return program",
        ]
    else:
        export.append(f"return torch.export.export(Repro(), inputs(){options})")
    functions = {body.name: _function(body) for node in walk(graph.nodes) for body in bodies(node)}
    for name in regions:
        functions[name] = "@torch.compiler.nested_compile_region\n" + functions[name]
    return [
        *functions.values(),
        "\n".join(lines),
        "\n".join(["def inputs():", *_indent([*build, f"return {_tuple(list(inputs))}"])]),
        "\n".join(["def export():", *_indent(export)]),
    ]


def _forward(graph: Graph, observed: bool) -> list[str]:
    tensors = graph.inputs()
    outside = {name: f"self.{name}" for name, t in tensors.items() if t.role != "input"}
    sizes = {
        symbol: f"{name}.shape[{dim}]"
        for name, t in reversed(tensors.items())
        for dim, symbol in enumerate(t.symbols)
        if symbol and t.role == "input"
    }
    for name in graph.free_names():
        if isinstance(value := graph.values.get(name), Scalar):
            outside[name] = sizes.get(value.symbol, value.text)

    def spell(name: str) -> str:
        return outside.get(name, name)

    if not observed:
        outputs = [spell(name) for name in graph.outputs]
        returned = outputs[0] if len(outputs) == 1 else _tuple(outputs)
        return [*_statements(graph.nodes, spell), f"return {returned}"]

    last_use = {n: node.name for node in graph.nodes for n in [*results([node]), *uses(node)]}

    def after(node: Node) -> list[str]:
        touched = dict.fromkeys([*uses(node), *results([node])])
        dead = [n for n in touched if last_use[n] == node.name and n not in outside]
        seen = [f"observe({quote(name)}, {name})" for name in results([node])]
        return seen + [f"del {name}" for name in dead]

    first = [f"observe({quote(name)}, {spell(name)})" for name in tensors]
    return [*first, *_statements(graph.nodes, spell, after), "return"]


def _function(body: Body) -> str:
    returned = _arg(body.returns, str)
    if isinstance(body.returns, Items):
        returned = _tuple([_arg(item, str) for item in body.returns.items])
    lines = [*_statements(body.nodes, str), f"return {returned}"]
    return "\n".join([f"def {body.name}({', '.join(body.parameters)}):", *_indent(lines)])


def _statements(
    nodes: Iterable[Node],
    spell: Callable[[str], str],
    after: Callable[[Node], list[str]] = lambda node: [],
) -> list[str]:
    lines, source = [], ""
    for (autocast, no_grad), group in groupby(nodes, lambda node: (node.autocast, node.no_grad)):
        block = []
        for node in group:
            if node.source and node.source != source:
                block.append(f"# {_plain(node.source)}")
            source = node.source
            block += [_statement(node, spell), *after(node)]
        modes = [f"torch.autocast({autocast})"] * bool(autocast) + ["torch.no_grad()"] * no_grad
        lines += [f"with {', '.join(modes)}:", *_indent(block)] if modes else block
    return lines


def _statement(node: Node, spell: Callable[[str], str]) -> str:
    args = [_arg(arg, spell) for arg in node.args]
    every = [*args, *(f"{key}={_arg(arg, spell)}" for key, arg in node.kwargs)]
    operands = [f"({text})" if text.startswith("-") else text for text in args]
    call = node.call.format(*operands, args=", ".join(every), rest=", ".join(every[1:]))
    if not results([node]):
        return call
    if node.unpack:
        return f"{', '.join(node.results)}{',' * (len(node.results) == 1)} = {call}"
    return f"{node.results[0]} = {call}"


def _arg(arg: Arg, spell: Callable[[str], str]) -> str:
    match arg:
        case Ref(name):
            return spell(name)
        case Code(text):
            return text
        case Size(value):
            return str(value)
        case Items(items):
            return f"[{', '.join(_arg(item, spell) for item in items)}]"
        case Body(name):
            return name


def _weight(name: str, tensor: Tensor) -> str:
    wrapper = {
        "parameter": f"torch.nn.Parameter({{}}, requires_grad={tensor.requires_grad})",
        "buffer": "torch.nn.Buffer({})",
    }.get(tensor.role, "{}")
    return f"self.{name} = {wrapper.format(_tensor(replace(tensor, requires_grad=False)))}"


def _tensor(t: Tensor, written: bool = False) -> str:
    """A tensor that needs a gradient and may be `written` to must not be a leaf."""
    dtype = "" if t.dtype == "float32" else f", dtype=torch.{t.dtype}"
    shape = str(list(t.shape))
    if t.recorded:
        text = f"torch.tensor({t.literal}{dtype})" if t.literal else f"load({quote(t.file)})"
        if t.crop and t.shape:
            spans = (f":{n}" if t.crop == "head" else f"-{n}:" for n in t.shape)
            text += f"[{', '.join(spans)}].clone(memory_format=torch.contiguous_format)"
    elif "int" in t.dtype or t.dtype == "bool":
        low, high = t.bounds
        text = f"torch.randint({low}, {min(high + 1, 2**63 - 1)}, {shape}{dtype})"
    elif t.dtype.startswith("float8"):
        text = f"torch.randn({shape}).to(torch.{t.dtype})"
    else:
        text = f"torch.randn({shape}{dtype})"
    if t.device != "cpu":
        text += f".to({quote(t.device)})"
    if t.requires_grad:
        text += ".requires_grad_()" + ".clone()" * written
    if t.strided and t.numel:
        stride = t.stride if t.stride is not None else contiguous_stride(t.shape)
        text = f"strided({text}, {list(stride)}{f', {t.offset}' if t.offset else ''})"
    return text


def contiguous_stride(shape: tuple[int, ...]) -> tuple[int, ...]:
    stride, step = [], 1
    for size in reversed(shape):
        stride.append(step)
        step *= max(size, 1)
    return tuple(reversed(stride))


def _dynamic(tensor: Tensor, graph: Graph) -> str:
    def dim(symbol: str) -> str:
        low, high = graph.ranges.get(symbol, (0, None))
        bounds = [f"min={low}"] * (low > 2) + [f"max={high}"] * (high is not None)
        # AUTO lets export work out again how the dimensions of a part of the graph are related.
        return "torch.export.Dim.AUTO" + (f"({', '.join(bounds)})" if bounds else "")

    dims = [f"{index}: {dim(symbol)}" for index, symbol in enumerate(tensor.symbols) if symbol]
    return "{" + ", ".join(dims) + "}" if dims else "None"


def _tuple(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _indent(lines: Iterable[str]) -> list[str]:
    return [line and "    " + line for line in lines]


def quote(text: str) -> str:
    quoted = repr(text)
    return quoted if '"' in text or "'" in text else f'"{quoted[1:-1]}"'


def _plain(text: str) -> str:
    """`text` as one line that is safe in a comment, where Python also looks for an encoding."""
    line = "".join(c if c.isprintable() else " " for c in text)
    return re.sub(r"coding(?=[:=])", "coding ", line)
