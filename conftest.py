"""Settings shared by the tests of every package."""

import logging
import os
import signal
import sys
import tracemalloc
from unittest import mock

import pytest
from hypothesis import settings

# The same examples on every run, and no deadline, since compiles take what they take.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The suite runs on several workers already; a compile pool in each would only add start-up time.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Threads that spin while they wait would take the other workers' cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def environment():
    """Libraries set variables for good. Dask's OMP_NUM_THREADS changes what later tests compile."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def peak_memory():
    """The peak of Python's allocations in a function, as the lower of two calls.

    Any call may be the one in which Python renews its table of interned strings, of 8 MB.
    """

    def once(function):
        tracemalloc.start()
        try:
            function()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return lambda function: min(once(function), once(function))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    # With pytest's handler on this logger, torch would print each graph a dozen times.
    logger = logging.getLogger("torch.__trace")
    logger.handlers = [h for h in logger.handlers if not type(h).__module__.startswith("_pytest")]
    return (yield)


def pytest_collection_modifyitems(config, items):
    """Without an NPU its tests are left out, not skipped: test_fake_npu.py runs them in a child."""
    marked = [(item, mark.name) for item in items for mark in item.iter_markers()]
    if not any(name in ("npu", "fake_npu") for _, name in marked):
        return
    import torch

    has = {
        "npu": hasattr(torch, "npu") and torch.npu.is_available(),
        "fake_npu": hasattr(sys.modules.get("torch_npu"), "is_fake"),
    }
    left_out = {item for item, name in marked if not has.get(name, True)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
