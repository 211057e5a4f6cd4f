"""The spread of times, and bounds beside a machine's peaks. All times here are made up."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inductor_trace._format.model import Call
from inductor_trace._format.times import Peaks
from inductor_trace._recording.timing.spread import Run, spread

runs = st.builds(Run, st.tuples(st.integers(1, 3)), st.floats(1, 1e6), st.floats(0.01, 1))


@settings(derandomize=True)
@given(st.lists(runs, min_size=1))
def test_the_spread_holds_the_mean(found):
    low, high = spread(found)
    assert 0 < low <= 1 <= high


def test_sizes_are_no_noise_but_outliers_and_a_shared_core_are():
    steady = [Run((size,), 10.0 * size, 1) for size in (1, 50) * 5]
    assert spread(steady) == (1, 1)
    assert spread([Run((), 10.0, 1)] * 9 + [Run((), 110.0, 1)]) == (0.5, 1)
    assert spread([Run((), 20.0, 0.5)] * 10) == (0.5, 1)


@pytest.mark.parametrize(
    ("flops", "quick_us", "peaks", "bound"),
    [
        (4e6, 100, Peaks(50, 20), "compute"),
        (4e6, 100, Peaks(500, 20), "memory"),
        (1e6, 5000, Peaks(50, 20), None),
        (1e6, 5000, None, "memory"),
    ],
)
def test_a_bound_depends_on_the_machine(flops, quick_us, peaks, bound):
    costs = {"bytes": 1e6, "flops": flops, "quick_us": quick_us, "peaks": peaks}
    assert Call(kernel="k", kind="cpp", code_line=1, **costs).bound == bound


def test_random_numbers_count_as_work(traced):
    drop = torch.compile(lambda x: torch.nn.functional.dropout(x + 1, 0.1))
    (graph,) = traced(lambda: drop(torch.ones(128, 128))).graphs
    assert [call.bound for call in graph.calls if call.kind == "cpp"] == ["compute"]
