"""Results past the tolerance that rounding might explain. Most compilers here are made up."""

import json

import msgspec
import pytest
import torch
from torch import fx, nn
from torch.utils import _pytree as pytree
from typer.testing import CliRunner

import aoti_minifier
from aoti_minifier._case.failure import Mismatch, Unsure
from aoti_minifier._case.job import Reply
from aoti_minifier._cli import app
from aoti_minifier._output.summary import unsure_lines
from aoti_minifier._queries.answer import Answer, read_answer
from aoti_minifier._queries.runner import QueryRunner
from aoti_minifier._torch import harness, package

aten = torch.ops.aten
BUG = "cpp.inject_relu_bug_TESTING_ONLY"


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def whole(cents):
    """Rounding decides on which side of a whole number each element falls."""
    return (cents * 0.1 * 10).floor()


def priced(x, cents):
    return x.sin().relu() + whole(cents)


def export(model, **options):
    torch.manual_seed(0)
    inputs = torch.randn(4, 16), torch.arange(64.0).view(4, 16)
    model = model if isinstance(model, nn.Module) else Call(model)
    return torch.export.export(model, inputs, **options)


def compiler(wrong):
    """One that passes each operator's result through `wrong(node, result)`."""

    class Wrong(fx.Interpreter):
        def run_node(self, node):
            return wrong(node, super().run_node(node))

    def compile_it(program, settings, folder, enter):
        compile_it.programs.append(program)
        return Wrong(program.module(check_guards=False)).run

    compile_it.programs = []
    return compile_it


def shifted(*targets, by=1.0):
    return compiler(lambda node, result: result + by if node.target in targets else result)


def rounding_down():
    """A healthy compiler, whose products are one bit lower than eager's."""
    return compiler(lambda node, x: x.nextafter(x - 1) if node.target is aten.mul.Tensor else x)


@pytest.fixture
def attempt(monkeypatch):
    def attempt(model, compile_it, **options):
        monkeypatch.setitem(harness.COMPILERS, "aoti", compile_it)
        return harness.attempt(lambda: export(model, **options), {})

    return attempt


def test_results_within_the_tolerance_are_a_clean_pass_from_one_compile(attempt):
    assert attempt(priced, healthy := shifted()) is None
    assert len(healthy.programs) == 1


def mutating(x, cents):
    total = whole(cents)
    total[:, 1:].add_(x.relu()[:, 1:])
    cents.copy_(total)
    return x.cos()


@pytest.mark.parametrize(
    "model",
    [
        priced,
        mutating,
        lambda x, cents: x.relu() + (cents * 0.1 * 10).long(),
        lambda x, cents: x.relu() + (cents * 0.1 * 10 >= cents),
        lambda x, cents: x.relu() + (cents * 0.1 * 10) % 1,
        lambda x, cents: x.relu() + ((x + 3e6) - 3e6),
        lambda x, cents: x.relu() + nn.functional.dropout(x),
        lambda x, cents: (x.relu() + whole(cents)).long(),
    ],
)
def test_an_operator_that_amplifies_rounding_hides_no_fault_beside_it(attempt, model):
    report = attempt(model, wrong := shifted(aten.relu.default))
    assert (report.kind, report.cause) == ("accuracy", "values")
    assert len(wrong.programs) > 1


def test_nor_one_that_needs_a_fusion(attempt):
    def fused(node, result):
        after_sin = node.target is aten.relu.default and node.args[0].target is aten.sin.default
        return result + 1 if after_sin else result

    report = attempt(priced, compiler(fused))
    assert "by up to 1, " in report.message
    assert "even with eager's values around aten.floor.default" in report.message


