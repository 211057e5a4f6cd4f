"""The settings, which `torch.compile`, `capture` and `npugraphify` all take as `options`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from ._common.text import did_you_mean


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


def parse_options(given: Mapping[str, object] | None) -> Options:
    if given is None:
        return Options()
    if not isinstance(given, Mapping):
        raise TypeError(f"options must be a dict, not {type(given).__name__}")
    defaults = asdict(Options())
    for name, value in given.items():
        if name not in defaults:
            hint = did_you_mean(str(name), defaults) or f"; it has {', '.join(defaults)}"
            raise ValueError(f"npugraph has no option {name!r}{hint}")
        expected = type(defaults[name])
        if type(value) is not expected:
            raise TypeError(f"the option {name!r} must be {expected.__name__}, not {value!r}")
        if isinstance(value, int) and value < 0:
            raise ValueError(f"the option {name!r} must be 0 or more, not {value}")
    options = Options(**{**defaults, **given})
    if options.trees and options.cpu_scalars:
        raise ValueError("cpu_scalars cannot go with trees, whose manager would freeze the scalars")
    return options
