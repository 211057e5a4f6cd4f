"""What a running thread is doing, as far as its Python stack shows."""

from __future__ import annotations

import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Literal, NamedTuple

import torch

from ..._common.frames import is_users
from ..._format.times import Part

Place = tuple[str, int]
NOWHERE: Place = ("", 0)

_Kind = Part | Literal["user", "module call", "traced graph", "import"]
_TORCH = f"{Path(torch.__file__).parent}/"
_IN_TORCH: dict[str, _Kind] = {
    "_dynamo/convert_frame.py": "compile",
    "_inductor/compile_fx.py": "compile",
    "_inductor/package/": "compile",
    "export/_trace.py": "compile",
    "utils/cpp_extension.py": "compile",
    "_dynamo/eval_frame.py": "overhead",
    "_functorch/_aot_autograd/": "overhead",
    "nn/modules/module.py": "module call",
    "nn/": "model",
    "autograd/graph.py": "model",
    "utils/data/": "data",
    "optim/": "optimizer",
}
_IN_TOOLKIT: dict[str, _Kind] = {
    "/npugraph_backend/_drivers/cpu/build.py": "compile",
    "/npugraph_backend/_capture/trace.py": "compile",
    "/npugraph_backend/_capture/": "overhead",
    "/npugraph_backend/": "kernels",
    "/regional_inductor/": "overhead",
}
_INSTALLED = tuple({f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib")})


class Doing(NamedTuple):
    part: Part
    place: Place
    model_call: FrameType | None
    """The outermost call of a module."""


def doing(top: FrameType, in_compiled_function: bool) -> Doing:
    frames = list(_outwards(top))
    kinds = [_kind(frame.f_code) for frame in frames]
    calls = [
        frame
        for frame, kind in zip(frames, kinds, strict=True)
        if kind == "module call" and frame.f_code.co_name == "_call_impl"
    ]
    # Guards run on the way into a frame, so a sample that falls in them sees its first line.
    entering = top.f_lineno == top.f_code.co_firstlineno and in_compiled_function
    part = _part(kinds[entering:], in_compiled_function)
    place = user_place(top) if part == "model" else _own_place(frames)
    return Doing(part, place, calls[-1] if calls else None)


def user_place(frame: FrameType | None) -> Place:
    """The innermost line outside torch and this toolkit."""
    while frame is not None and _kind(frame.f_code) != "user":
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno or 0) if frame else NOWHERE


def is_programs_own(code: CodeType) -> bool:
    """Whether it is neither torch's nor of another installed library."""
    return _kind(code) == "user" and not code.co_filename.startswith(_INSTALLED)


def _own_place(frames: list[FrameType]) -> Place:
    """A line of the program itself says more than one in a library that it waits for."""
    return user_place(next((frame for frame in frames if is_programs_own(frame.f_code)), frames[0]))


def _part(kinds: list[_Kind | None], in_compiled_function: bool) -> Part:
    """`kinds` run from the innermost frame outwards."""
    if "compile" in kinds or (in_compiled_function and "import" in kinds):
        return "compile"
    if "data" in kinds:
        return "data"
    is_eager = False
    for kind in kinds:
        if kind == "kernels" or (kind == "traced graph" and "overhead" in kinds):
            return "kernels"
        if kind == "overhead":
            if is_eager:
                return "optimizer" if "optimizer" in kinds[: kinds.index(kind)] else "model"
            return "kernels" if "kernels" in kinds else "overhead"
        if kind == "module call" and is_eager:
            return "model"
        if kind == "optimizer":
            return "optimizer"
        is_eager = is_eager or kind in ("user", "model", "traced graph")
    return "model" if "model" in kinds or "module call" in kinds else "other"


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _kind(code: CodeType) -> _Kind | None:
    kind = _kind_of_file(code.co_filename)
    return None if kind == "user" and _only_calls_graph(code.co_names) else kind


@lru_cache(maxsize=4096)
def _only_calls_graph(names: tuple[str, ...]) -> bool:
    """Whether they are of code that Dynamo has put in a function's place, with no graph break."""
    return any(name.startswith("__compiled_fn") for name in names) and not any(
        name.startswith("__resume_at") for name in names
    )


@lru_cache(maxsize=4096)
def _kind_of_file(file: str) -> _Kind | None:
    if file.startswith(_TORCH):
        inner = file.removeprefix(_TORCH)
        return next((kind for path, kind in _IN_TORCH.items() if inner.startswith(path)), None)
    if file.startswith("<eval_with_key>"):
        return "traced graph"
    if file.startswith("<frozen importlib"):
        return "import"
    if is_users(file):
        return "user"
    return next((kind for path, kind in _IN_TOOLKIT.items() if path in file), None)
