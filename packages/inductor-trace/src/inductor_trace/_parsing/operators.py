"""What can be inferred about operators from their names and printed arguments."""

from __future__ import annotations

import re
from collections.abc import Sequence

_COPY, ARITHMETIC, _REDUCTION, _FUNCTION = 0.3, 1.0, 3.0, 4.0
# An operator's cost for each element, relative to an addition.
WEIGHTS = {
    name: weight
    for weight, names in {
        0.0: "reshape _unsafe_view inductor_lookup_seed",
        _COPY: "clone copy copy_ _to_copy convert_element_type cat full full_like scalar_tensor "
        "iota constant_pad_nd slice_scatter select_scatter lift_fresh_copy",
        _REDUCTION: "sum mean amax amin max min argmax argmin var var_mean prod any cumsum cumprod "
        "prepare_softmax_online sort topk embedding index index_put index_put_ gather scatter "
        "scatter_add mm bmm addmm avg_pool2d _low_memory_max_pool_with_offsets",
        _FUNCTION: "exp exp2 expm1 log log1p log2 log10 sin cos tan asin acos atan atan2 sinh cosh "
        "tanh sigmoid erf erfc erfinv lgamma inductor_random inductor_randint",
    }.items()
    for name in names.split()
}
_VIEW = re.compile(
    r"(.*\.)?(input|getitem|alias|expand|permute|reshape|select|slice|split|split_with_sizes"
    r"|squeeze|t|transpose|unsqueeze|view|_unsafe_view|as_strided|sym_size)"
)
_ARGUMENT = re.compile(r"device\([^)]*\)|<[^<>]*>|'[^']*'|-?[\w.]+(?:(?<=\de)[-+]\d+)?")
_CONSTANT = re.compile(r"-?(\d.*|inf|nan)|True|False|torch\.\w+|'\w+'")


def is_view(op: str) -> bool:
    """Whether a node with this operator launches nothing."""
    return _VIEW.fullmatch(op) is not None


def short_name(op: str) -> str:
    return op.rpartition(".")[2]


def arguments(text: str, inputs: Sequence[str]) -> str:
    """Printed arguments, without the names and devices, which differ between equal graphs."""
    numbers = {name: f"%{index}" for index, name in enumerate(inputs)}
    words = _ARGUMENT.findall(text)
    return " ".join(numbers.get(w, w) for w in words if w in numbers or _CONSTANT.fullmatch(w))
