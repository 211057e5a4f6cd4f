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


def growing_dimensions(arguments: Iterable[Any]) -> list[tuple[torch.Tensor, int]]:
    """The dimensions that grow with each generated token: the narrowed cache's and the mask's.

    Known ahead, they save compiling the first decoding step for one length only.
    """
    arguments = list(arguments)
    for cache in (value for value in arguments if is_cache(type(value))):
        layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", None)
        if not isinstance(layers, _Layers) or getattr(layers.own, "is_compileable", True):
            continue
        held = [getattr(layers.own, name, None) for name in ("keys", "values")]
        past = [tensor for tensor in held if type(tensor) is torch.Tensor and tensor.dim() == 4]
        if not past:
            continue
        masks = [
            value
            for value in arguments
            if type(value) is torch.Tensor
            and value.dim() == 4
            and value.shape[3] == past[0].shape[2] + value.shape[2]
        ]
        return [(tensor, 2) for tensor in past] + [(mask, 3) for mask in masks]
    return []
