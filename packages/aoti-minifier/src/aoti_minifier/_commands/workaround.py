"""Looks for a way around a minified fault, and verifies it on the original model."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from .._case.case import Case
from .._case.failure import Failure, Unsure
from .._case.formats import Saved, SearchState
from .._case.job import Build
from .._errors import InputError
from .._output.folder import ORIGINAL
from .._output.progress import Progress
from .._output.summary import unsure_lines
from .._queries.runner import QueryRunner
from .._search import remedies
from .._search.stages import fails


class Workaround(Struct, kw_only=True):
    kind: str  # setting or fallback
    description: str
    code: str
    verified: bool = False  # the original model compiles, runs and shows no fault
    then: Failure | None = None  # how the original fails with it
    unsure: Unsure | None = None  # how its results then differ from eager's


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
    if not fails(runner, small, build, saved.search.tries):
        raise InputError("the repro does not fail here, so there is nothing to work around")
    is_aoti, settings = small.setup.target == "aoti", remedies.own_settings(small.setup)
    if is_aoti or small.setup.target == "inductor":
        settings += remedies.settings(runner.forks)
    for kind, changes in (
        ("setting", [*settings, *remedies.before_inductor(small)]),
        ("fallback", [remedies.fallback(*item) for item in runner.fallbacks(small).items()]),
    ):
        attempts = 0
        for change in changes:
            progress.say(f"trying to {change.description}")
            if fails(runner, change.applied(small), build, saved.search.tries):
                continue
            progress.say(f"that avoids it; verifying on the original: {change.description}")
            answer = runner.ask(change.applied(original), Build.STANDARD)
            found.append(
                Workaround(
                    kind=kind,
                    description=change.description,
                    code=change.for_configs() if is_aoti else change.for_script(small.setup),
                    verified=answer.passes,
                    then=answer.failure,
                    unsure=answer.unsure,
                )
            )
            if found[-1].verified or (attempts := attempts + 1) == remedies.MOST_VERIFIED:
                break
    return found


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
