"""What a run of the checker covers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .._common.text import did_you_mean, search_words

MODES = ("forward", "backward", "non_contiguous", "dynamic")
DTYPES = (
    *("float64", "float32", "float16", "bfloat16", "complex128", "complex64"),
    *("int64", "int32", "int16", "int8", "uint8", "bool"),
)
SAMPLES = 6


@dataclass(frozen=True)
class Plan:
    """With neither `ops` nor `models`, it covers the contract with PyTorch."""

    device: str = "cpu"
    k: str | None = None
    ops: bool = False
    models: bool = False
    dtypes: Sequence[str] = ()
    modes: Sequence[str] = MODES
    samples: int = SAMPLES

    def __post_init__(self) -> None:
        for kind, given, known in (("dtype", self.dtypes, DTYPES), ("mode", self.modes, MODES)):
            for name in (name for name in given if name not in known):
                hint = did_you_mean(name, known) or f"; there are {', '.join(known)}"
                raise ValueError(f"no {kind} is named {name!r}{hint}")
        if not self.modes or self.samples < 1:
            raise ValueError("an operator needs at least one mode and one sample")
        if not self.ops and (self.dtypes or tuple(self.modes) != MODES or self.samples != SAMPLES):
            raise ValueError("dtypes, modes and samples are for operators, so add --ops (ops=True)")


def names(given: str | Sequence[object] | None, known: Sequence[str]) -> tuple[str, ...]:
    """From a list, `"a,b"` or `"all"`. A dtype may also be torch's object."""
    words = given.split(",") if isinstance(given, str) else map(str, given or ())
    found = [word.strip().removeprefix("torch.").replace("-", "_") for word in words]
    return tuple(known) if found == ["all"] else tuple(dict.fromkeys(found))


@dataclass(frozen=True)
class Task:
    """A check of an operator or a model, before it has run."""

    name: str
    behaviour: str
    operator: str | None = None
    dtype: str | None = None


def matching(tasks: Sequence[Task], words: str | None) -> list[Task]:
    """An operator is selected by its own name, or by the whole name of its check."""

    def has(task: Task, word: str) -> bool:
        return word in (task.operator or task.name).lower() or word == task.name.lower()

    wanted = search_words(words)
    for word in wanted:
        if not any(has(task, word) for task in tasks):
            hint = did_you_mean(word, {task.operator or task.name for task in tasks})
            raise ValueError(f"no operator or model of this run has {word!r} in its name{hint}")
    return [task for task in tasks if any(has(task, word) for word in wanted)]
