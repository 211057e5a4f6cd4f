"""Read stack traces and module paths from the text that torch keeps of them."""

from __future__ import annotations

import re

from .._common.frames import parse_frames
from .._format.model import Frame

_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+?)_at_\d+")
_SCOPE = re.compile(r"^[LG]\[(['\"])(.*?)\1\]")
# Where a class has its own `__getattr__`, Dynamo spells out the lookup.
_LOOKUP = re.compile(r"\.__dict__\[(['\"])_modules\1\]")
_MEMBER = re.compile(r"(?:\._modules)?\[(['\"]?)(.*?)\1\]")


def stack_in(text: str) -> list[Frame]:
    """The frames of a printed traceback, as the trace stores them."""
    return [Frame(at.file, at.line, function_name(at.function)) for at in parse_frames(text)]


def function_name(name: str) -> str:
    """The user's name for a function, where Dynamo has renamed its part after a graph break."""
    return _RESUMED.sub(r"\1", name.strip())


def variable(source: str) -> str:
    """`L['x'].size()[0]` as `x.size()[0]`, which is how a failed guard names it."""
    return _SCOPE.sub(r"\2", source)


def module_path(source: str) -> str:
    """`L['self']._modules['layers'][0].mlp` as `self.layers.0.mlp`."""
    return _MEMBER.sub(r".\2", variable(_LOOKUP.sub("", source)))
