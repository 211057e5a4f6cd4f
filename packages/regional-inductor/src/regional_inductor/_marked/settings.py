"""How a marked region is compiled, in each direction."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .._torch import compilers

# Inductor's options, a function of a graph and its example inputs, or None to run as traced.
Compiler = Mapping[str, Any] | Callable[..., Any] | None


@dataclass(frozen=True)
class Settings:
    forward: Compiler
    backward: Compiler

    def over(self, options: Mapping[str, Any]) -> Settings:
        """These settings, with `options` beneath those that go to Inductor."""
        forward, backward = (
            {**options, **compiler} if isinstance(compiler, Mapping) else compiler
            for compiler in (self.forward, self.backward)
        )
        return Settings(forward, backward)

    def __hash__(self) -> int:
        # Option values need not be hashable, and few settings are ever alive at once.
        return 0


def checked(name: str, compiler: object) -> Compiler:
    """The user's value for one direction, as a `Compiler`."""
    if compiler == "inductor":
        return {}
    if isinstance(compiler, Mapping):
        return compilers.checked_options(None, compiler)
    if compiler is None or callable(compiler):
        return compiler
    raise TypeError(
        f'{name} must be "inductor", a dict of Inductor options, a compiler function or None, '
        f"not {compiler!r}"
    )
