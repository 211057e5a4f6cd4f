"""Random programs and random sequences of calls, against eager."""

import copy

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from npugraph_backend import capture, mark_step_begin, report, reset

pytestmark = pytest.mark.filterwarnings("ignore::npugraph_backend.SkipWarning")
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])

PURE = {
    "add": lambda a, b: a + b,
    "scale": lambda a, b: a * 0.5 - b[0],
    "matmul": lambda a, b: (a @ b).tanh(),
    "transpose": lambda a, b: a.t(),
    "softmax": lambda a, b: a.softmax(-1),
    "cumsum": lambda a, b: a.cumsum(0) / 4,
    "cat": lambda a, b: torch.cat([a, b])[1:4],
    "expand": lambda a, b: a.sum(0).expand(3, 3) * b,
    "constant": lambda a, b: torch.ones(3, 3, device=a.device).tril(),
    "double": lambda a, b: (a.double() + b).float(),
}
IMPURE = {
    "write": lambda a, b: a.add_(b.clone()),
    "write row": lambda a, b: (a[1].mul_(0.5), a)[1],
    "cut": lambda a, b: a + (b[b > 100]).sum(),
}


def programs(operations):
    index = st.integers(0, 20)
    steps = st.lists(
        st.tuples(st.sampled_from(list(operations)), index, index), min_size=1, max_size=8
    )
    return st.tuples(steps, st.lists(index, max_size=3))


def function_of(program):
    steps, returned = program

    def f(x, y):
        values = [x, y]
        for name, a, b in steps:
            values.append((PURE | IMPURE)[name](values[a % len(values)], values[b % len(values)]))
        return [values[-1] * 1, *(values[i % len(values)] for i in returned)]

    return f


@settings(with_fixtures, max_examples=30)
@given(program=programs(PURE | IMPURE), aliased=st.lists(st.booleans(), min_size=3, max_size=4))
def test_random_graphs(target, program, aliased):
    f, seen = function_of(program), []
    examples = torch.ones(2, 3, 3, device=target.device)
    for function in (capture(f, *examples, options=target.options), f):
        torch.manual_seed(0)
        memory = torch.randn(len(aliased), 2, 3, 3, device=target.device)
        results = [
            function(x, x if same else y) for (x, y), same in zip(memory, aliased, strict=True)
        ]
        for outputs in results:
            outputs[-1][0].add_(1)  # Shows which results share memory.
        seen.append((results, memory))
    assert_close(*seen, rtol=1e-4, atol=1e-4)


@settings(with_fixtures, max_examples=6)
@given(program=programs(PURE))
def test_random_gradients(target, program):
    torch.compiler.reset()
    f, seen = function_of(program), []
    for function in (torch.compile(f, backend="npugraph", options=target.options), f):
        torch.manual_seed(0)
        xs = [torch.randn(3, 3, device=target.device, requires_grad=True) for _ in range(4)]
        outputs = [y for i in range(3) for y in function(xs[i], xs[i + 1])]
        sum(y.sin().sum() for y in outputs + xs).backward()
        seen.append([x.grad for x in xs])
    assert_close(*seen, rtol=1e-4, atol=1e-4)


def test_random_call_sequences(target):
    ours = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(target.device)
    eager = copy.deepcopy(ours)
    options = target.options | {"max_recordings": 4}
    compiled = torch.compile(ours, backend="npugraph", dynamic=True, options=options)
    actions = st.sampled_from([2, 3, 5, 6, "backward", "update", "move", "reset", "mark"])

    @settings(max_examples=25)
    @given(st.lists(actions, min_size=4, max_size=14))
    def run(sequence):
        seen = []
        for function, model in ((compiled, ours), (eager, eager)):
            torch.manual_seed(0)
            results, pending = [], []
            for action in sequence:
                if isinstance(action, int):
                    pending.append(function(torch.randn(action, 4, device=target.device)))
                    results.append(pending[-1])
                elif action == "backward" and pending:
                    results += torch.autograd.grad(pending.pop(0).sum(), [*model.parameters()])
                elif action in ("update", "move"):
                    pending.clear()
                    weight, new = model[0].weight, torch.randn(4, 4, device=target.device)
                    weight.data = new if action == "move" else weight.data.copy_(new)
                elif function is compiled:
                    (reset if action == "reset" else mark_step_begin)()
                assert report().recordings <= 4
            seen.append(results)
        assert_close(*seen, rtol=1e-4, atol=1e-4)

    run()
