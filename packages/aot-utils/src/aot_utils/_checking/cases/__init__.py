"""The cases. `catalog.py` says how one is written. Each must run on torch alone."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

Compile = Callable[..., Any]
Rand = Callable[..., Tensor]
Seen = dict[str, Any]
_Case = TypeVar("_Case", bound=Callable[[Compile, Rand], Seen])


def case(behaviour: str) -> Callable[[_Case], _Case]:
    """Marks a case. The catalog reads the mark from the source."""
    return lambda function: function
