"""How the script itself names a module."""

from __future__ import annotations

import keyword
from collections.abc import Iterator
from types import FrameType, ModuleType

import torch

from ..._recording.timing.stacks import is_programs_own


def find_name(module: torch.nn.Module, frame: FrameType | None) -> tuple[str, str, int] | None:
    """An expression for it, and the line in whose scope that holds: the outermost that has one."""
    found = None
    while frame is not None:
        if is_programs_own(frame.f_code):
            names = _expressions(module, {**frame.f_globals, **frame.f_locals})
            if (shortest := min(names, key=len, default=None)) is not None:
                found = shortest, frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return found


def _expressions(module: torch.nn.Module, variables: dict[str, object]) -> Iterator[str]:
    for name, value in variables.items():
        holders = {name: value}
        if not issubclass(type(value), ModuleType | type | torch.nn.Module):
            # Such as a pipeline or a trainer.
            holders |= {f"{name}.{k}": v for k, v in getattr(value, "__dict__", {}).items()}
        for prefix, holder in holders.items():
            if issubclass(type(holder), torch.nn.Module):
                paths = holder.named_modules()  # type: ignore[attr-defined]
                yield from (prefix + _access(path) for path, inner in paths if inner is module)


def _access(path: str) -> str:
    parts = path.split(".") if path else []
    if all(part.isidentifier() and not keyword.iskeyword(part) for part in parts):
        return "".join(f".{part}" for part in parts)
    return f".get_submodule({path!r})"
