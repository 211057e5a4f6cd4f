"""Each remedy is followed on a program that has its cause, and must remove that cause."""

import logging
import threading
import time
import warnings
import zlib
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._inductor.custom_graph_pass import CustomGraphPass

from inductor_trace._analysis import remedies
from inductor_trace._analysis.findings import findings
from inductor_trace._analysis.totals import Totals

from .support import tag

X = torch.ones(4, 4)
LOG, LSTM = logging.getLogger(__name__), nn.LSTM(4, 4)
PROGRAMS = {}


def eager(function, **options):
    return torch.compile(function, backend="eager", **options)


def found(trace):
    return findings(trace, Totals(trace), ())


def advised(words):
    """Register a program, which follows the remedy that has these words if it is `fixed`."""
    return lambda program: PROGRAMS.setdefault(program.__name__, (program, words))


def setting(name, fixed, config=torch._dynamo.config):
    return config.patch({name: True}) if fixed else nullcontext()


def reporting(report, fixed):
    def f(x):
        y = x + 1
        if not (fixed and torch.compiler.is_compiling()):
            report()
        return y * 2

    eager(f)(X)


@advised("is_compiling")
def printing(fixed):
    reporting(lambda: print(end=""), fixed)


@advised("is_compiling")
def logging_a_message(fixed):
    reporting(lambda: LOG.info("step"), fixed)


@advised("is_compiling")
def warning(fixed):
    reporting(lambda: warnings.warn("step", stacklevel=1), fixed)


@advised("is_compiling")
def reading_the_clock(fixed):
    reporting(lambda: time.time(), fixed)


@advised("is_compiling")
def asking_for_an_inference_tensor(fixed):
    reporting(lambda: X.is_inference(), fixed)


@advised("Remove its call")
def asking_for_a_break(fixed):
    eager(lambda x: (x + 1, fixed or torch._dynamo.graph_break(), x * 2))(X)


@advised("Hold the lock")
def lock(fixed):
    held = threading.RLock()
    with held:
        eager(lambda x: (x + 1, fixed or held.acquire(), x * 2))(X)


def checksum(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(zlib.crc32(x.numpy().data))


@advised("custom_op")
def c_extension(fixed):
    call = checksum
    if fixed:
        call = torch.library.custom_op("remedies::checksum", checksum, mutates_args=())
        call.register_fake(lambda x: x.new_empty((), dtype=torch.int64))
    eager(lambda x: x + call(x * 2))(X)


@advised("capture_scalar_outputs")
def item(fixed):
    with setting("capture_scalar_outputs", fixed):
        eager(lambda x: x * x.sum().item())(X)


@advised("capture_scalar_outputs")
def tolist(fixed):
    with setting("capture_scalar_outputs", fixed):
        eager(lambda x: x * x[0].long().tolist()[0])(X)


@advised("capture_dynamic_output_shape_ops")
def boolean_mask(fixed):
    with setting("capture_dynamic_output_shape_ops", fixed):
        eager(lambda x: (x + 1)[x > 0] * 2)(X)


@advised("torch.where")
def branch(fixed):
    def f(x):
        return torch.where(x.sum() > 0, x + 1, x) if fixed else x + 1 if x.sum() > 0 else x

    eager(f)(X)


@advised("allow_rnn")
def lstm(fixed):
    with setting("allow_rnn", fixed):
        eager(lambda x: LSTM(x + 1)[0] * 2)(X)


@advised("backward() outside")
def backward(fixed):
    weight = torch.ones(4, requires_grad=True)
    if fixed:
        eager(lambda x: (x * weight).sum())(X).backward()
    else:
        eager(lambda x: (x * weight).sum().backward())(X)


@advised("maybe_mark_dynamic")
def batch_size(fixed):
    f, inputs = eager(lambda x: x + 1), [torch.ones(rows, 2) for rows in (3, 4, 5)]
    if fixed:
        torch._dynamo.maybe_mark_dynamic(inputs[0], 0)
    return [f(x) for x in inputs]


@advised("force_parameter_static_shapes")
def parameters_of_many_sizes(fixed):
    f, weights = eager(lambda x: x + 1), [nn.Parameter(torch.ones(n)) for n in (3, 4, 5)]
    with torch._dynamo.config.patch(force_parameter_static_shapes=not fixed):
        if fixed:
            torch._dynamo.maybe_mark_dynamic(weights[0], 0)
        return [f(weight) for weight in weights]


@advised("add to it outside")
def growing_list(fixed):
    f, kept = eager(lambda x, kept: x + 1 if fixed else kept.append(x + 1)), [X]
    for _ in range(3):
        result = f(X, kept)
        kept += [result] * fixed


@advised("Pad this dimension")
def batch_of_one(fixed):
    f = eager(lambda x: x + 1, dynamic=True)
    return f(torch.ones(3)), f(torch.ones(2 if fixed else 1))


@advised("Pad the input")
def loop_over_rows(fixed):
    f = eager(lambda x: sum(x[row] for row in range(len(x))))
    return [f(torch.ones(8 if fixed else rows, 2)) for rows in (3, 4, 5)]


@advised("contiguous")
def transposed(fixed):
    f = eager(lambda x: x + 1)
    return f(X), f(X.T.contiguous() if fixed else X.T)


@advised("Convert the input")
def float64(fixed):
    f = eager(lambda x: x + 1)
    return f(X), f(X.double().float() if fixed else X.double())


@advised("learning rate as a tensor")
def scheduled_learning_rate(fixed):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1) if fixed else 0.1)
    schedule, step = torch.optim.lr_scheduler.StepLR(optimizer, 1), eager(optimizer.step)
    model(X).sum().backward()
    for _ in range(3):
        step(), schedule.step()


