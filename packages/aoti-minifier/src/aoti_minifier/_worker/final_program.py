"""Makes a minified program readable, and lists its operators and the versions in use."""

from __future__ import annotations

import linecache
import operator
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from msgspec.structs import replace
from torch._inductor.cpp_builder import get_cpp_compiler
from torch.export import ExportedProgram

from .._case.graph import Graph, Node, Ref
from .._common.frames import parse_frames
from .._common.text import first_line
from .._torch.eager import flat_inputs
from .._torch.from_fx import op_name

# Each spelling costs an export.
MOST_REWRITTEN = 30


def with_public_calls(graph: Graph, export: Callable[[Graph], ExportedProgram]) -> Graph:
    """Write `torch.relu(x)` for `torch.ops.aten.relu.default(x)` where that exports the same."""
    if len(graph.nodes) > MOST_REWRITTEN:
        return graph
    expected = str(export(graph).graph)
    nodes = list(graph.nodes)

    def adopt(index: int, node: Node) -> bool:
        changed = replace(graph, nodes=(*nodes[:index], node, *nodes[index + 1 :]))
        with suppress(Exception):  # this spelling takes other arguments
            if str(export(changed).graph) == expected:
                nodes[index] = node
        return nodes[index] is node

    for index, node in enumerate(graph.nodes):
        any(adopt(index, replace(node, call=call)) for call in _spellings(node))
        for default in ("pin_memory", "device", "layout"):
            kwargs = tuple(item for item in nodes[index].kwargs if item[0] != default)
            if kwargs != nodes[index].kwargs:
                adopt(index, replace(nodes[index], kwargs=kwargs))
    return replace(graph, nodes=tuple(nodes))


def _spellings(node: Node) -> Iterator[str]:
    if node.op == "cond":
        yield node.call.replace("torch.ops.higher_order.", "torch.")
    if not node.op.startswith("aten."):
        return
    name = node.op.split(".")[1]
    if hasattr(torch, name):
        yield f"torch.{name}({{args}})"
    if hasattr(torch.nn.functional, name):
        yield f"torch.nn.functional.{name}({{args}})"
    if hasattr(torch.Tensor, name) and node.args and isinstance(node.args[0], Ref):
        yield f"{{0}}.{name}({{rest}})"


def clean_up(program: ExportedProgram) -> bool:
    """Point nodes back at the user's lines, and drop the checks that export adds to each cast.

    Returns whether any were dropped.
    """
    dropped = False
    for module in program.graph_module.modules():
        for node in list(module.graph.nodes):
            if node.target is torch.ops.aten._assert_tensor_metadata.default:
                module.graph.erase_node(node)
                dropped = True
            elif trace := node.meta.get("stack_trace"):
                node.meta["stack_trace"] = _user_trace(trace)
        module.recompile()
    return dropped


def _user_trace(trace: str) -> str:
    frames = [frame for frame in parse_frames(trace) if re.search(r"repro\d*\.py$", frame.file)]
    for frame in frames[-1:]:
        for line in reversed(linecache.getlines(frame.file)[: frame.line]):
            if found := re.match(r" +# (.+?):(\d+)(?:: (.*))?$", line):
                return f'File "{found[1]}", line {found[2]}, in forward\n    {found[3] or ""}\n'
    return 'File "repro.py", line 1, in forward\n'


def operators(program: ExportedProgram) -> list[str]:
    calls = (node.target for node in program.graph.nodes if node.op == "call_function")
    return [op_name(target) for target in calls if target is not operator.getitem]


def versions(program: ExportedProgram) -> dict[str, str]:
    compiler = subprocess.run([get_cpp_compiler(), "--version"], capture_output=True, text=True)
    processor = platform.machine()
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            processor = found[1]
    found_versions = {
        "torch": f"{torch.__version__} ({torch.version.git_version[:10]})",
        "python": platform.python_version(),
        "system": platform.platform(),
        "compiler": first_line(compiler.stdout),
        "cpu": f"{processor}, {torch.backends.cpu.get_cpu_capability()}",
        "threads": str(torch.get_num_threads()),
    }
    tensors = [*flat_inputs(program), *program.state_dict.values()]
    for device in {x.device for x in tensors if isinstance(x, torch.Tensor)}:
        if device.type in ("cpu", "meta"):
            continue
        name_of = getattr(torch.get_device_module(device), "get_device_name", str)
        found_versions[str(device)] = name_of(device)
        if device.type == "cuda":
            found_versions["cuda"] = str(torch.version.cuda or torch.version.hip)
        elif version := getattr(sys.modules.get(f"torch_{device.type}"), "__version__", None):
            found_versions[f"torch_{device.type}"] = str(version)
        with suppress(ImportError):
            import triton

            found_versions["triton"] = triton.__version__
    return found_versions
