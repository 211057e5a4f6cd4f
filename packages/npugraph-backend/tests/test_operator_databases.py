"""torch's OpInfo and ModuleInfo samples, replayed on other values than those recorded."""

import itertools
import re
import warnings
from collections import Counter

import pytest
import torch
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from npugraph_backend import CaptureError, capture, report, reset

pytestmark = pytest.mark.slow
SAMPLES = 4
EXTREMES = [float("nan"), float("inf"), -float("inf"), 0.0, 1e30, -1e30]
EXPLAINED = re.compile(
    # Where squares overflow, the package's layer norm gives NaN. Torch's gives NaN or 0.
    r".*(layer_norm|LayerNorm|Transformer).* with -?1e\+30: .* nan at"
    # The package's GELU of infinity is infinity. Torch's is too, but NaN with AVX-512.
    r"|nn\.(functional\.gelu|GELU) .* with inf: .* Mismatched elements: 1 / .* nan at"
)


def is_tensor(value):
    return isinstance(value, torch.Tensor)


def split(arguments):
    """Its tensors, all else about it, and how to put other tensors in their place."""
    leaves, structure = pytree.tree_flatten(arguments)
    rest = [(v.shape, v.stride(), v.dtype) if is_tensor(v) else repr(v) for v in leaves]

    def join(tensors):
        given = iter(tensors)
        return pytree.tree_unflatten(
            [next(given) if is_tensor(v) else v for v in leaves], structure
        )

    return [leaf for leaf in leaves if is_tensor(leaf)], rest, join


def copied(tensor):
    memory = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().clone())
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def with_extreme(tensors, value):
    first = copied(tensors[0])
    first[(0,) * first.dim()] = value
    return [first, *tensors[1:]]


def outcome(function, tensors):
    tensors = list(map(copied, tensors))
    torch.manual_seed(0)
    try:
        with torch.no_grad():
            return pytree.tree_leaves(function(*tensors)), tensors
    except CaptureError:
        raise
    except Exception as error:
        return error


def compare(function, first, second, extremes):
    """What became of one case: a word, or the difference."""
    tensors = list(filter(is_tensor, pytree.tree_leaves(first)))
    if not tensors or any(t.layout != torch.strided or t.is_conj() for t in tensors):
        return "not tried"
    (tensors, rest, join), (others, other_rest, _) = split(first), split(second)

    def flat(*given):
        args, kwargs = join(given)
        return function(*args, **kwargs)

    calls = {"recorded": tensors, "other values": others if rest == other_rest else tensors}
    if extremes and tensors[0].is_floating_point() and tensors[0].numel():
        calls |= {f"with {value}": with_extreme(tensors, value) for value in EXTREMES}
    try:
        captured = capture(flat, *tensors)
    except CaptureError:
        return "refused"
    for name, inputs in calls.items():
        expected, found = outcome(flat, inputs), outcome(captured, inputs)
        if isinstance(expected, Exception) != isinstance(found, Exception):
            return f"{name}: {found!r:.200}, but eager gives {expected!r:.200}"
        try:
            if not isinstance(expected, Exception):
                assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
        except AssertionError as error:
            return f"{name}: {' '.join(str(error).split())}"
    return "replayed" if report().replays else "not recorded"


def two_draws(make):
    draws = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        draws.append(list(itertools.islice(make(), SAMPLES)))
    return zip(*draws, strict=False)


def operator_cases():
    from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        if "empty" in info.name or info.name in ("resize_", "resize_as_"):
            continue  # Their values are arbitrary.
        for dtype in {torch.float32, torch.complex64} & set(info.supported_dtypes("cpu")):
            if dtype.is_complex and "linalg" not in info.name and "pinv" not in info.name:
                continue
            draws = two_draws(lambda i=info, d=dtype: i.sample_inputs_func(i, "cpu", d, False))
            for n, pair in enumerate(draws):
                first, second = (((s.input, *s.args), s.kwargs) for s in pair)
                yield f"{info.full_name} {dtype} {n}", info.op, first, second


def module_cases():
    from torch.testing._internal.common_modules import module_db

    for info in module_db:
        make = lambda i=info: i.module_inputs_func(i, "cpu", torch.float32, False, False)  # noqa: E731
        for n, pair in enumerate(two_draws(make)):
            built = pair[0].constructor_input
            if pair[0].forward_input and not info.is_lazy:
                module = info.module_cls(*built.args, **built.kwargs).eval()
                first, second = ((s.forward_input.args, s.forward_input.kwargs) for s in pair)
                yield f"{info.name} {n}", module, first, second


@pytest.mark.parametrize(("cases", "least"), [(operator_cases, 2000), (module_cases, 300)])
def test_replays_match_eager(cases, least):
    counts, differences = Counter(), {}
    with warnings.catch_warnings(action="ignore"):
        for name, function, first, second in cases():
            reset()
            # On such values LAPACK may crash or hang, in eager too. For NaN, torch's polynomials
            # return a variable that they never set.
            extremes = not re.match(r"linalg|.*(svd|lobpcg|pinv|pca_|matrix_exp|_polynomial)", name)
            result = compare(function, first, second, extremes)
            counts[result if ":" not in result else "different"] += 1
            if ":" in result and not EXPLAINED.match(f"{name} {result}"):
                differences[name] = result
    assert differences == {}
    assert counts["replayed"] >= least, counts
