"""The checker in code, and in pytest."""

from __future__ import annotations

import atexit
import warnings
from collections.abc import Callable, Collection
from contextlib import closing
from functools import cache

from .catalog import Case, cases, select
from .loading import AnyBackend, handle_of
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
) -> Report:
    """Run small programs with `backend` and in eager, in a child process, and compare.

    Args:
        backend: A function, a registered name, `module:attr` or `file.py:attr`.
        k: Run only the checks whose names contain this. Commas separate alternatives.
        timeout: Seconds for each check.
        progress: Called with each check as it ends.

    Raises `BackendLoadError` if the backend or the device cannot be used.
    """
    if not timeout > 0:
        raise ValueError(f"the timeout must be over 0 seconds, not {timeout}")
    selected, handle = select(k), handle_of(backend)
    checks = []
    with closing(Runner(handle, str(device), timeout)) as runner:
        for case in selected:
            checks.append(runner.run(case))
            if progress:
                progress(checks[-1])
    return Report(handle.name, str(device), tuple(checks))


def backend_tests(
    backend: AnyBackend,
    *,
    device: str = "cpu",
    k: str | None = None,
    timeout: float = TIMEOUT,
    known_failures: Collection[str] = (),
    strict: bool = False,
) -> Callable[..., None]:
    """Return a test function with one parameter for each check: `test_x = backend_tests(...)`.

    A refusal skips the test, and a fallback or a warning warns; with `strict`, these fail too. They
    also fail if the backend computes none of the checks. The checks named in `known_failures` must
    fail, and count as expected failures.
    """
    import pytest

    if unknown := set(known_failures) - {case.name for case in cases()}:
        raise ValueError(f"no check is named {min(unknown)!r}")

    @cache
    def runner() -> Runner:
        made = Runner(handle_of(backend), str(device), timeout)
        atexit.register(made.close)
        return made

    @cache
    def computes_any() -> bool:
        """Not taken from earlier tests, since pytest may run only some, or in several processes."""
        return any(runner().run(case).computed for case in select(k))

    def parameter(case: Case) -> object:
        marks = pytest.mark.xfail(case.name in known_failures, reason="known", strict=True)
        return pytest.param(case, id=case.name, marks=marks)

    @pytest.mark.parametrize("case", [parameter(case) for case in select(k)])
    def test_backend(case: Case) -> None:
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
