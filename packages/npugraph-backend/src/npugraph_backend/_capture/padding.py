"""Pads one dimension of the inputs to a few sizes, and cuts the results back."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._analysis.layouts import layout_of
from .._common.masks import mask_in
from .._options import Padding
from .._replay.graph import Graph
from .._replay.pacing import recording_at_once
from .._report import CaptureError
from .._torch.basics import flatten, unflatten


class Padded:
    """The first call that is padded to each shape is checked against eager, for each trace.

    That also shows which dimensions of the results grow with the padding.
    """

    def __init__(self, call: Any, eager: Callable[..., Any], padding: Padding) -> None:
        self._call, self._eager, self._padding = call, eager, padding
        self.__name__ = call.__name__
        # For each graph and each form of padded arguments: for each result, the dimensions to cut.
        self._cuts = weakref.WeakKeyDictionary[Graph, dict[Any, list[list[int]]]]()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        length, sizes = self._length_of(given), self._padding.sizes
        if length > sizes[-1]:
            raise CaptureError(f"{self.__name__} pads to at most {sizes[-1]}, but got {length}")
        size = sizes[bisect.bisect_left(sizes, length)]
        for key, value in self._padding.values.items():
            given[key] = _pad(given[key], self._padding.dim, size, value)
        padded = tuple(given.pop(i) for i in range(len(args))), given
        with recording_at_once():
            result, graph = self._call.run(*padded)
        if length == size:
            return result
        results, structure = flatten(result)
        form, cuts = tuple(map(layout_of, flatten(padded)[0])), self._cuts.setdefault(graph, {})
        if form not in cuts:
            cuts[form] = self._checked_cuts(graph, results, (args, kwargs), length, size)
        return unflatten(_cut(results, cuts[form], length), structure)

    def _length_of(self, given: dict[Any, Any]) -> int:
        dim, lengths = self._padding.dim, set()
        for key in self._padding.values:
            tensor = given.get(key)
            if not isinstance(tensor, Tensor) or not -tensor.dim() <= dim < tensor.dim():
                raise CaptureError(
                    f"{self.__name__} pads dimension {dim} of the argument {key!r}, but the call "
                    "has no such tensor. Name a positional argument by its number."
                )
            lengths.add(tensor.shape[dim])
        if len(lengths) > 1:
            raise CaptureError(f"the padded arguments differ in length: {sorted(lengths)}")
        return lengths.pop()

    def _checked_cuts(
        self, graph: Graph, results: list[Any], plain: Any, length: int, size: int
    ) -> list[list[int]]:
        if graph.has_effects():
            raise CaptureError(
                f"{self.__name__} writes to a tensor or draws random numbers, so padding cannot be "
                "checked against eager. Call eval(), or pad the inputs yourself."
            )
        with torch.no_grad():
            expected = flatten(self._eager(*plain[0], **plain[1]))[0]
        cuts = [
            [
                dim
                for dim, pair in enumerate(zip(ours.shape, theirs.shape, strict=False))
                if pair == (size, length)
            ]
            if isinstance(ours, Tensor) and isinstance(theirs, Tensor)
            else []
            for ours, theirs in zip(results, expected, strict=False)
        ]
        try:
            for ours, theirs in zip(_cut(results, cuts, length), expected, strict=True):
                _assert_close(ours, theirs)
        except (AssertionError, ValueError) as error:
            raise CaptureError(
                f"padding from {length} to {size} changes the results of {self.__name__}. Pad its "
                f"mask too, or choose other fill values.\n{error}"
            ) from None
        return cuts


def _pad(tensor: Tensor, dim: int, size: int, value: float) -> Tensor:
    shape = list(tensor.shape)
    shape[dim] = size - shape[dim]
    return torch.cat([tensor, tensor.new_full(shape, value)], dim) if shape[dim] else tensor


def _cut(results: list[Any], cuts: list[list[int]], length: int) -> list[Any]:
    results = list(results)
    for at, dims in enumerate(cuts):
        for dim in dims:
            results[at] = results[at].narrow(dim, 0, length)
        if dims:
            results[at] = results[at].contiguous()
    return results


def _assert_close(ours: Any, theirs: Any) -> None:
    if not (isinstance(theirs, Tensor) and theirs.is_floating_point() and theirs.numel()):
        if not (torch.equal(ours, theirs) if isinstance(theirs, Tensor) else ours == theirs):
            raise ValueError(f"It gives {ours!r} in place of {theirs!r}.")
        return
    # Longer sums round differently, by an amount that goes with the largest value.
    tolerance = max(1e-4, 4 * torch.finfo(theirs.dtype).eps)
    sizes = theirs.nan_to_num(0, 0, 0).abs()
    scale = float(sizes.where(~mask_in(sizes), 0).max())
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
