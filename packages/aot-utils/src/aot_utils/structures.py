"""Nested inputs and outputs, and the flat lists that graphs take."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ._torch import basics
from ._torch.basics import pytree

__all__ = [
    "KNOWN_TYPES",
    "PytreeThunk",
    "create_tree_flattened_fn",
    "get_symint_hints",
    "partial_flatten_asdict",
    "strict_zip",
]

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
KNOWN_TYPES: tuple[type, ...] = (
    *(torch.Tensor, *_SYMBOLIC, *basics.INTERNAL_TYPES),
    *(int, float, complex, bool, str, type(None)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
"""What a traced function may return, alone or in containers."""


class PytreeThunk:
    """The structure of a function's outputs, which is known only once the function has run."""

    def __init__(self) -> None:
        self.spec: pytree.TreeSpec | None = None
        self._flat: type | None = None

    def set(self, spec: pytree.TreeSpec) -> None:
        """It may be set again, but only to the same structure."""
        if not isinstance(spec, pytree.TreeSpec):
            raise TypeError(f"expected the TreeSpec that tree_flatten returns, not {spec!r}")
        if self.spec is not None and self.spec != spec:
            raise ValueError(f"the outputs were {_shape(self.spec)}, and now are {_shape(spec)}")
        self.spec = spec
        is_flat = spec.type in (tuple, list) and all(c.is_leaf() for c in spec.children())
        self._flat = spec.type if is_flat else None

    def unflatten(self, x: Sequence[Any]) -> Any:
        if self.spec is None:
            raise RuntimeError("the structure is not known until the flattened function has run")
        if len(x) != self.spec.num_leaves:
            raise ValueError(
                f"{_shape(self.spec)} takes {self.spec.num_leaves} values, not {len(x)}"
            )
        if self._flat:
            return self._flat(x)
        return x[0] if self.spec.is_leaf() else pytree.tree_unflatten(x, self.spec)


def create_tree_flattened_fn(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> tuple[Callable[..., list[Any]], PytreeThunk]:
    """Return `fn` as a function from the leaves of `(args, kwargs)` to the leaves of its result.

    The second value puts the result together again.
    """
    _, input_spec = pytree.tree_flatten((args, dict(kwargs or {})))
    thunk = PytreeThunk()

    def flat_fn(*leaves: Any) -> list[Any]:
        positional, named = pytree.tree_unflatten(leaves, input_spec)
        result = fn(*positional, **named)
        flat, spec = pytree.tree_flatten(result)
        for index, leaf in enumerate(flat):
            if not (isinstance(leaf, KNOWN_TYPES) or basics.is_opaque(leaf)):
                raise TypeError(
                    f"{_place(result, index)} is a {type(leaf).__qualname__}, which cannot be "
                    "traced. Return tensors and plain values; if this class holds them, register "
                    "it, as torch.export.register_dataclass does"
                )
        thunk.set(spec)
        return flat

    # Not `functools.wraps`, since the signature differs.
    if hasattr(fn, "_orig_mod"):
        flat_fn._orig_mod = fn._orig_mod  # type: ignore[attr-defined]
    return flat_fn, thunk


def partial_flatten_asdict(obj: Any) -> Any:
    """Turn the outermost dataclass instances in `obj` into dicts. Their fields are not copied."""
    if dataclasses.is_dataclass(obj) and not isinstance(obj, type):
        return {field.name: getattr(obj, field.name) for field in dataclasses.fields(obj)}
    return _mapped(partial_flatten_asdict, obj)


def strict_zip(*iterables: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    """`zip`, with a `ValueError` if the lengths differ."""
    return zip(*iterables, strict=True)


def get_symint_hints(exprs: Any) -> Any:
    """Replace symbolic values, also in containers, by the plain values that they had when traced.

    No guard is added, so nothing is specialised. A value that depends on data gives None.
    """
    if isinstance(exprs, _SYMBOLIC):
        hint = exprs.node.hint
        plain = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(exprs)]
        return None if hint is None else plain(hint)
    return _mapped(get_symint_hints, exprs)


def _mapped(function: Callable[[Any], Any], obj: Any) -> Any:
    """A container of the same kind with `function` of each item; anything else as it is."""
    if isinstance(obj, dict):
        return {key: function(value) for key, value in obj.items()}
    if not isinstance(obj, list | tuple):
        return obj
    items = [function(item) for item in obj]
    if isinstance(obj, torch.Size) and None in items:
        return tuple(items)
    return obj._make(items) if hasattr(obj, "_make") else type(obj)(items)


def _shape(spec: pytree.TreeSpec) -> str:
    return str(pytree.treespec_pprint(spec))


def _place(result: Any, index: int) -> str:
    try:
        return "output" + pytree.keystr(pytree.tree_flatten_with_path(result)[0][index][0])
    except ValueError:  # A registered container that does not name its items.
        return f"output {index}"
