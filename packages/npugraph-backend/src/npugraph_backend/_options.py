"""The settings, which `torch.compile`, `capture` and `npugraphify` all take as `options`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from ._common.text import did_you_mean


@dataclass(frozen=True)
class Padding:
    dim: int
    sizes: tuple[int, ...]
    values: Mapping[int | str, float]  # The fill value, by the argument's position or keyword.


def _parse_padding(given: object) -> Padding:
    form = '{"dim": 1, "sizes": [32, 64], "values": {"input_ids": 0}}'
    match given:
        case {
            "dim": int(dim),
            "sizes": list() | tuple() | range() as sizes,
            "values": dict(values),
            **rest,
        } if (
            not rest
            and sizes
            and values
            and all(type(size) is int and size > 0 for size in sizes)
            and all(isinstance(key, int | str) for key in values)
            and all(isinstance(value, int | float) for value in values.values())
        ):
            return Padding(dim, tuple(sorted(sizes)), dict(values))
    raise ValueError(f"the option 'pad' must have the form {form}, not {given!r}")


@dataclass(frozen=True)
class Options:
    strict: bool = False
    copy_outputs: bool = True
    max_recordings: int = 512
    trees: bool = False
    cpu_scalars: bool = False
    cpu_exact: bool = False
    cpu_native: bool = True
    npu_static_kernels: bool = False
    npu_stream_budget: int = 1800
    dynamic: bool = False
    pad: Padding | None = None


def parse_options(given: Mapping[str, object] | None, can_pad: bool = False) -> Options:
    if given is None:
        return Options()
    if not isinstance(given, Mapping):
        raise TypeError(f"options must be a dict, not {type(given).__name__}")
    defaults, given = asdict(Options()), dict(given)
    pad = given.pop("pad", None)
    if pad is not None and not can_pad:
        raise ValueError("only capture takes the option 'pad'")
    for name, value in given.items():
        if name not in defaults:
            hint = did_you_mean(str(name), defaults) or f"; it has {', '.join(defaults)}"
            raise ValueError(f"npugraph has no option {name!r}{hint}")
        expected = type(defaults[name])
        if type(value) is not expected:
            raise TypeError(f"the option {name!r} must be {expected.__name__}, not {value!r}")
        if isinstance(value, int) and value < 0:
            raise ValueError(f"the option {name!r} must be 0 or more, not {value}")
    padded = {} if pad is None else {"pad": _parse_padding(pad), "dynamic": True}
    options = Options(**{**defaults, **given, **padded})
    if options.trees and options.cpu_scalars:
        raise ValueError("cpu_scalars cannot go with trees, whose manager would freeze the scalars")
    return options