class Classifier(nn.Module):
    def __init__(self, kind=None, steps=None):
        super().__init__()
        self.kind, self.steps = kind, steps

    def forward(self, x):
        if self.kind is None:  # @kind
            self.kind = "classes"
        if self.steps is not None:
            self.steps += 1
        return x + 1


@advised("set it before")
def attribute_set_by_the_first_call(fixed):
    model = eager(Classifier("classes" if fixed else None))
    return model(X), model(X)


@advised("in a tensor")
def step_counter(fixed):
    model = eager(Classifier("classes", torch.tensor(0) if fixed else 0))
    return model(X), model(X)


class Clip(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-1, 1))


@advised("autograd_cache_allow_custom_autograd_functions")
def custom_function(fixed):
    weight = torch.ones(4, 4, requires_grad=True)
    with setting("autograd_cache_allow_custom_autograd_functions", fixed, torch._functorch.config):
        torch.compile(lambda x: Clip.apply(x @ weight))(X)


class NamedPass(CustomGraphPass):
    def __call__(self, graph):
        pass

    def uuid(self):
        return "1"


@advised("CustomGraphPass")
def custom_pass(fixed):
    options = {"post_grad_custom_post_pass": NamedPass() if fixed else lambda graph: None}
    torch.compile(lambda x: x @ x, options=options)(X)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PROGRAMS)
def test_following_the_remedy_removes_the_cause(traced, name):
    program, words = PROGRAMS[name]
    before = found(traced(lambda: program(False)))
    if not before and torch.__version__ >= "2.14":
        pytest.skip("this torch no longer has the cause")
    (finding,) = before
    assert words in finding.remedy
    assert finding.file == __file__
    assert found(traced(lambda: program(True))) == []


def test_every_remedy_has_a_program():
    tables = remedies._BREAKS, remedies._GUARDS, remedies._BYPASSES
    texts = [text for table in tables for text in table.values()]
    for text in [*texts, remedies.SIZE_IS_FIXED, remedies.SIZE_VARIES, remedies.PARAMETER_VARIES]:
        assert any(words in text for _, words in PROGRAMS.values()), text


def test_each_cause_of_a_recompile_is_shown(traced):
    def run():
        model = eager(Classifier())
        model(X), model(X)
        with torch.no_grad():
            model(X)

    attribute, mode = sorted(found(traced(run)), key=lambda item: "grad_mode" in item.reason)
    assert (attribute.reason, tag(attribute)) == ("self.kind is None", "kind")
    assert ("grad_mode" in mode.reason, mode.remedy) == (True, "")


@pytest.mark.parametrize("stage", ["dynamo", "inductor"])
def test_a_size_that_a_line_fixes_is_put_on_that_line(traced, stage):
    def f(x):
        y = x + 1
        if stage == "dynamo":
            return [y[0] for _ in range(len(y[0]))]  # @dynamo
        return nn.functional.adaptive_avg_pool2d(y, 2)  # @inductor

    compiled = eager(f) if stage == "dynamo" else torch.compile(f)
    (finding,) = found(traced(lambda: [compiled(torch.ones(1, rows, 4)) for rows in (4, 6)]))
    assert (tag(finding), finding.remedy) == (stage, remedies.SIZE_IS_FIXED)
    assert "x.size()[1]" in finding.reason


def test_what_happens_inside_an_optimizer_is_put_on_the_users_line(traced):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.1))

    def run():
        step = eager(optimizer.step)
        model(X).sum().backward()
        for number in range(4):
            optimizer.param_groups[0]["betas"] = 0.9 - number / 10, 0.99
            step()  # @step

    with torch._dynamo.config.patch(recompile_limit=1):
        trace = traced(run)
    assert trace.recompiles[-1].hit_limit
    assert {(tag(item), item.remedy) for item in found(trace)} == {("step", "")}
