"""Which of an operator's samples to compile. Some operators have thousands, and most are alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

Arguments = tuple[Sequence[Any], Mapping[str, Any]]
# A script holds every value, so a larger sample comes after all others.
_LARGE = 20_000


def most_varied(samples: Sequence[Arguments]) -> Iterator[Arguments]:
    """Each next one with the most traits that the earlier ones lack.

    Of those that differ only in their tensors' values, there are at most two.
    """
    seen: Counter[str] = Counter()
    left = {}
    for n, sample in enumerate(samples):
        seen[form := _form(sample)] += 1
        if seen[form] <= 2:
            left[n] = _traits(sample), _size(sample)
    covered: set[Hashable] = set()

    def gain(n: int) -> tuple[bool, int, int]:
        traits, size = left[n]
        return size <= _LARGE, len(traits - covered), -size

    while left:
        best = max(left, key=gain)
        if covered and not left[best][0] - covered:
            covered.clear()
            continue
        covered |= left.pop(best)[0]
        yield samples[best]


def _leaves(value: Any, path: Hashable) -> Iterator[tuple[Hashable, Any]]:
    if isinstance(value, tuple | list):
        yield (path, "length"), str(min(len(value), 6))
        for part in value:
            yield from _leaves(part, path)
    else:
        yield path, value


def _arguments(sample: Arguments) -> list[tuple[Hashable, Any]]:
    args, kwargs = sample
    return [
        leaf for key, value in (*enumerate(args), *kwargs.items()) for leaf in _leaves(value, key)
    ]


def _form(sample: Arguments) -> str:
    def form(value: Any) -> Any:
        is_dense = torch.is_tensor(value) and value.layout == torch.strided
        return (value.shape, value.stride(), value.dtype) if is_dense else value

    return repr([(path, form(value)) for path, value in _arguments(sample)])


def _size(sample: Arguments) -> int:
    return sum(value.numel() for _, value in _arguments(sample) if torch.is_tensor(value))


def _traits(sample: Arguments) -> set[Hashable]:
    arguments = _arguments(sample)
    shapes = [value.shape for _, value in arguments if torch.is_tensor(value)]
    # An argument that is ignored makes no difference to an empty tensor, or to a single number.
    if any(0 in shape for shape in shapes):
        return {"empty"}
    if shapes and all(shape.numel() == 1 for shape in shapes):
        return {"one element"}
    traits: set[Hashable] = {("shapes differ", len(set(shapes)) > 1)}
    for path, value in arguments:
        if torch.is_tensor(value):
            traits.add((path, min(value.dim(), 3), value.dtype))
        elif type(value) in (int, float):
            traits.add((path, value if value in (0, 1) else "negative" if value < 0 else "other"))
        else:
            traits.add((path, "a function" if callable(value) else repr(value)))
    return traits
