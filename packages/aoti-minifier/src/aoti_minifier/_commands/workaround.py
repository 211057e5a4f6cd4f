"""Looks for a way around a minified fault, and verifies it on the original model."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from .._case.case import Case, Setup
from .._case.failure import Failure, Unsure
from .._case.formats import Saved, SearchState
from .._case.job import Build
from .._errors import InputError
from .._output.folder import ORIGINAL
from .._output.progress import Progress
from .._output.summary import unsure_lines
from .._queries.answer import Answer
from .._queries.runner import QueryRunner

# Each turns off one optimisation; those that cost the least speed come first.
SETTINGS: list[dict[str, object]] = [
    {"inplace_buffers": False},
    {"allow_buffer_reuse": False},
    {"joint_graph_constant_folding": False},
    {"layout_optimization": False},
    {"split_reductions": False},
    {"emulate_precision_casts": True},
    {"epilogue_fusion": False},
    {"pattern_matcher": False},
    {"cpp.enable_tiling_heuristics": False},
    {"triton.persistent_reductions": False},
    {"max_fusion_size": 1},
    {"realize_opcount_threshold": 0, "realize_reads_threshold": 0, "max_fusion_size": 1},
    {"cpp.simdlen": 1},
    {"use_pre_grad_passes": False},
    {"use_joint_graph_passes": False},
    {"use_post_grad_passes": False},
    {"cpp.threads": 1},
]
# How many that avoid the fault in the repro are tried on the original, for each kind of workaround.
MOST_VERIFIED = 3


class Workaround(Struct, kw_only=True):
    kind: str  # setting or fallback
    description: str
    code: str
    verified: bool = False  # the original model compiles, runs and shows no fault
    then: Failure | None = None  # how the original fails with it
    unsure: Unsure | None = None  # how its results then differ from eager's


class _Change(Struct, frozen=True):
    description: str
    add: dict[str, str] = {}
    drop: str = ""
    statements: tuple[str, ...] = ()

    def applied(self, case: Case) -> Case:
        setup = case.setup
        settings = {k: v for k, v in setup.settings.items() if k != self.drop} | self.add
        return case.with_setup(settings=settings, statements=setup.statements + self.statements)

    def code(self) -> str:
        if self.drop:
            return f"del inductor_configs[{self.drop!r}]"
        lines = [f"inductor_configs[{key!r}] = {value}" for key, value in self.add.items()]
        return "\n".join([*lines, *self.statements])


def original_path(folder: Path, search: SearchState) -> Path:
    if (path := Path(search.original or folder / ORIGINAL)).exists():
        return path
    where = f"is no longer at {search.original}" if search.original else "was too large to keep"
    raise InputError(f"the original model {where}; name it with --model")


def find_workarounds(
    runner: QueryRunner, saved: Saved, original: Case, progress: Progress
) -> list[Workaround]:
    """A setting and a fallback that are verified, and what failed on the original on the way."""
    assert saved.search is not None
    small, build, found = saved.case, saved.search.build, []
    if not _fails(runner, small, build, saved.search.tries):
        raise InputError("the repro does not fail here, so there is nothing to work around")
    for kind, changes in (
        ("setting", _settings(small.setup, runner.forks)),
        ("fallback", _fallbacks(runner, small)),
    ):
        attempts = 0
        for change in changes:
            progress.say(f"trying to {change.description}")
            if _fails(runner, change.applied(small), build, saved.search.tries):
                continue
            progress.say(f"that avoids it; verifying on the original: {change.description}")
            answer = runner.ask(change.applied(original), Build.STANDARD)
            found.append(
                Workaround(
                    kind=kind,
                    description=change.description,
                    code=change.code(),
                    verified=_passes(answer),
                    then=answer.failure,
                    unsure=answer.unsure,
                )
            )
            if found[-1].verified or (attempts := attempts + 1) == MOST_VERIFIED:
                break
    return found


def _fails(runner: QueryRunner, case: Case, build: Build, tries: int) -> bool:
    answers = (runner.ask(case, build) for _ in range(tries))
    return not all(map(_passes, answers))


def _passes(answer: Answer) -> bool:
    checked = answer.unsure is None or answer.unsure.explained
    return checked and answer.failure is None and not answer.invalid


def _settings(setup: Setup, on_cpu: bool) -> Iterator[_Change]:
    for key in setup.settings:
        yield _Change(f"leave out the setting {key}", drop=key)
    for settings in SETTINGS:
        add = {key: repr(value) for key, value in settings.items()}
        if not any(key.startswith("triton." if on_cpu else "cpp.") for key in add):
            yield _Change("set " + ", ".join(f"{k}={v}" for k, v in add.items()), add)


def _fallbacks(runner: QueryRunner, case: Case) -> Iterator[_Change]:
    for op, statements in runner.fallbacks(case).items():
        yield _Change(f"run {op} as a fallback", statements=statements)


def workaround_summary(found: list[Workaround]) -> Iterator[str]:
    for item in sorted(found, key=lambda item: not item.verified):
        if item.verified:
            yield f"Verified on the original model: {item.description}. Before you compile:\n"
            yield from (f"    {line}" for line in item.code.splitlines())
            yield ""
            yield from [*unsure_lines(item.unsure), ""] if item.unsure else ()
        elif item.unsure:
            yield f"To {item.description} avoids the fault in the repro. As for the original:"
            yield from unsure_lines(item.unsure)
        else:
            yield f"To {item.description} avoids the fault in the repro, but not in the original:"
            yield f"    {item.then or 'it no longer runs'}"
    if not any(item.verified for item in found):
        yield "No workaround was found."
