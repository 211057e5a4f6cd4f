"""Which frames of a stack trace are the user's. Stacks run from the outermost frame inwards."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from os.path import exists, isdir
from typing import NamedTuple, Protocol, TypeVar

_FRAME = re.compile(
    r'^[ \t]*File "(.+)", line (\d{1,9})(?:, in (.+))?(?:\n +(?!File ")(\S.*))?', re.MULTILINE
)
_GENERATED = re.compile(r"^<(eval_with_key|frozen )|/contextlib\.py$")
_TOOLKIT = "aot_utils|aoti_minifier|inductor_trace|npugraph_backend|regional_inductor"
# The part of torch that only passes calls on, and the part that models are made of.
_TORCH_MACHINERY = re.compile(
    r"(_[^/]*|fx|export|autograd|compiler|utils|nn/modules/module\.py)(/|$)"
)
_TORCH_MODEL_CODE = re.compile(
    r"(nn|optim|distributed|distributions|amp|ao|testing)/|(functional|overrides)\.py$"
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str = ""
    code: str = ""


class _HasFile(Protocol):
    @property
    def file(self) -> str: ...


AnyFrame = TypeVar("AnyFrame", bound=_HasFile)


def parse_frames(text: str | None) -> list[Frame]:
    """The frames of a printed traceback, such as an FX node's `stack_trace`."""
    return [
        Frame(file, int(line), function.strip(), code.strip())
        for file, line, function, code in _FRAME.findall(text or "")
    ]


def user_frames(frames: Iterable[AnyFrame]) -> tuple[AnyFrame, ...]:
    """The frames outside torch and this toolkit.

    A model that is all torch, such as `nn.Transformer`, has none, and keeps those of its layers.
    """
    kept = [frame for frame in frames if not _is_machinery(frame.file)]
    return tuple([frame for frame in kept if _path_in_torch(frame.file) is None] or kept)


def user_frame(frames: Iterable[AnyFrame]) -> AnyFrame | None:
    """The innermost of `user_frames`."""
    return next(reversed(user_frames(frames)), None)


def is_users(file: str) -> bool:
    """Whether a file lies outside torch and this toolkit."""
    return not _is_machinery(file) and _path_in_torch(file) is None


@lru_cache(maxsize=4096)
def _is_machinery(file: str) -> bool:
    if _GENERATED.search(file.replace("\\", "/")):
        return True
    if (path := _path_in_torch(file)) is not None:
        return bool(_TORCH_MACHINERY.match(path))
    return _path_in(file, _TOOLKIT, "_common/frames.py", re.compile("_")) is not None


@lru_cache(maxsize=4096)
def _path_in_torch(file: str) -> str | None:
    return _path_in(file, "torch", "torch_version.py", _TORCH_MACHINERY, _TORCH_MODEL_CODE)


def _path_in(file: str, names: str, landmark: str, *typical: re.Pattern[str]) -> str | None:
    """The file's path inside a package with one of these names, or None if it lies in none.

    Users give such names to their own folders and environments too. So a folder on this machine
    must hold the `landmark` file. One that a log from another machine names must be installed
    there, or the path inside it must be `typical` of the package.
    """
    found = re.fullmatch(rf"((?:.*/)?(?:{names}))/(.+)", file.replace("\\", "/"))
    if found is None or "-packages/" in found[2]:
        return None
    folder, path = found.groups()
    # Unlike pathlib's, these two take any text, such as a name that is too long.
    if isdir(folder):  # noqa: PTH112
        return path if exists(f"{folder}/{landmark}") else None  # noqa: PTH110
    installed = folder.rpartition("/")[0].endswith("-packages")
    return path if installed or any(pattern.match(path) for pattern in typical) else None
