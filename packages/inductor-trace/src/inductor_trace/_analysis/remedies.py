"""Remedies for kinds of graph breaks, recompiles and cache bypasses.

`tests/test_remedies.py` follows each one on a program. A cause that has no such test gets none.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

_SET = "Set torch._dynamo.config.{} = True."
SIZE_VARIES = (
    "Call torch._dynamo.maybe_mark_dynamic(tensor, dim) before the first call, or pad to one size."
)
SIZE_IS_FIXED = "Pad the input to a few fixed sizes."
PARAMETER_VARIES = (
    "Set torch._dynamo.config.force_parameter_static_shapes = False, and call "
    "torch._dynamo.maybe_mark_dynamic(parameter, dim) before the first call."
)

# The first pattern that is found in the reason decides.
_BREAKS = {
    r"graph_break\(\)|skip function graph_break ": (
        "This line asks for the break. Remove its call of torch._dynamo.graph_break()."
    ),
    r"operator `print`|logging\.Logger|builtin `(_warnings\.warn|time\.)|\.is_inference\(\)"
    r"|clock read": (
        "Move it out of the function, or put it under `if not torch.compiler.is_compiling():`, "
        "which skips it."
    ),
    r"Tensor\.item\(\)|aten\._local_scalar_dense": _SET.format("capture_scalar_outputs"),
    r"^Dynamic shape operator": _SET.format("capture_dynamic_output_shape_ops"),
    r"^Data-dependent branching": "Use torch.where or torch.cond in place of the branch.",
    r"RNN, GRU, or LSTM": _SET.format("allow_rnn"),
    r"Tensor\.backward\(\)": "Return the loss, and call backward() outside the function.",
    r"`(acquire|release)` of class `(RLock|lock)`": "Hold the lock around the compiled call.",
    r"how to trace the builtin `": (
        "If it computes on tensors, wrap it with torch.library.custom_op and register_fake."
    ),
}
_GUARDS = {
    r"^2 <= .*size\(\)": "Sizes 0 and 1 get their own code. Pad this dimension to 2.",
    r"stride mismatch": "Call .contiguous() on the input before the call.",
    r"dtype mismatch": "Convert the input before the call.",
    r"\['lr'\] == ": "Give the optimizer its learning rate as a tensor.",
    r"^[\w.]+\.\w+ is None$": "If the first call sets this attribute, set it before that call.",
    r"^len\(\S+\) == \d+$": "If this collection grows, add to it outside the function.",
    r"^(?!len\(|.*param_groups)\S+ == -?[\d.]+(e-?\d+)?$": "Keep this number in a tensor.",
}
_BYPASSES = {
    r"autograd_function_apply": (
        "Set torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True, "
        "and clear the cache when you edit the Function."
    ),
    r"post grad custom pass": "Make the pass a CustomGraphPass whose uuid() changes with its code.",
}


def for_break(reason: str) -> str:
    return _first(_BREAKS, reason)


def for_guard(reason: str) -> str:
    return _first(_GUARDS, reason)


def for_size(reason: str, stays_static: bool) -> str:
    if "Guard failed on a parameter" in reason:
        return PARAMETER_VARIES
    return SIZE_IS_FIXED if stays_static else SIZE_VARIES


def for_bypass(reason: str) -> str:
    return _first(_BYPASSES, reason)


def _first(remedies: Mapping[str, str], reason: str) -> str:
    return next((text for pattern, text in remedies.items() if re.search(pattern, reason)), "")
