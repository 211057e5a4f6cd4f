"""What is checked on each device, the most telling first."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from .environment import ROOT, requirements
from .outcomes import JUNIT, by_pytest, by_selftest
from .processes import Job

PYTEST = ("pytest>=8.3", "hypothesis")
# A fault in one of these can spoil the device for the rest of its process.
_CASES_ALONE = (
    "training_with_dropout",
    "freed_recordings",
    "decoding_with_a_cache",
    "forwards_before_one_backward",
)


def _program(name: str, module: str, *arguments: str) -> Job:
    return Job(name, ("-m", f"{__package__}.programs.{module}", *arguments))


def probes(device: str) -> tuple[Job, Job]:
    """Whether the device can be used at all, and whether Inductor can compile for it."""
    usable, inductor = (_program(name, "probe", name, device) for name in ("device", "Inductor"))
    # Many machines with an NPU have no Triton for it, and the toolkit is of use there too.
    return replace(usable, needs=("torch>=2.11",)), replace(inductor, optional=device == "npu")


def benchmarks(device: str, no_inductor: str) -> Iterator[Job]:
    """`no_inductor` is why Inductor cannot compile for the device, if it cannot."""
    peers = {
        **({"npugraphs": ""} if device == "npu" else {}),
        "cudagraphs": "" if device == "cuda" else "it records only on CUDA",
        "reduce-overhead": "it records nothing on a CPU" if device == "cpu" else no_inductor,
        "inductor": no_inductor,
    }
    yield _program("benchmark: npugraph", "benchmark", "npugraph", device)
    for name, obstacle in peers.items():
        job = _program(f"benchmark: {name}", "benchmark", name, device)
        yield replace(job, obstacle=obstacle, optional=True)


def checks(device: str, no_inductor: str) -> Iterator[Job]:
    """Those that need many compiles, each in a new process, have no limit but the budget."""

    def main_job(package: str, function: str) -> Job:
        backend = "aot_eager" if no_inductor else "inductor"
        name = f"{package}: {function.replace('_', ' ')}"
        job = _program(name, "main_jobs", function, device, backend)
        return replace(job, needs=requirements(package))

    def selftest(name: str, *words: str) -> Job:
        arguments = "-m", "npugraph_backend", "selftest", "--device", device, "--json", *words
        needs = requirements("npugraph-backend")
        return Job(f"npugraph-backend: {name}", arguments, needs, by_selftest)

    def backend_check(package: str, backend: str) -> Job:
        arguments = "-m", "aot_utils", "check", backend, "--device", device
        return Job(f"{package}: backend checks", arguments, requirements("aot-utils"))

    yield selftest("selftest")
    yield main_job("regional-inductor", "two_forwards")
    if device != "cpu" and not no_inductor:
        yield main_job("regional-inductor", "two_forwards_with_reduce_overhead")
    yield backend_check("aot-utils", f"{__package__}.programs.backends:as_traced")
    yield main_job("inductor-trace", "profile_training")
    yield main_job("aoti-minifier", "healthy_training")
    yield from (selftest(case, "-k", case) for case in _CASES_ALONE)
    yield backend_check("npugraph-backend", "npugraph")
    yield from _tests(device, no_inductor)
    yield replace(main_job("aoti-minifier", "planted_fault"), seconds=math.inf)


def _tests(device: str, no_inductor: str) -> Iterator[Job]:
    def tests(package: str, name: str, without: str = "", obstacle: str = "") -> Job:
        marks = "not (cuda or npu or fake_npu or slow)" if device == "cpu" else device
        arguments = (
            *("-m", "pytest", "-q", "-p", "no:cacheprovider", f"--junitxml={JUNIT}", "--tb=short"),
            *("--disable-warnings", "-m", marks, *(("-k", f"not {without}") if without else ())),
            str(ROOT / "packages" / package / "tests" / name),
        )
        needs = *PYTEST, *requirements(package)
        return Job(f"{package}: {name}", arguments, needs, by_pytest, obstacle=obstacle)

    # `test_case` is the self-test again, as the other tests left out are main jobs again.
    yield tests("npugraph-backend", "test_drivers.py", without="test_case")
    if device == "cuda":
        source = (ROOT / "packages/npugraph-backend/tests/test_cuda.py").read_text("utf-8")
        for name in re.findall(r"^def (test_\w+)", source, re.MULTILINE):
            yield tests("npugraph-backend", f"test_cuda.py::{name}")
        yield tests("regional-inductor", "test_blocks.py", obstacle=no_inductor)
        for name in ("test_compiles.py", "test_memory.py", "test_cpp_wrapper.py"):
            yield tests("inductor-trace", name, obstacle=no_inductor)
        yield replace(tests("aoti-minifier", "test_minify.py", "", no_inductor), seconds=math.inf)
    if device != "cpu":
        yield tests("regional-inductor", "test_devices.py")
        yield tests("aot-utils", "test_checker.py", without="no_false_alarm")
        yield tests("inductor-trace", "test_devices.py")
        yield tests("aoti-minifier", "test_devices.py", without="is_minified")
