"""Lets blocks share code although each uses its own layer of a transformers KV cache.

A block reads `cache.layers[self.layer_idx]`. Indexing a list ties compiled code to one index, so
the block gets a stand-in for the cache, whose `layers` answer for the block's index from a plain
attribute. The only guard left is that the two indices are equal. Any other use goes to the real
list: it stays right, and at worst costs the block code of its own.

Caches are known by type, as their keyword varies, and transformers is never imported.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .stand_in import StandIn

# Attributes below that Dynamo must treat as symbols.
SYMBOLIC = ("own_index", "own_length")


class _Layers:
    """A list of cache layers, seen from one block."""

    def __init__(self, layers: list[Any], index: int) -> None:
        self.all = layers
        self.own = layers[index]
        self.own_index = index
        self.own_length = len(layers)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice) and index == self.own_index:
            return self.own
        return self.all[index]

    def __setitem__(self, index: Any, layer: Any) -> None:
        self.all[index] = layer
        self.own = self.all[self.own_index]

    def __len__(self) -> int:
        return self.own_length

    def __iter__(self) -> Iterator[Any]:
        return iter(self.all)

    def append(self, layer: Any) -> None:
        self.all.append(layer)
        self.own_length += 1

    def __getstate__(self) -> dict[str, Any]:
        """A process that compiles the block needs no room for the other layers."""
        return {**vars(self), "all": [self.own if x is self.own else None for x in self.all]}


class _Flags:
    """An encoder-decoder cache's `is_updated`, a dict by layer index, seen from one block."""

    def __init__(self, flags: dict[int, bool], index: int) -> None:
        self.all = flags
        self.own = flags.get(index)
        self.own_index = index

    def get(self, index: int, default: Any = None) -> Any:
        if index == self.own_index:
            return default if self.own is None else self.own
        return self.all.get(index, default)

    def __getitem__(self, index: int) -> bool:
        if index == self.own_index and self.own is not None:
            return self.own
        return self.all[index]

    def __setitem__(self, index: int, flag: bool) -> None:
        if index == self.own_index:
            self.own = flag
        else:
            self.all[index] = flag

    def __contains__(self, index: int) -> bool:
        return self.get(index) is not None

    def finish(self) -> None:
        if self.own is not None:
            self.all[self.own_index] = self.own


class _Growth:
    """Adds the layer that a cache would add on its first update, and takes it back if unused."""

    def __init__(self, layers: list[Any], make_layer: Any) -> None:
        self._layers = layers
        self._layer = make_layer()
        layers.append(self._layer)

    def finish(self) -> None:
        if self._layers[-1] is self._layer and not getattr(self._layer, "is_initialized", True):
            self._layers.pop()


class _CacheStandIn(StandIn):
    __slots__ = ()

    def finish(self) -> None:
        """A copy that the block has kept or returned lives on as the cache, under a second name."""
        super().finish()
        self.copy.__dict__ = self.original.__dict__


def _is_cache(kind: type) -> bool:
    return any(
        base.__name__ == "Cache" and base.__module__ == "transformers.cache_utils"
        for base in kind.__mro__
    )


is_cache: Callable[[type], bool] = functools.lru_cache(maxsize=256)(_is_cache)


def narrow(cache: Any, index: int, pending: list[Any]) -> Any:
    """`cache` as the block `index` should see it. Call `finish` on all of `pending` afterwards."""
    state = cache.__dict__
    replaced: dict[str, Any] = {}
    layers = state.get("layers")
    if type(layers) is list:
        if len(layers) == index and state.get("layer_class_to_replicate"):
            pending.append(_Growth(layers, state["layer_class_to_replicate"]))
        if not 0 <= index < len(layers) or state.get("offloading"):
            return cache
        _untranspose(layers[index])
        replaced["layers"] = _Layers(layers, index)
    elif type(state.get("is_updated")) is dict:
        replaced["is_updated"] = _Flags(state["is_updated"], index)
        pending.append(replaced["is_updated"])
        for name in ("self_attention_cache", "cross_attention_cache"):
            replaced[name] = narrow(state[name], index, pending)
    else:
        return cache
    stand_in = _CacheStandIn(cache, replaced)
    pending.append(stand_in)
    return stand_in.copy


def _untranspose(layer: Any) -> None:
    """Lay out keys and values as eager does, so that the first decoding step is like the others.

    In prefill Inductor drops the concatenation with an empty past, and with it the copy.
    """
    state = layer.__dict__
    for name in ("keys", "values"):
        past = state.get(name)
        if type(past) is torch.Tensor and not past.is_contiguous():
            strides = past.stride()
            if len(strides) == 4 and strides[1] < strides[2]:
                state[name] = past.contiguous()


def varying_dimensions(arguments: Iterable[Any]) -> list[tuple[torch.Tensor, int]]:
    """In inference with a narrowed cache: the batch, the tokens, and a cache's length if it grows.

    Known ahead, they save compiling for one prompt length and one batch size only.
    """
    arguments = list(arguments)
    caches = [value for value in arguments if is_cache(type(value))]
    names = "self_attention_cache", "cross_attention_cache"
    parts = [getattr(cache, name, cache) for cache in caches for name in names]
    layers = [part.layers.own for part in parts if type(getattr(part, "layers", None)) is _Layers]
    if not layers or torch.is_grad_enabled():
        return []
    grows = not getattr(layers[0], "is_compileable", True)
    found = []
    for tensor in _tensors(arguments):
        # Masks and biases have their heads second. Other floats have their features last.
        if tensor.dim() == 4:
            dimensions: Iterable[int] = (0, 2, 3) if grows else (0, 2)
        else:
            dimensions = range(tensor.dim() - tensor.is_floating_point())
        found += [(tensor, dimension) for dimension in dimensions]
    held = (getattr(layer, name, None) for layer in layers for name in ("keys", "values"))
    for tensor in _tensors(held):
        if grows and tensor.dim() == 4:
            found += [(tensor, 0), (tensor, 2)]
    return [(tensor, dimension) for tensor, dimension in found if tensor.shape[dimension] > 1]


def _tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if type(value) is tuple:
            yield from _tensors(value)
        elif type(value) is torch.Tensor and not value.is_nested:
            yield value
