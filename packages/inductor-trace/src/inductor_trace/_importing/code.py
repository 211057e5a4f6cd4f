"""Find the kernel calls in generated code, with what its comments say of each."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from .._format.model import CallKind, Frame, GraphKind
from .._parsing.kernel_calls import generated_kind, kernel_called

# From torch 2.16, a Triton kernel can be a plain function of the wrapper's file.
_DEFINITION = re.compile(r"(?:def (?=triton_))?(\w+)(?: = async_compile\.(\w+)|(?<=\d))\(")
_CALL = re.compile(r"\s+(?:\w+ = |AOTI_TORCH_ERROR_CODE_CHECK\()?([A-Za-z_][\w.]*)\(")
_NOT_LAUNCHED = re.compile(r"def (get_args|benchmark_\w+)\(")
_CPP_ENTRY = re.compile(r"void (AOTInductorModel::(_const_)?run_impl|inductor_entry_impl)\b")
_HANDLE = re.compile(r"\[Provenance debug handles\] (\S+)")
_NAMES = re.compile(r"Source Nodes: \[(.*?)\]")
_FRAGMENT = re.compile(r"#\s+%(\w+) :.* = call_function")
_KIND = re.compile(r"# AOT ID: \[.*_(forward|backward|inference)")


@dataclass
class Site:
    line: int
    kernel: str
    kind: CallKind
    handle: str | None = None
    """Its key in torch's provenance maps."""
    names: list[str] = field(default_factory=list)
    """Its nodes, each by its pre-grad name if it has one."""
    fragment: list[str] = field(default_factory=list)
    """The post-grad nodes that the kernel was generated for, which are those of its first call."""
    frames: set[Frame] = field(default_factory=set)


def graph_kind(code: str) -> GraphKind | None:
    match = _KIND.search(code, 0, 2000)
    return match and match[1]  # type: ignore[return-value]


def call_sites(code: str) -> list[Site]:
    lines = code.split("\n")
    if _CPP_ENTRY.search(code):
        return list(_sites(_cpp_entries(lines), {}, {}))
    kinds: dict[str, CallKind] = {}
    fragments: dict[str, list[str]] = {}
    return list(_sites(list(_python_statements(lines, kinds, fragments)), kinds, fragments))


def _python_statements(
    lines: list[str], kinds: dict[str, CallKind], fragments: dict[str, list[str]]
) -> Iterator[tuple[int, str]]:
    """The wrapper's own lines. Fills in `kinds` and `fragments` from kernel definitions."""
    quote, fragment = None, []
    for number, line in enumerate(lines, 1):
        if quote:
            quote = None if quote in line else quote
        elif line.startswith("#"):
            fragment += _FRAGMENT.findall(line)
        elif _NOT_LAUNCHED.match(line):
            return
        else:
            if match := _DEFINITION.match(line):
                is_cpp = "cpp" in (match[2] or "")
                kinds[match[1]] = generated_kind(match[1], "cpp" if is_cpp else "triton")
                fragments[match[1]], fragment = fragment, []
            quote = next((q for q in ("'''", '"""') if line.count(q) % 2), None)
            yield number, line


def _cpp_entries(lines: list[str]) -> list[tuple[int, str]]:
    found, inside = [], False
    for number, line in enumerate(lines, 1):
        inside = not line.startswith("}") if inside else bool(_CPP_ENTRY.match(line))
        if inside:
            found.append((number, line))
    return found


def _sites(
    lines: list[tuple[int, str]], kinds: dict[str, CallKind], fragments: dict[str, list[str]]
) -> Iterator[Site]:
    handle, names = None, []
    for number, line in lines:
        if line.lstrip().startswith(("#", "//")):
            if match := _HANDLE.search(line):
                handle = match[1]
            elif match := _NAMES.search(line):
                names = [name for name in match[1].split(", ") if name]
        elif (match := _CALL.match(line)) and (found := _kernel(match[1], kinds)):
            yield Site(number, *found, handle, names, fragments.pop(found[0], []))
            handle, names = None, []


def _kernel(callee: str, kinds: dict[str, CallKind]) -> tuple[str, CallKind] | None:
    name = callee.removesuffix(".run")
    return (name, kinds[name]) if name in kinds else kernel_called(callee)
