"""What kernel calls look like in generated code, for both a live compile and a log."""

from __future__ import annotations

import re
from collections.abc import Sequence

from .._format.model import CallKind

_DEVICE = "(?:cpu|cuda|xpu|mps|npu|mtia)"
_EXTERN = "extern_kernels"
_NAMESPACES = rf"{_EXTERN}|aten|inductor_ops"
# These take the operator as an argument, so their own names do not say what runs.
_DISPATCHERS = "aoti_torch_(?:proxy_executor_call_function|call_dispatcher)"
_PYTHON_DISPATCHER = "PyObject_CallObject"
_TENSOR_METHOD = r"[\w.]+\.(copy_|set_|item)"

_LIBRARY_CALLS = (
    rf"(?:{_NAMESPACES}|torch\.ops)\.[\w.]+",
    rf"aoti_torch_{_DEVICE}_(?!set_|get_|create_|delete_)\w+",
    r"aoti_torch_(?:copy_|index_put_out|scatter_\w+)",
    _DISPATCHERS,
)
# Bookkeeping code looks like these too, so they count only where a call is known to be.
_POSSIBLE_CALLS = (
    r"[\w.]+\.run",
    r"call_\w*triton\w*",
    rf"aoti_torch_(?:\w+_)?{_DEVICE}_\w+",
    r"aoti_torch_item_\w+",
    _TENSOR_METHOD,
    _PYTHON_DISPATCHER,
)
_CERTAIN = re.compile("|".join(_LIBRARY_CALLS))
_POSSIBLE = re.compile("|".join(_LIBRARY_CALLS + _POSSIBLE_CALLS))
_GENERATED = re.compile(r"(?:call_|kernels\.)?((cpp|triton)_\w+)")
_OPERATOR = re.compile(
    rf"aoti_torch_(?:{_DEVICE}_)?(\w+?)(?:_out)?"
    rf"|(?:{_NAMESPACES}|torch\.ops\.\w+)\.(?:bias_(?=addmm))?(\w+)(?:\.\w+)?"
)


def kernel_called(callee: str) -> tuple[str, CallKind] | None:
    """The kernel's name and kind, if the function's name alone shows that it launches one."""
    if _CERTAIN.fullmatch(callee):
        # A C++ wrapper calls extern kernels and fallbacks in the same way.
        is_extern = callee.endswith(("mm_out", "convolution"))
        return callee, "extern" if is_extern else library_kind(callee)
    if match := _GENERATED.fullmatch(callee.removesuffix(".run")):
        return match[1], generated_kind(match[1], "cpp" if match[2] == "cpp" else "triton")
    return None


def likely_kernel(callee: str, operator: str | None) -> str | None:
    """The kernel's name, at a place that is known to launch one. `operator` is what runs there."""
    if not _POSSIBLE.fullmatch(callee):
        return None
    kernel = callee.removesuffix(".run").removeprefix("kernels.")
    if operator and re.fullmatch(f"{_DISPATCHERS}|{_PYTHON_DISPATCHER}", kernel):
        return operator
    if method := re.fullmatch(rf"(?!aten\.|torch\.){_TENSOR_METHOD}", kernel):
        return f"aten.{method[1]}"
    return kernel.removeprefix("call_")


def library_kind(callee: str) -> CallKind:
    return "extern" if callee.startswith(f"{_EXTERN}.") else "fallback"


def generated_kind(kernel: str, language: CallKind) -> CallKind:
    return "template" if kernel.startswith("triton_tem_") else language


def library_operator(kernel: str) -> str | None:
    """`mm` for `extern_kernels.mm` or `aoti_torch_cuda_mm_out`; None for a generated kernel."""
    match = _OPERATOR.fullmatch(kernel)
    return match and (match[1] or match[2]).rstrip("_")


def unnumbered(kernel: str) -> str:
    """A kernel's name without its number, which changes with the number of kernels before it."""
    return kernel if library_operator(kernel) else re.sub(r"_\d+$", "", kernel)


def kernel_at(source: Sequence[str], line: int, code: str) -> str | None:
    """The name of the C++ kernel that has `line` of `source`, a file made from part of `code`."""
    heads = re.findall(r'extern "C"\s+void\s+(\w+)\(', "\n".join(source[:line]))
    if heads and heads[-1] != "kernel":
        return str(heads[-1])
    # Outside AOTInductor each kernel has a file of its own, in which it is called `kernel`.
    text = "\n".join(source)
    for name, body in re.findall(r"^(\w+) = async_compile\.cpp.*?'''(.*?)'''", code, re.M | re.S):
        if body.strip() in text:
            return str(name)
    return None
