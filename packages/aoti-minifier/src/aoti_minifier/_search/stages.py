"""Names the stage of the compiler that is at fault, by leaving stages out."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator

from .._case.case import Case
from .._case.failure import Failure, Kind
from .._case.job import Build
from .._common.frames import parse_frames
from .._queries.runner import QueryRunner
from . import remedies
from .remedies import CODEGEN, PASS, Remedy

DYNAMO, EXPORT, AUTOGRAD, DECOMPOSITION = "Dynamo", "export", "AOTAutograd", "decomposition"
LOWERING, WRAPPER = "Inductor lowering", "wrapper"
# The rungs of torch's compiler bisector below Inductor.
RUNGS = {"aot_eager": AUTOGRAD, "aot_eager_decomp_partition": DECOMPOSITION}

_BY_BUILD_STAGE = {"kernel": CODEGEN, "wrapper": WRAPPER, "link": WRAPPER, "load": WRAPPER}
_BY_FILE = {
    r"/_inductor/fx_passes/": PASS,
    r"/_inductor/codegen/\w*wrapper": WRAPPER,
    r"/_inductor/(codegen/|scheduler)": CODEGEN,
    r"/_inductor/(lowering|graph|kernel/)": LOWERING,
    r"/_decomp/|/_inductor/decomposition": DECOMPOSITION,
    r"/_functorch/": AUTOGRAD,
}
_NO_PASSES, _PLAIN_CODE = remedies.all_settings_of(PASS), remedies.all_settings_of(CODEGEN)


def fails(runner: QueryRunner, case: Case, build: Build, tries: int) -> bool:
    return not all(runner.ask(case, build).passes for _ in range(tries))


def earliest_target(runner: QueryRunner, case: Case, kind: Kind) -> Case:
    """The case with the simplest backend that fails too, in which it is then minified."""
    own = case.setup.target
    if own == "aoti" or kind in ("crash", "timeout"):
        return case
    for rung in list(RUNGS)[: 2 if own == "inductor" else 1]:
        simpler = case.with_setup(target=rung, backend="")
        if rung == own:
            break
        failure = runner.ask(simpler, Build.STANDARD, isolate=False).failure
        if failure and (failure.kind == "accuracy") == (kind == "accuracy"):
            return simpler
    return case


class Stages:
    """The stage of a minified case, and the remedies that avoid its fault."""

    def __init__(
        self, runner: QueryRunner, case: Case, failure: Failure, fails: Callable[[Case], bool]
    ) -> None:
        self.runner, self.case, self.failure, self.fails = runner, case, failure, fails
        self._known: dict[str, bool] = {}

    def avoids(self, remedy: Remedy) -> bool:
        if remedy.description not in self._known:
            self._known[remedy.description] = not self.fails(remedy.applied(self.case))
        return self._known[remedy.description]

    def name(self) -> str:
        target, failure = self.case.setup.target, self.failure
        if target not in ("aoti", "inductor"):
            return RUNGS.get(target, f"backend {target}")
        if failure.stage in _BY_BUILD_STAGE:
            return _BY_BUILD_STAGE[failure.stage]
        for frame in reversed(parse_frames(failure.details) if failure.kind == "compile" else []):
            if found := [name for file, name in _BY_FILE.items() if re.search(file, frame.file)]:
                return found[0]
        if self.avoids(_NO_PASSES):
            return PASS
        if self.avoids(_PLAIN_CODE):
            return CODEGEN
        if target == "aoti" and not any(map(self.avoids, self._fallbacks())):
            return LOWERING if self.fails(self.case.with_setup(target="inductor")) else WRAPPER
        return LOWERING

    def remedies(self, stage: str) -> Iterator[Remedy]:
        """Those that avoid the fault in the repro. The ones that turn off least come first."""
        return filter(self.avoids, self._candidates(stage))

    def _candidates(self, stage: str) -> Iterator[Remedy]:
        setup = self.case.setup
        yield from remedies.own_settings(setup)
        if stage == AUTOGRAD or stage.startswith("backend"):
            yield from remedies.before_inductor(self.case)
            return
        settings = remedies.settings(self.runner.forks) if setup.target not in RUNGS else []
        if stage == PASS:
            yield from self._one_pass()
        if stage in (PASS, CODEGEN):
            group = (_NO_PASSES if stage == PASS else _PLAIN_CODE).add.keys()
            settings = [remedy for remedy in settings if remedy.add.keys() <= group]
            yield from settings[: remedies.CHEAP_SETTINGS if stage == CODEGEN else 2]
        yield from self._fallbacks()
        yield from remedies.before_inductor(self.case)
        if self.case.graph and "attention" in " ".join(self.case.graph.ops()):
            yield remedies.PLAIN_ATTENTION
        # Where all of a group together do not help, none of them is likely to.
        yield from (r for r in settings if stage in (PASS, CODEGEN) or not self._ruled_out(r))

    def _ruled_out(self, remedy: Remedy) -> bool:
        groups = [
            group for group in (_NO_PASSES, _PLAIN_CODE) if remedy.add.keys() <= group.add.keys()
        ]
        return any(not self.avoids(group) for group in groups)

    def _fallbacks(self) -> Iterator[Remedy]:
        return (remedies.fallback(*item) for item in self.runner.fallbacks(self.case).items())

    def _one_pass(self) -> Iterator[Remedy]:
        """Bisect Inductor's passes by name, for the one at which the fault goes."""

        def without(names: list[str]) -> Remedy:
            return remedies.setting({"disabled_passes": ",".join(names)})

        names = self.runner.passes(self.case)
        if names and self.avoids(without(names)):
            ends = range(len(names) - 1)
            last = bisect_left(ends, True, key=lambda end: self.avoids(without(names[: end + 1])))
            yield without([names[last]])