def test_nor_one_that_needs_a_dynamic_dimension(attempt):
    def dynamic(node, result):
        is_relu = node.target is aten.relu.default
        is_dynamic = is_relu and isinstance(node.meta["val"].shape[0], torch.SymInt)
        return result + 1 if is_dynamic else result

    shapes = [({0: torch.export.Dim.AUTO}, {0: torch.export.Dim.AUTO})]
    assert attempt(priced, compiler(dynamic), dynamic_shapes=shapes).kind == "accuracy"


def test_nor_in_a_program_with_nested_and_constant_inputs(monkeypatch):
    class Nested(nn.Module):
        def forward(self, mode, batch, *, times):
            return {"y": priced(batch["x"], batch["cents"]) * times, "mode": mode}

    x, cents = export(priced).example_inputs[0]
    program = torch.export.export(Nested(), (None, {"x": x, "cents": cents}), {"times": 2})

    def compile_it(program, *arguments):
        run = shifted(aten.relu.default)(program, *arguments)
        return lambda *args, **kwargs: run(
            *pytree.tree_leaves((args, kwargs)), enable_io_processing=False
        )

    monkeypatch.setitem(harness.COMPILERS, "aoti", compile_it)
    report = harness.attempt(lambda: program, {})
    assert "even with eager's values" in report.message


def test_nor_its_own(attempt):
    assert attempt(priced, shifted(aten.floor.default)).kind == "accuracy"


def test_the_operator_is_named_if_each_was_tested(attempt):
    report = attempt(lambda x, _: x.relu() + ((x + 3e6) - 3e6), shifted(aten.relu.default))
    assert "on identical inputs, relu = aten.relu.default differs from eager" in report.message


def test_only_the_results_that_a_fault_feeds_are_wrong(attempt):
    def both(node, x):
        if node.target is aten.mul.Tensor:
            return x.nextafter(x - 1)
        return x + 2 if node.target is aten.relu.default else x

    report = attempt(lambda x, cents: (whole(cents), priced(x, cents)), compiler(both))
    assert (report.kind, [m.index for m in report.mismatches]) == ("accuracy", [1])


def test_a_flip_by_rounding_is_no_failure_and_no_clean_pass(attempt):
    report = attempt(priced, rounding_down())
    [difference] = report.mismatches
    assert (report.kind, difference.largest) == ("explained", pytest.approx(1))
    assert difference.elements > 32
    assert "can flip aten.floor.default" in report.message


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.total = nn.BatchNorm1d(16), nn.Buffer(torch.zeros(16))

    def forward(self, x, cents):
        self.total.add_(x.relu()[0])
        return self.norm(x) + whole(cents) + self.total


def selecting(x, cents):
    return x[x > 0].relu().mean() + whole(cents)


def scalars(x, cents):
    return {"y": x.relu() * (x > 0).sum().item() / 30 + whole(cents), "none": None, "three": 3}


def branching(x, cents):
    return torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x,)).relu() + whole(cents)


def autocast(x, cents):
    with torch.autocast("cpu", torch.bfloat16):
        y = x @ torch.eye(16)
    return y.float().topk(16)[0].relu() + whole(cents)


@pytest.mark.slow
@pytest.mark.parametrize("model", [Stateful(), selecting, scalars, branching, autocast, mutating])
@pytest.mark.parametrize("target", ["aoti", "inductor"])
def test_the_operators_of_any_program_can_be_tested(model, target):
    report = harness.attempt(lambda: export(model), {BUG: "accuracy"}, target)
    assert report.kind == "accuracy", report.message


def test_random_results_are_no_clean_pass(attempt):
    report = attempt(lambda x, _: nn.functional.dropout(x.relu()), shifted())
    assert (report.kind, report.cause) == ("explained", "random")


def only_once(error):
    healthy = rounding_down()

    def compile_it(*arguments):
        if healthy.programs:
            raise error
        return healthy(*arguments)

    return compile_it


