"""What a call of an operator does, as far as its schema and tags tell."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._torch.basics import Operator, leaves, schema_of

# In training these update their running statistics, though their schemas do not say so.
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm"}
_CLONE_STORAGE = {"copy", "slice_scatter", "select_scatter", "diagonal_scatter"}
# These change a few elements of their first argument, and each has an in-place form.
PARTIAL_WRITES = {"index_copy", "index_put", "index_add", "index_fill", "scatter", "scatter_add"}


def base_name(op: Operator) -> str:
    return str(schema_of(op).name).partition("::")[2]


def named_arguments(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument, defaults included, in the schema's order."""
    return {
        formal.name: args[i] if i < len(args) else kwargs.get(formal.name, formal.default_value)
        for i, formal in enumerate(schema_of(op).arguments)
    }


def written_arguments(op: Operator, named: Mapping[str, Any]) -> list[Any]:
    formals = schema_of(op).arguments
    names = [formal.name for formal in formals if formal.alias_info and formal.alias_info.is_write]
    name = base_name(op)
    if name == "batch_norm_update_stats" or (name in _BATCH_NORMS and named.get("training")):
        names += ["running_mean", "running_var"]
    return [leaf for leaf in leaves([named[name] for name in names]) if leaf is not None]


def returns_alias(op: Operator) -> bool:
    """Whether the result lies in the memory of the first argument."""
    schema = schema_of(op)
    if base_name(op) in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"):
        return True
    return bool(schema.returns and schema.returns[0].alias_info and schema.arguments[0].alias_info)


def is_random(op: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def draws(op: Operator, named: Mapping[str, Any]) -> bool:
    """Attention and dropout count as random also where they are not."""
    return is_random(op) and named.get("dropout_p") != 0 and named.get("train") is not False


def uses_whole_storage(op: Operator) -> bool:
    """Whether it addresses or clones all the storage of its first argument."""
    return addresses_storage(op) or base_name(op) in _CLONE_STORAGE


def addresses_storage(op: Operator) -> bool:
    """Whether it counts from the start of its argument's storage, not from the argument."""
    return base_name(op).startswith("as_strided")
