"""Read the user's lines and module paths from the text that torch keeps of them."""

from __future__ import annotations

import re
from collections.abc import Iterable

from .._format.model import Frame

_FRAME = re.compile(r'^\s*File "(.+)", line (\d{1,9}), in (.+)$', re.MULTILINE)
_PLUMBING = re.compile(
    r"(^|/)torch/(_[^/]*|fx|export|autograd|compiler|utils|nn/modules/module\.py)(/|$)"
    r"|/inductor_trace/|^<(eval_with_key|frozen )|/contextlib\.py$"
)
_TORCH = re.compile(
    r"/(site|dist)-packages/torch/|/torch/(nn|optim|distributed|distributions|amp|ao)/"
    r"|/torch/(functional|overrides)\.py$"
)
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+?)_at_\d+")
_SCOPE = re.compile(r"^[LG]\[(['\"])(.*?)\1\]")
_MEMBER = re.compile(r"(?:\._modules)?\[(['\"]?)(.*?)\1\]")


def parse_frames(text: str) -> list[Frame]:
    return [
        Frame(file, int(line), function_name(name)) for file, line, name in _FRAME.findall(text)
    ]


def function_name(name: str) -> str:
    """The user's name for a function, where Dynamo has renamed its part after a graph break."""
    return _RESUMED.sub(r"\1", name.strip())


def user_frames(frames: Iterable[Frame]) -> tuple[Frame, ...]:
    """The frames outside torch. A model that is all torch, like `nn.Transformer`, keeps those."""
    kept = [frame for frame in frames if not _PLUMBING.search(frame.file.replace("\\", "/"))]
    return tuple([f for f in kept if not _TORCH.search(f.file.replace("\\", "/"))] or kept)


def module_path(source: str) -> str:
    """`L['self']._modules['layers'][0].mlp` as `self.layers.0.mlp`."""
    return _MEMBER.sub(r".\2", _SCOPE.sub(r"\2", source))
