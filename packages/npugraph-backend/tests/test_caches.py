"""A write to a part of an input goes to that input, and copies no more than the part."""

import warnings

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from npugraph_backend import SkipWarning, report
from npugraph_backend._analysis.in_place import write_in_place

pytestmark = pytest.mark.filterwarnings("error::npugraph_backend.SkipWarning")


@torch.library.custom_op("cache_tests::store", mutates_args=("cache",))
def store(cache: torch.Tensor, row: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    cache[0].copy_(row)
    return row + 1, row * 2


store.register_fake(lambda cache, row: (torch.empty_like(row), torch.empty_like(row)))

WRITES = {
    "index_copy": lambda cache, row, at: cache.index_copy_(0, at, row[None]),
    "index_put": lambda cache, row, at: cache.__setitem__(at, row),
    "scatter": lambda cache, row, at: cache.scatter_(0, at.expand(1, 4), row[None]),
    "slices": lambda cache, row, at: cache[:4, 1:3].copy_(row[:2]),
    "select": lambda cache, row, at: cache[1].add_(row),
    "index_put in a slice": lambda cache, row, at: cache[:4].__setitem__(at, row),
    "custom": lambda cache, row, at: store(cache, row)[1],
}
OTHERS = {
    "row": lambda cache, row, at: cache[2],
    "clone": lambda cache, row, at: cache.clone(),
    "sum": lambda cache, row, at: cache.sum(0),
    "transposed": lambda cache, row, at: cache.t()[1].mul_(2),
    "swap": lambda cache, row, at: cache.copy_(cache.index_copy(0, at, row[None])),
    "kept": lambda cache, row, at: (new := cache.index_fill(0, at, 2), cache.copy_(new))[0],
}
steps = st.tuples(st.sampled_from([*WRITES, *OTHERS]), st.integers(0, 1), st.booleans())


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(program=st.lists(steps, min_size=1, max_size=5), transposed=st.booleans())
def test_random_writes(target, program, transposed):
    warnings.simplefilter("ignore", SkipWarning)

    def f(caches, row, at):
        results = []
        for name, which, returned in program:
            result = (WRITES | OTHERS)[name](caches[which], row, at)
            row = row + caches[1 - which][0]
            if returned and result is not None:
                results.append(result)
        return [row, *results]

    torch.compiler.reset()
    seen = []
    for function in (torch.compile(f, backend="npugraph", options=target.options), f):
        torch.manual_seed(0)
        caches = [torch.randn(4, 4).to(target.device) for _ in range(2)]
        caches[1] = caches[1].t() if transposed else caches[1]
        rows, places = torch.randn(3, 4).to(target.device), torch.arange(3).to(target.device)
        seen.append([function(caches, rows[i], places[i : i + 1]) for i in range(3)] + caches)
    assert_close(*seen, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("source", "result", "in_place"),
    [
        (lambda cache: cache[:1] * 2, lambda old, new: new * 2, True),
        (lambda cache: cache[:1] * 2, lambda old, new: old[0] * new, False),
        (lambda cache: cache[:1] * 2, lambda old, new: new[1], False),
        (lambda cache: cache[:1], lambda old, new: new * 2, False),
    ],
    ids=["plain", "old values are read", "new values are returned", "source overlaps"],
)
def test_which_writes_go_in_place(source, result, in_place):
    def f(cache, at):
        new = cache.index_copy(0, at, source(cache))
        value = result(cache, new)
        cache.copy_(new)
        return value

    ours, theirs = (torch.arange(6.0).view(3, 2) for _ in range(2))
    module = make_fx(f, tracing_mode="fake")(ours, at := torch.tensor([1]))
    write_in_place(module.graph)
    assert ("index_copy_." in module.recompile().src) == in_place
    assert_close((module(ours, at), ours), (f(theirs, at), theirs))


@pytest.mark.fake_npu
@pytest.mark.parametrize("name", WRITES)
def test_no_copy_of_the_cache(name):
    from torch_npu.kernels import launches

    def step(cache, row, at):
        WRITES[name](cache, row, at)
        WRITES[name](cache, row * 2, at + 1)
        return cache.sum(0)

    compiled, row = torch.compile(step, backend="npugraph"), torch.randn(4).npu()
    ours, theirs = (torch.zeros(256, 4).npu() for _ in range(2))
    for at in torch.arange(3).npu().split(1):
        with launches() as log:
            result = compiled(ours, row, at)
        assert_close((result, ours), (step(theirs, row, at), theirs))
    assert 0 < sum(one.nbytes for one in log) < ours.nbytes and report().replays == 2


def write_row(cache, row):
    cache[1] = row
    return cache.sum(0)


def test_each_new_cache_that_lasts_is_used_in_place(device):
    compiled, row = torch.compile(write_row, backend="npugraph"), torch.ones(4, device=device)
    for n in range(6):
        cache = torch.full((3, 4), float(n), device=device)
        assert_close([compiled(cache, row) for _ in range(4)], [row + 2 * n] * 4)
        assert cache._version >= 4
    assert (report().recordings, report().replays) == (1, 18)


def test_a_cache_that_keeps_moving_is_copied(device):
    compiled = torch.compile(write_row, backend="npugraph", options={"strict": True})
    row = torch.ones(4, device=device)
    with pytest.warns(SkipWarning, match="keeps moving"):
        for n in range(8):
            cache = torch.full((3, 4), float(n), device=device)
            assert_close((compiled(cache, row), cache[1]), (row + 2 * n, row))
    assert (report().recordings, report().replays) == (1, 4)
