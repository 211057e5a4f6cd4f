"""A model that sleeps is far slower than one that does not, so the winners here are certain."""

import json
import subprocess
import sys
import textwrap
import time

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import inductor_trace
from inductor_trace._tuning import candidates, race
from inductor_trace._tuning.child.job import Sample, choose
from inductor_trace._tuning.child.judge import difference
from inductor_trace._tuning.result import Candidate, Reply, Workload

from .support import cli, tag_at

NET = """
import time
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.nap = nn.Linear(8, 8), nn.BatchNorm1d(8), 0.03

    def forward(self, x):
        if not torch.compiler.is_compiling():
            time.sleep(self.nap)
        wide = self.norm(self.fc(x))  # @wide
        return nn.functional.tanh(wide) * len(__name__[:2])  # @tanh
"""
TRAIN = """
class Trainer:
    def __init__(self):
        self.net, self.helper = Net(), nn.Linear(8, 8)

def main():
    trainer = Trainer()
    # PASTE
    for rows in [4, 6, 4, 9] * 2:
        trainer.net(trainer.helper(torch.randn(rows, 8))).sum().backward()  # @call
    print("slept", trainer.net.nap)

main()
"""
QUICK = "model.nap = 0\n"
ALONE = ("-k", "eager")


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """On a busy machine, threads wait for each other longer than the model sleeps."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def tune(folder, script, *options, own=None, env=None):
    (folder / "job.py").write_text(NET + textwrap.dedent(script))
    for name, code in (own or {}).items():
        (folder / f"{name}.py").write_text(code)
        options += ("--candidate", f"{name}.py")
    return cli("tune", "-o", "out", *options, "job.py", cwd=folder, env=env)


def by_name(done):
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    return result, {candidate["name"]: candidate for candidate in result["candidates"]}


def test_the_wrong_and_the_crashed_lose_and_the_code_works_when_pasted(tmp_path):
    own = {
        "outputs": f"{QUICK}model.register_forward_hook(lambda m, x, y: y * 1.01)",
        "gradients": f"{QUICK}model.fc.weight.register_hook(lambda g: g * 1.01)",
        "buffers": f"{QUICK}model.norm.momentum = 0.2",
        "raises": "raise KeyError('no such thing')",
        "crashes": "import os\nos.abort()",
        "right": "model.nap = 0.003",
    }
    result, found = by_name(tune(tmp_path, TRAIN, "--json", *ALONE, own=own))
    assert (result["best"], result["code"]) == ("right", "trainer.net.nap = 0.003")
    problems = {name: candidate["problem"] for name, candidate in found.items()}
    assert "output 0 differs" in problems["outputs"]
    assert "the gradient of fc.weight differs" in problems["gradients"]
    assert "the buffer norm.running_mean differs" in problems["buffers"]
    assert "KeyError: 'no such thing'" in problems["raises"]
    assert "SIGABRT" in problems["crashes"]
    assert [name for name in found if found[name]["correct"]] == ["right", "eager"]
    low, high = found["right"]["speedup_range"]
    assert 1 < low <= found["right"]["speedup"] <= high
    assert 1 < result["script_speedup"] <= found["right"]["speedup"]
    work = result["workload"]
    assert [work[key] for key in ("task", "calls", "shapes", "varied")] == ["training", 8, 3, True]
    assert tag_at(tmp_path / work["file"], work["line"]) == "call"

    assert json.loads((tmp_path / "out/tune.json").read_text()) == result
    assert f"Use {result['best']}" in (tmp_path / "out/report.html").read_text()
    script = tmp_path / "job.py"
    code = (tmp_path / "out/best.py").read_text()
    script.write_text(script.read_text().replace("# PASTE", code))
    assert subprocess.check_output([sys.executable, script], text=True) == "slept 0.003\n"


def test_a_compiled_script_with_dropout_is_stopped_checked_and_shown_by_line(tmp_path):
    script = """
    import atexit, itertools, pathlib
    atexit.register(pathlib.Path("checkpoint").touch)
    net = torch.compile(nn.Sequential(Net(), nn.Dropout(0.5)))
    net[0].nap = 0.015
    for _ in itertools.count():
        net(torch.randn(4, 8)).sum().backward()
    """
    done = tune(tmp_path, script, *ALONE, own={"whole": "model.compile()"})
    assert done.returncode == 0, done.stderr
    assert "with eager's random numbers" in done.stderr
    assert done.stdout.endswith("\nnet.compile()\n")
    assert "The script's own torch.compile (job.py:" in done.stdout
    assert not (tmp_path / "checkpoint").exists()
    result = json.loads((tmp_path / "out/tune.json").read_text())
    assert [candidate["correct"] for candidate in result["candidates"]] == [True, True]
    timed = {
        tag_at(line["file"], line["line"])
        for line in result["lines"]
        if line["eager_us"] and line["compiled_us"]
    }
    assert timed >= {"wide", "tanh"}
    assert inductor_trace.load(tmp_path / "out/trace").graphs


def test_do_not_compile_and_a_result_is_replaced_only_on_request(tmp_path):
    done = tune(tmp_path, TRAIN, *ALONE, own={"slower": "model.nap *= 3"})
    assert "Do not compile: nothing was surely faster" in done.stdout
    before = (tmp_path / "out/tune.json").read_text()
    assert "--force" in tune(tmp_path, TRAIN).stderr
    failed = tune(tmp_path, "Net()(torch.ones(3, 5))", "--force")
    assert (failed.returncode, "exited with code 1" in failed.stderr) == (2, True)
    assert (tmp_path / "out/tune.json").read_text() == before


@pytest.mark.slow
def test_one_that_hangs_leaves_time_for_the_others(tmp_path):
    own = {"hangs": "import time\ntime.sleep(1e4)", "right": QUICK}
    result, found = by_name(tune(tmp_path, TRAIN, "--json", "--budget", 120, *ALONE, own=own))
    assert (result["best"], "it hangs" in found["hangs"]["problem"]) == ("right", True)


PATCHED = """
nn.Linear.forward = lambda self, x: x @ self.weight
Net()(torch.randn(4, 8))
"""


@pytest.mark.parametrize(
    ("script", "options", "cause"),
    [
        ("", (), "called no nn.Module"),
        ("", ("--budget", 0), "budget must be a number above 0"),
        (TRAIN, ("-k", "compil3"), "did you mean compile?"),
        (
            "import threading\nn = Net()\nn.lock = threading.Lock()\nn(torch.ones(2, 8))",
            (),
            "pickled",
        ),
        (PATCHED, (), "different results outside your program"),
    ],
    ids=["no model", "no budget", "no such candidate", "not picklable", "patched"],
)
def test_what_cannot_be_tuned_is_refused_with_its_cause(tmp_path, script, options, cause):
    done = tune(tmp_path, script, *options)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr.splitlines()[-1]


def test_generate_is_compared_by_its_logits(tmp_path):
    script = """
    import transformers
    sizes = dict(n_embd=16, n_head=2, n_layer=1, vocab_size=50, bos_token_id=0, eos_token_id=0)
    lm = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    for length in (3, 5):
        tokens = torch.ones(1, length).long()
        lm.generate(tokens, min_new_tokens=4, max_new_tokens=4, do_sample=True)
    """
    # Shifted logits give the same tokens.
    own = {"same": "pass", "shifted": "model.lm_head.register_forward_hook(lambda m, x, y: y + 1)"}
    result, found = by_name(tune(tmp_path, script, "--json", *ALONE, own=own))
    work = result["workload"]
    assert [work[key] for key in ("task", "calls", "expression")] == ["generate", 2, "lm"]
    assert (found["same"]["correct"], found["shifted"]["correct"]) == (True, False)
    assert "the logits of step 0" in found["shifted"]["problem"]


def test_in_code_the_model_stays_as_it_is_and_a_peak_can_lose():
    class Napping(nn.Sequential):
        nap = 0.02

        def forward(self, x, scale=1):
            time.sleep(self.nap)
            return super().forward(x) * scale

    model = Napping(nn.Linear(8, 8), nn.BatchNorm1d(8))
    forward, modules = Napping.forward, set(sys.modules)
    calls = [torch.randn(4, 8), {"x": torch.randn(5, 8)}, ((torch.randn(4, 8),), {"scale": 2})]
    before, seed = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    own = {"large": f"{QUICK}model.table = torch.ones(10**6)", "small": "model.nap = 0.004"}
    result = inductor_trace.tune(model, calls, candidates=own, k="eager", max_memory_mb=1)
    assert (result.best, result.workload.task, result.workload.shapes) == ("small", "training", 3)
    assert "its peak is 4.00 MB" in result.candidates[-1].problem
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.get_rng_state().equal(seed)
    assert model[0].weight.grad is None
    assert Napping.forward is forward
    assert not any("tuned" in name for name in set(sys.modules) - modules)


@pytest.mark.parametrize(
    ("model", "calls", "cause"),
    [
        (torch.sin, [torch.ones(1)], "takes an nn.Module"),
        (nn.Linear(1, 1), [], "calls is empty"),
        (nn.Linear(1, 1), torch.ones(1), "must be a list"),
        (nn.Linear(1, 1), [torch.ones(2)], "fails on the first call"),
    ],
)
def test_bad_arguments(model, calls, cause):
    with pytest.raises(inductor_trace.TraceError, match=cause):
        inductor_trace.tune(model, calls)


@pytest.mark.slow
def test_the_offers_for_frozen_weights_match():
    pytest.importorskip("onnxscript")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes)).eval()
    calls = [torch.randint(50, (2, length)) for length in (3, 5)]
    result = inductor_trace.tune(model, calls, k="onnx,freezing")
    assert [(c.correct, c.problem) for c in result.candidates] == [(True, None)] * 3


@pytest.mark.slow
def test_the_offers_on_request_match():
    options = {"k": "budget 0.5,bfloat16", "precision": True, "max_memory_mb": 100}
    result = inductor_trace.tune(nn.Linear(4, 4), [torch.ones(3, 4)], **options)
    assert [(c.correct, c.problem) for c in result.candidates] == [(True, None)] * 4


def workload(**facts):
    plain = {"model": "Net", "task": "inference", "device": "cpu", "varied": False, "frozen": True}
    return Workload(**plain | facts, calls=1, shapes=1, sampled=1)


def test_what_fixes_the_weights_or_the_precision_is_offered_only_where_it_fits():
    def codes(precision=False, **facts):
        offered, _ = candidates.offers(workload(**facts), {}, precision, memory_limit=False)
        return " ".join(offer.code for offer in offered)

    assert "freezing" in codes()
    assert not any(word in codes(frozen=False) for word in ("freezing", "onnx"))
    assert ("bfloat16" in codes(), "bfloat16" in codes(precision=True)) == (False, True)
    assert ("dynamic=True" in codes(), "dynamic=True" in codes(varied=True)) == (False, True)


def test_no_compile_is_started_that_the_budget_cannot_finish(tmp_path, monkeypatch):
    clock, asked = [0], []

    def ask(_race, action, offer, _share, **_details):
        asked.append((action, offer.name))
        clock[0] += 700 * (offer.name == "compile")
        return Reply(candidate=Candidate(name=offer.name, code="", speedup=1, correct=True))

    monkeypatch.setattr(race, "monotonic", lambda: clock[0])
    monkeypatch.setattr(race.Race, "_ask", ask)
    result = race.Race(tmp_path / "job", race.Settings(1000), 1000, print).run(workload())
    problems = {candidate.name: candidate.problem for candidate in result.candidates}
    assert "compile took 700 s" in problems["compile, freezing, C++ wrapper"]
    assert {name for _, name in asked} == {name for name in problems if not problems[name]}


@pytest.mark.parametrize(
    ("whole", "leader_is_right", "k", "left_out"),
    [
        (1.2, True, None, {"compile, dynamic", "max-autotune"}),
        (1.7, True, None, set()),
        (1.2, False, None, set()),
        (1.2, True, "compile,max", set()),
        (0.9, True, None, {"max-autotune"}),
    ],
)
def test_a_variant_is_left_out_only_far_behind_a_right_leader(
    tmp_path, monkeypatch, whole, leader_is_right, k, left_out
):
    def ask(_race, _action, offer, _share, **_details):
        speedup = {"eager": 1, "mine": 2}.get(offer.name, whole)
        right = leader_is_right or offer.name != "mine"
        problem = None if right else "wrong"
        found = Candidate(name=offer.name, code="", speedup=speedup, correct=right, problem=problem)
        return Reply(candidate=found)

    monkeypatch.setattr(race.Race, "_ask", ask)
    options = race.Settings(1000, {"mine": "pass"}, k)
    result = race.Race(tmp_path / "job", options, time.monotonic() + 1000, print).run(
        workload(varied=True)
    )
    assert {c.name for c in result.candidates if "not tried" in (c.problem or "")} == left_out


def test_a_package_offers_candidates_and_a_broken_one_is_named(tmp_path, monkeypatch):
    info = tmp_path / "mine-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[inductor_trace.candidates]\ngood = offering:good\nbad = offering:missing\n"
    )
    (tmp_path / "offering.py").write_text("def good(work):\n    return {work.task: 'pass'}")
    monkeypatch.syspath_prepend(tmp_path)
    offered, notes = candidates.offers(workload(), {}, precision=False, memory_limit=False)
    assert candidates.Offer("inference", "pass") in offered
    assert any("candidates of bad were not tried" in note for note in notes)


def test_only_the_variable_is_renamed():
    code = 'é = "model"; model = f(model, model=x.model)  # model'
    renamed = candidates.for_script(code, workload(expression="a.b"))
    assert renamed == 'é = "model"; a.b = f(a.b, model=x.model)  # model'


@pytest.mark.parametrize("wrong", [float("nan"), float("inf"), 0.0, 1.5])
def test_one_wrong_element_among_many_is_found(wrong):
    want = {"output 0": torch.ones(10**6)}
    got = {"output 0": want["output 0"].index_fill(0, torch.tensor(7), wrong)}
    assert difference(want, got, 32, lambda _: want, dtypes=True)
    assert difference(got, got, 32, lambda _: got, dtypes=True) is None


@pytest.mark.parametrize("mask", [-9984, -1e9, torch.finfo().min])
def test_a_mask_hides_no_error(mask):
    want = {"output 0": torch.tensor([1.0, 2.0, mask])}
    for change, is_wrong in ((1e-6, False), (1e-2, True)):
        got = {"output 0": want["output 0"] + torch.tensor([change, 0, 0])}
        assert bool(difference(want, got, 32, lambda _: want, dtypes=True)) == is_wrong


def test_a_lost_buffer_is_no_gradient_of_zeros():
    want = {"the buffer gradient_scale": torch.zeros(2)}
    assert "is missing" in difference(want, {}, 32, lambda _: want, dtypes=True)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.booleans(), st.integers(1, 99), st.integers(1, 500)), min_size=1, max_size=60
    )
)
def test_the_chosen_calls_stand_for_all_of_their_mode(calls):
    samples = [Sample(((), {}), mode, size, weight, 0.01) for mode, size, weight in calls]
    chosen = choose(samples)
    assert len(chosen) <= 12
    for mode in (False, True):
        whole = sum(weight for other, _, weight in calls if other == mode)
        assert sum(s.weight for s in chosen if s.mode == mode) == pytest.approx(whole)


@pytest.mark.parametrize(
    ("name", "factor", "passes"),
    [("the gradient of w", 1.05, True), ("the gradient of w", 1.3, False), ("output", 1.05, False)],
)
def test_only_a_gradient_may_jump_as_larger_roundings_make_it(name, factor, passes):
    def results(value):
        return {name: torch.tensor([value, 0.5])}

    def jumps(roundings):
        return results(1.04 if roundings >= 16 else 1 + roundings * 1e-7)

    def is_smooth(roundings):
        return results(1 + roundings * 1e-7)

    assert (difference(results(1.0), results(factor), 32, jumps, dtypes=True) is None) == passes
    assert difference(results(1.0), results(factor), 32, is_smooth, dtypes=True)
    assert difference(results(1.0), results(factor), 16, jumps, dtypes=True)


def test_the_page_crosses_eager_at_break_even_and_keeps_text_as_text():
    from inductor_trace._tuning.page import render_tuning, saved
    from inductor_trace._tuning.result import Candidate, Tuning, Workload

    times = {"call_us": 100.0, "first_calls_us": 5e6, "break_even_calls": 50_000}
    fast = Candidate(name="<b>fast", code="f(1 < 2)", speedup=2.0, **times)
    broken = Candidate(name="broken", code="", problem="<img src=x>")
    counts = {"calls": 1, "shapes": 1, "sampled": 1, "varied": False, "frozen": True}
    work = Workload(model="Net", task="inference", device="cpu", **counts)
    page = render_tuning(
        Tuning(best=fast.name, code=fast.code, workload=work, candidates=(fast, broken))
    )
    assert saved(fast, 49_000) < saved(fast, 50_000) == 0 < saved(fast, 1e9) < 0.5
    assert all(text in page for text in ("50,000 calls", "f(1 &lt; 2)", "Cannot win: &lt;img"))
    assert "<b>fast" not in page
    assert "first calls cost 5.00 s more, so a run of under 50000 calls gets slower" in page


def test_break_even_still_holds_on_eagers_scale():
    from inductor_trace._tuning.page import saved
    from inductor_trace._tuning.race import _on_eagers_scale
    from inductor_trace._tuning.result import Candidate

    times = {"call_us": 100.0, "p99_us": 100.0, "first_calls_us": 5e6, "break_even_calls": 50_000}
    eager = Candidate(name="eager", code="", call_us=150.0)
    found = _on_eagers_scale(Candidate(name="fast", code="", speedup=2.0, **times), eager)
    assert (found.call_us, saved(found, found.break_even_calls)) == (75, 0)