def test_operators_that_cannot_be_tested_make_no_pass(monkeypatch, capsys):
    monkeypatch.setitem(harness.COMPILERS, "aoti", only_once(ValueError("too odd")))
    monkeypatch.setattr(harness.faulthandler, "enable", lambda: None)
    assert harness.main(lambda: export(priced), {}) == 2
    printed = capsys.readouterr().out
    assert "by up to 1, " in printed
    assert "could not check" in printed
    assert "too odd" in printed


def test_a_child_that_dies_while_it_tests_operators_is_no_crash(monkeypatch):
    events = {}
    monkeypatch.setitem(harness.COMPILERS, "aoti", only_once(SystemExit()))
    with pytest.raises(SystemExit):
        harness.attempt(lambda: export(priced), {}, emit=events.update)
    answer = read_answer(Reply(**events, death="SIGSEGV"))
    assert (answer.failure, answer.unsure.explained) == (None, False)
    first, difference, reason = unsure_lines(answer.unsure)
    assert first.startswith("Could not check")
    assert "by up to 1, " in difference
    assert "SIGSEGV" in reason


@pytest.mark.parametrize(
    "command", [["run"], ["run", "--invert"], ["analyze"], ["minify", "-o", "o"]]
)
def test_no_command_calls_what_it_could_not_check_a_pass(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.export.save(export(priced), "model.pt2")
    unsure = Unsure([Mismatch("output", 0, 0, "values", "differs", 3, 1.0)], False, "no luck")
    monkeypatch.setattr(QueryRunner, "ask", lambda *args, **options: Answer(unsure=unsure))
    for task in ("check", "load"):
        monkeypatch.setattr(QueryRunner, task, lambda *args: "")
    done = CliRunner().invoke(app, [*command, "model.pt2"])
    assert (done.exit_code, done.stdout.startswith("Could not check")) == (2, True)
    stored = json.loads(CliRunner().invoke(app, [*command, "model.pt2", "--json"]).stdout)
    assert stored["unsure"] == msgspec.to_builtins(unsure)
    assert stored.get("status", "inconclusive") == "inconclusive"


def test_level_4_says_what_it_takes_for_rounding(monkeypatch, capsys, tmp_path):
    program, healthy = export(priced), rounding_down()
    monkeypatch.setitem(harness.COMPILERS, "aoti", healthy)
    monkeypatch.setattr(package, "original_compile", lambda *args, **options: "package")
    monkeypatch.setattr(torch._inductor, "aoti_load_package", lambda _: healthy(program, *"..."))
    aoti_minifier.compile_and_package(program, out=tmp_path, repro_level=4)
    assert "by up to 1, " in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def rounded_twice(x, cents):
    """Inductor keeps float32 between the operators, and eager does not."""
    return (x.bfloat16() * 9.7).floor()


def test_a_difference_from_rounding_reaches_the_result_and_its_file(tmp_path):
    result = aoti_minifier.minify(export(rounded_twice), tmp_path, target="inductor")
    assert (result.status, result.failure, result.unsure.explained) == ("no_failure", None, True)
    [stored] = json.loads((tmp_path / "result.json").read_text())["unsure"]["differences"]
    assert stored["largest"] == result.unsure.differences[0].largest == 1


@pytest.mark.slow
def test_each_command_tells_of_a_difference_from_rounding(cli):
    torch.export.save(export(rounded_twice), cli.cwd / "model.pt2")
    case = "model.pt2", "--target=inductor"
    for done in (cli("run", *case), cli("minify", *case, "-o", "out", code=1)):
        assert "by up to 1, " in done.out
        assert "can flip aten.floor.default" in done.out
    for command, code in (("run", 0), ("analyze", 1)):
        assert json.loads(cli(command, *case, "--json", code=code).out)["unsure"]["explained"]


@pytest.mark.slow
def test_the_search_ends_on_the_operator_that_a_floor_hid(tmp_path):
    result = aoti_minifier.minify(export(priced), tmp_path, {BUG: "accuracy"})
    assert (result.status, result.ops) == ("minified", ["aten.relu.default"])
