"""The ways to run a model. Each is Python code that changes `model` in place.

The code that is timed is the code that the user gets.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from importlib import metadata, resources
from importlib.util import find_spec
from typing import NamedTuple

from .._common.text import error_line
from .result import EAGER, Workload

GROUP = "inductor_trace.candidates"
COMPILE = "compile"
# Where Inductor can record a graph's launches and replay them.
_REPLAYING = ("cuda", "npu")
_FREEZE = (
    "import torch._inductor.config\n"
    "torch._inductor.config.freezing = True  # Later changes of the weights have no effect.\n"
)
_STATIC_CACHE = 'model.generation_config.cache_implementation = "static"\n'
_BFLOAT16 = 'import torch\nmodel.forward = torch.autocast("{}", torch.bfloat16)(model.forward)\n'


class Offer(NamedTuple):
    name: str
    code: str
    lower_precision: bool = False
    only_after: str | None = None
    """A cheaper relative. If that is no faster than eager, this one is not tried."""
    variant_of: str | None = None
    """A relative of about its speed. If that gains but is far behind, this one is not tried."""

    @property
    def is_whole_compile(self) -> bool:
        return "model.compile(" in self.code and "backend=" not in self.code


def offers(
    work: Workload, own: Mapping[str, str], precision: bool, memory_limit: bool
) -> tuple[list[Offer], list[str]]:
    """In the order in which to try them, and notes on those that could not be offered."""
    notes: list[str] = []
    found = [Offer(*item) for item in own.items()]
    whole, costly = _inductor(work, memory_limit)
    found += [whole[0], *_onnxruntime(work, notes), *_from_packages(work, notes), *whole[1:]]
    if precision:
        found += _lower_precision(work)
    by_name = {EAGER: Offer(EAGER, "")}
    for offer in (*found, *costly):
        by_name.setdefault(offer.name, offer)
    return list(by_name.values())[1:], notes


def for_script(code: str, work: Workload) -> str:
    """The code with the script's own name for the model."""
    lines = code.encode().split(b"\n")  # Columns count bytes.
    names = [n for n in ast.walk(ast.parse(code)) if isinstance(n, ast.Name) and n.id == "model"]
    for name in sorted(names, key=lambda it: -it.col_offset):
        line, start = lines[name.lineno - 1], name.col_offset
        lines[name.lineno - 1] = (
            line[:start] + work.expression.encode() + line[name.end_col_offset :]
        )
    return b"\n".join(lines).decode()


def _compile(**arguments: object) -> str:
    listed = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return f"model.compile({listed})".replace("'", '"')


def _inductor(work: Workload, memory_limit: bool) -> tuple[list[Offer], list[Offer]]:
    """The usual settings, and those that take long to compile."""
    usual, costly = [Offer(COMPILE, _compile())], []
    before = _FREEZE * work.frozen
    if work.device == "cpu":
        name = "compile, " + "freezing, " * work.frozen + "C++ wrapper"
        usual.append(Offer(name, before + _compile(options={"cpp_wrapper": True})))
    elif work.frozen:
        usual.append(Offer("compile, freezing", before + _compile()))
    if work.device in _REPLAYING:
        static = _STATIC_CACHE * (work.task == "generate" and work.transformers)
        usual.append(Offer("reduce-overhead", static + _compile(mode="reduce-overhead")))
    if work.task == "generate" and work.transformers:
        usual.append(Offer("compile, static cache", _STATIC_CACHE + _compile()))
    if work.varied or work.task == "generate":
        usual.append(Offer("compile, dynamic", _compile(dynamic=True), variant_of=COMPILE))
    if memory_limit and work.task == "training":
        setting = "import torch._functorch.config\ntorch._functorch.config.activation_memory_budget"
        for budget in (0.5, 0.2):
            usual.append(Offer(f"memory budget {budget}", f"{setting} = {budget}\n{_compile()}"))
    # On a CPU it has kernels to choose from only for frozen weights.
    if work.frozen or work.device != "cpu":
        # It replays graphs too, where it can.
        relative = "reduce-overhead" if work.device in _REPLAYING else usual[work.frozen].name
        code = before + _compile(mode="max-autotune")
        costly.append(Offer("max-autotune", code, only_after=relative, variant_of=relative))
    return usual, costly


def _onnxruntime(work: Workload, notes: list[str]) -> Iterator[Offer]:
    if work.task != "inference" or not work.frozen or work.device != "cpu":
        return
    if find_spec("onnxruntime") and find_spec("onnxscript"):
        code = (resources.files(__package__) / "onnxruntime.py.txt").read_text("utf-8")
        yield Offer("ONNX Runtime", code.strip())
    else:
        notes.append("ONNX Runtime was not tried: it needs onnxruntime and onnxscript installed.")


def _lower_precision(work: Workload) -> Iterator[Offer]:
    autocast = _BFLOAT16.format(work.device)
    yield Offer("bfloat16", autocast.strip(), True)
    yield Offer("bfloat16, compile", autocast + _compile(), True, "bfloat16")
    if work.device == "cuda":
        setting = 'import torch\ntorch.set_float32_matmul_precision("high")\n'
        yield Offer("TF32, compile", setting + _compile(), True)


def _from_packages(work: Workload, notes: list[str]) -> Iterator[Offer]:
    for entry in sorted(metadata.entry_points(group=GROUP), key=lambda e: e.name, reverse=True):
        try:
            offered = dict(entry.load()(work))
            if not all(isinstance(text, str) for item in offered.items() for text in item):
                raise TypeError("it must return names and code, both as text")
            for name, code in offered.items():
                ast.parse(code, name)
        except Exception as error:
            notes.append(f"The candidates of {entry.name} were not tried: {error_line(error)}")
        else:
            yield from (Offer(*item) for item in offered.items())
