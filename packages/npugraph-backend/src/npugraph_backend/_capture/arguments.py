"""A call's arguments as a flat list, and back.

A cache of transformers is taken apart like a container, so that a new one needs no new trace.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._report import CaptureError
from .._torch.basics import flatten, unflatten

_CONSTANTS = {bool, float, str, type(None), torch.dtype, torch.device}
_LEAVES = {Tensor, int, torch.SymInt}
# In the description of a cache: a tensor or an integer, which the flat list has.
_LEAF = ("leaf",)


class Structure(NamedTuple):
    containers: Any
    # Each one's place among the containers' items, and its form.
    caches: tuple[tuple[int, Any], ...]


class Arguments(NamedTuple):
    """`leaves` has None for each cache, and the contents of all caches at its end."""

    leaves: list[Any]
    structure: Structure
    caches: list[Any]

    @property
    def own(self) -> int:
        """The number of leaves that are not the contents of a cache."""
        return int(self.structure.containers.num_leaves)


def _cache_classes() -> tuple[type, ...]:
    module = sys.modules.get("transformers.cache_utils")
    found = (getattr(module, name, None) for name in ("Cache", "CacheLayerMixin"))
    return tuple(filter(None, found))


def take_apart(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    classes = _cache_classes()
    leaves, containers = flatten(
        (args, dict(sorted(kwargs.items()))), lambda value: isinstance(value, classes)
    )
    caches = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, classes)}
    forms = []
    for i, cache in caches.items():
        leaves[i] = None
        forms.append((i, _form_of(cache, leaves, classes)))
    return Arguments(leaves, Structure(containers, tuple(forms)), list(caches.values()))


def _form_of(value: Any, leaves: list[Any], classes: tuple[type, ...]) -> Any:
    kind = type(value)
    if kind in _CONSTANTS:
        return value
    if kind in _LEAVES or isinstance(value, Tensor):
        leaves.append(value)
        return _LEAF
    if kind is list or kind is tuple:
        return kind, *[_form_of(item, leaves, classes) for item in value]
    if kind is dict or isinstance(value, classes):
        items = (value if kind is dict else vars(value)).items()
        return kind, *[(key, _form_of(item, leaves, classes)) for key, item in items]
    if isinstance(value, type):
        return value
    raise CaptureError(f"a cache holds a {kind.__name__}, which cannot be captured")


def _build(form: Any, leaves: Iterator[Any], old: Any = None) -> Any:
    """The value of that form. The objects in `old` are kept, and get the new attributes."""
    if type(form) is not tuple:
        return form
    if form == _LEAF:
        return next(leaves)
    kind, *items = form
    same = type(old) is kind
    if kind in (list, tuple):
        olds = [*(old if same else ()), *[None] * len(items)]
        return kind(_build(item, leaves, one) for item, one in zip(items, olds, strict=False))
    value = old if same else kind.__new__(kind)
    table = value if kind is dict else vars(value)
    new = {key: _build(item, leaves, table.get(key)) for key, item in items}
    table.clear()
    table.update(new)
    return value


def put_together(leaves: list[Any], structure: Structure) -> tuple[Any, Any]:
    count = structure.containers.num_leaves
    items, contents = leaves[:count], iter(leaves[count:])
    for i, form in structure.caches:
        items[i] = _build(form, contents)
    return unflatten(items, structure.containers)  # type: ignore[no-any-return]


def refill(caches: list[Any], structure: Structure, contents: Iterator[Any]) -> None:
    for cache, (_, form) in zip(caches, structure.caches, strict=True):
        _build(form, contents, cache)
