import collections
import dataclasses
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import aot_utils

from .support import aot_graphs

Pair = collections.namedtuple("Pair", "first second")
LEAVES = st.sampled_from([1, 2.5, 1j, None, "a", True, torch.float16, torch.device("cpu")])
TREES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.sampled_from("abc"), inner)
    ),
    max_leaves=8,
)


@dataclasses.dataclass
class Box:
    content: object


@given(TREES, TREES)
def test_any_structure_comes_back_with_its_own_types(first, second):
    for function in (lambda a, b: a, lambda a, b: (b, [a])):
        flat_fn, thunk = aot_utils.create_tree_flattened_fn(function, (first,), {"b": second})
        flat = flat_fn(*pytree.tree_leaves((first, second)))
        assert repr(thunk.unflatten(flat)) == repr(function(first, second))
    assert repr(aot_utils.partial_flatten_asdict(first)) == repr(first)
    assert repr(aot_utils.get_symint_hints(first)) == repr(first)


def test_a_flattened_function_can_be_traced():
    x = torch.ones(2)
    flat_fn, thunk = aot_utils.create_tree_flattened_fn(
        lambda d: (d["x"] + 1, d["x"] * 3), [{"x": x}]
    )
    torch.testing.assert_close(thunk_result := make_fx(flat_fn)(x)(x * 2), [x * 3, x * 6])
    assert type(thunk.unflatten(thunk_result)) is tuple


def test_the_output_that_cannot_be_traced_is_named():
    flat_fn, thunk = aot_utils.create_tree_flattened_fn(lambda: {"ok": 1, "extra": [0, Box(1)]}, ())
    with pytest.raises(TypeError, match=r"output\['extra'\]\[1\] is a Box"):
        flat_fn()
    with pytest.raises(RuntimeError, match="until the flattened function has run"):
        thunk.unflatten([])


def test_a_thunk_keeps_its_structure():
    thunk = aot_utils.PytreeThunk()
    for _ in range(2):
        thunk.set(pytree.tree_structure((1, 2)))
    with pytest.raises(ValueError, match=r"were \(\*, \*\), and now are \[\*, \*\]"):
        thunk.set(pytree.tree_structure([1, 2]))
    with pytest.raises(ValueError, match="takes 2 values, not 1"):
        thunk.unflatten([1])


def test_dataclasses_in_namedtuples_and_dataclass_types():
    inner = Box(1)
    found = aot_utils.partial_flatten_asdict({"k": Pair(Box(inner), Box)})
    assert found == {"k": Pair({"content": inner}, Box)}
    assert found["k"].first["content"] is inner


def test_strict_zip_takes_iterators_and_nothing():
    assert list(aot_utils.strict_zip(iter("ab"), range(2))) == [("a", 0), ("b", 1)]
    assert list(aot_utils.strict_zip()) == []
    with pytest.raises(ValueError, match="shorter"):
        list(aot_utils.strict_zip("ab", iter("a")))


def test_hints_are_plain_numbers_and_add_no_guard():
    gm, _ = aot_graphs(lambda x: (x * 2).nonzero(), torch.ones(5, 7), dynamic=True)["inference"]
    doubled, found = (
        n.meta["val"]
        for n in gm.graph.nodes
        if n.name.startswith(("mul", "nonzero")) and torch.is_tensor(n.meta["val"])
    )
    rows, columns = doubled.shape
    guards = len(rows.node.shape_env.guards)
    with warnings.catch_warnings(action="error"):
        hints = aot_utils.get_symint_hints(
            Pair(doubled.shape, {"n": [rows * columns, rows > 3, rows / 2]})
        )
    assert repr(hints) == repr(Pair(torch.Size([5, 7]), {"n": [35, True, 2.5]}))
    assert aot_utils.get_symint_hints(found.shape) == (None, 2)
    assert len(rows.node.shape_env.guards) == guards
    assert all(isinstance(value, aot_utils.KNOWN_TYPES) for value in (rows, doubled))
