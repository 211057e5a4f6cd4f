"""The checker in code, and in pytest."""

from __future__ import annotations

import atexit
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from functools import cache

from .catalog import Case
from .loading import AnyBackend, Handle, handle_of
from .plan import DTYPES, MODES, SAMPLES, Plan, Task, names
from .results import NOTHING_PROVEN, Check, Report
from .runner import Runner

TIMEOUT = 180.0


def check_backend(
    backend: AnyBackend,
    *,
    device: str = "cpu",
    k: str | None = None,
    timeout: float = TIMEOUT,
    progress: Callable[[Check], object] | None = None,
    ops: bool = False,
    models: bool = False,
    dtypes: str | Sequence[object] | None = None,
    modes: str | Sequence[str] = MODES,
    samples: int = SAMPLES,
    jobs: int = 1,
) -> Report:
    """Run small programs with `backend` and in eager, in a child process, and compare.

    Args:
        backend: A function, a registered name, `module:attr` or `file.py:attr`.
        k: Run only the checks whose names contain this. Commas separate alternatives.
        timeout: Seconds for each check, or for each sample of an operator.
        progress: Called with each check as it ends.
        ops: Check the operators of torch's OpInfo database, in place of the contract with PyTorch.
        models: The same for small models, in inference and training.
        dtypes: For operators. By default float32, or another for an operator that lacks it.
        modes: For operators: some of `forward`, `backward`, `non_contiguous` and `dynamic`.
        samples: How many of OpInfo's samples each operator gets.
        jobs: How many processes run checks.

    Raises `BackendLoadError` if the backend or the device cannot be used.
    """
    plan = Plan(str(device), k, ops, models, names(dtypes, DTYPES), names(modes, MODES), samples)
    handle, checks = handle_of(backend), {}
    with closing(Runner(handle, plan, timeout, jobs)) as runner:
        tasks = runner.selected()
        with closing(runner.run_all(tasks)) as running:
            for check in running:
                checks[check.name] = check
                if progress:
                    progress(check)
    return Report(handle.name, plan.device, tuple(checks[task.name] for task in tasks))


def backend_tests(
    backend: AnyBackend,
    *,
    device: str = "cpu",
    k: str | None = None,
    timeout: float = TIMEOUT,
    known_failures: Collection[str] = (),
    strict: bool = False,
    ops: bool = False,
    models: bool = False,
    dtypes: str | Sequence[object] | None = None,
    modes: str | Sequence[str] = MODES,
    samples: int = SAMPLES,
) -> Callable[..., None]:
    """Return a test function with one parameter for each check: `test_x = backend_tests(...)`.

    A refusal skips the test, and a fallback or a warning warns; with `strict`, these fail too. They
    also fail if the backend computes none of the checks. The checks named in `known_failures` must
    fail, and count as expected failures. The other arguments are those of `check_backend`.
    """
    import pytest

    plan = Plan(str(device), k, ops, models, names(dtypes, DTYPES), names(modes, MODES), samples)
    # Listing needs no backend, which may not be ready while pytest collects.
    with closing(Runner(Handle("eager"), plan, timeout)) as lister:
        if unknown := set(known_failures) - {task.name for task in lister.everything()}:
            raise ValueError(f"no check is named {min(unknown)!r}")
        selected = lister.selected()

    @cache
    def runner() -> Runner:
        made = Runner(handle_of(backend), plan, timeout)
        atexit.register(made.close)
        return made

    @cache
    def computes_any() -> bool:
        """Not taken from earlier tests, since pytest may run only some, or in several processes."""
        return any(runner().run(case).computed for case in selected)

    def parameter(case: Case | Task) -> object:
        marks = pytest.mark.xfail(case.name in known_failures, reason="known", strict=True)
        return pytest.param(case, id=case.name, marks=marks)

    @pytest.mark.parametrize("case", [parameter(case) for case in selected])
    def test_backend(case: Case | Task) -> None:
        check = runner().run(case)
        if check.failed or (strict and check.result != "pass"):
            pytest.fail(f"{check}\n\n{check.program}", pytrace=False)
        elif not (check.computed or computes_any()):
            pytest.fail(f"{check}\n\n{NOTHING_PROVEN}", pytrace=False)
        elif check.result == "refused":
            pytest.skip(str(check))
        elif check.result != "pass":
            warnings.warn(str(check), stacklevel=1)

    return test_backend
