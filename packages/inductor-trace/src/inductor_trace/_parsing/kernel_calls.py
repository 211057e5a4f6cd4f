"""What kernel calls look like in the code that Inductor generates."""

from __future__ import annotations

import re
from collections.abc import Sequence

_LIBRARY_CALL = re.compile(
    r"aoti_torch_(?:(?:cpu|cuda|xpu|mps)_)?(\w+?)(?:_out)?"
    r"|(?:extern_kernels|torch\.ops\.\w+|aten|inductor_ops)\.(?:bias_(?=addmm))?(\w+)(?:\.\w+)?"
)


def library_operator(kernel: str) -> str | None:
    """`mm` for `extern_kernels.mm` or `aoti_torch_cuda_mm_out`; None for a generated kernel."""
    match = _LIBRARY_CALL.fullmatch(kernel)
    return match and (match[1] or match[2]).rstrip("_")


def unnumbered(kernel: str) -> str:
    """A kernel's name without its number, which changes when an earlier kernel comes or goes."""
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
