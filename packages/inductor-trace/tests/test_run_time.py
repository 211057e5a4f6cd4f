"""The account of a whole run. A sleep takes at least its time, so all bounds are lower ones."""

import json
import shutil
import sys
import threading
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import inductor_trace
from inductor_trace._recording.timing.steps import Sightings, StepFinder

from .support import cli, tag

STEPS, NAP = 6, 0.04
NAPS_US = (STEPS - 1) * NAP * 1e6


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        time.sleep(NAP)
        return torch.ones(4 + index % 2, 8)


class SlowSGD(torch.optim.SGD):
    def step(self, closure=None):
        time.sleep(NAP)
        return closure() if closure else super().step()


class Napping(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        x = self.fc(x)
        time.sleep(NAP)  # @nap
        return x.sin()


def largest(run, part):
    return tag(next(line for line in run.lines if line.part == part))


@pytest.mark.parametrize("backend", [None, "inductor", "aot_eager"])
def test_each_wait_counts_for_its_part_and_line(traced, backend):
    model = Napping()
    call = torch.compile(model, backend=backend, dynamic=True) if backend else model
    optimizer = SlowSGD(model.parameters(), lr=0.1)
    inside = []

    def program():
        inside.append(time.perf_counter())
        for batch in torch.utils.data.DataLoader(Slow(), batch_size=None):  # @load
            call(batch).sum().backward()  # @call
            optimizer.step()  # @step
            time.sleep(NAP)  # @idle
        inside.append(time.perf_counter())

    start = time.perf_counter()
    run = traced(program, profile=True).run_time
    assert (inside[1] - inside[0]) * 1e6 / 2 < run.total_us < (time.perf_counter() - start) * 1e6
    assert min(run.parts["data"], run.parts["optimizer"]) >= NAPS_US
    assert min(run.parts["model"], run.parts["other"]) >= NAPS_US / 2  # These two are sampled.
    assert (run.parts["compile"] > 0) == (run.between_graphs_us > 0) == bool(backend)
    parts = ("data", "optimizer", "model", "other")
    assert [largest(run, part) for part in parts] == ["load", "step", "nap", "idle"]
    steps = run.steps
    assert (steps.marker, tag(steps), steps.count) == ("optimizer step", "step", STEPS - 1)
    assert steps.p99_us >= steps.median_us >= 4 * NAP * 1e6
    assert {(tag(s), s.shapes) for s in run.shapes} == {("call", ((4, 8),)), ("call", ((5, 8),))}


def test_time_outside_is_named_first_and_the_json_adds_up(traced):
    fast, x = torch.compile(lambda x: x @ x), torch.ones(16, 16)

    def program():
        for _ in range(STEPS):
            fast(x)  # @fast
            time.sleep(4 * NAP)  # @wait

    trace = traced(program, profile=True)
    steps = trace.run_time.steps
    assert (steps.marker, tag(steps), steps.count) == ("compiled call", "fast", STEPS - 2)
    shown = json.loads(cli("show", traced.folder, "--json").stdout)
    times = shown["time_us"]
    assert list(times) == ["total", "compile", "kernels", "overhead", "outside"]
    assert min(times.values()) > 0
    assert times.pop("total") == pytest.approx(sum(times.values()))
    assert times["kernels"] >= sum(graph.total_us for graph in trace.graphs)
    first = shown["findings"][0]
    assert "other Python, outside compiled graphs" in first["title"]
    assert "time.sleep(4 * NAP)" in cli("show", traced.folder).stdout.split("\n")[3]
    gains = [finding["time_us"] for finding in shown["findings"]]
    assert gains == sorted(gains, reverse=True)


def test_eager_inference_has_steps_and_shapes(traced):
    model = Napping()

    def program():
        for rows in range(1, STEPS + 1):
            model(x=torch.ones(rows, 8))  # @infer

    run = traced(program, profile=True).run_time
    assert (run.steps.marker, tag(run.steps)) == ("model call", "infer")
    assert f"{STEPS} shapes at test_run_time.py" in (shown := cli("show", traced.folder).stdout)
    assert f"[1..{STEPS}, 8]" in shown


def test_a_closure_of_the_optimizer_is_model_code(traced):
    model = Napping()
    optimizer = SlowSGD(model.parameters(), lr=0.1)

    def program():
        for _ in range(STEPS):
            optimizer.step(lambda: model(torch.ones(8)))

    run = traced(program, profile=True).run_time
    assert min(run.parts["model"], run.parts["optimizer"]) >= NAPS_US / 2


def test_another_thread_is_named_as_not_counted(traced):
    fast = torch.compile(torch.sin, backend="eager")

    def program():
        fast(torch.ones(2))
        (thread := threading.Thread(target=fast, args=[torch.ones(2)])).start()
        thread.join()

    (gap,) = traced(program, complete=False, profile=True).gaps
    assert "several threads" in gap.reason


def test_an_error_leaves_the_account_and_python_as_they_were(traced):
    def fail(x):
        torch._dynamo.graph_break()
        raise KeyError

    def program():
        for _ in range(STEPS):
            with pytest.raises(KeyError):
                torch.compile(fail, backend="eager")(torch.ones(1))
            time.sleep(NAP)

    before = sys.getswitchinterval()
    assert traced(program, profile=True).run_time.parts["other"] >= NAPS_US / 2
    assert sys.getswitchinterval() == before
    assert "inductor-trace" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_still_compiles_an_annotation(tmp_path):
    script = tmp_path / "scripted.py"
    script.write_text(
        "import torch\n"
        "@torch.jit.script\n"
        "def f(x):\n"
        "    with torch.autograd.profiler.record_function('part'):\n"
        "        return x + 1\n"
        "print(f(torch.ones(1)).item())\n"
    )
    done = cli("run", "-q", "-o", tmp_path / "trace", "--profile", "--memory", script)
    assert (done.returncode, done.stdout) == (0, "2.0\n"), done.stderr


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 10**9), st.booleans()), max_size=200))
def test_steps_leave_out_those_that_compiled(steps):
    finder, now, compiling = StepFinder(), 0, 0
    finder.mark("batch", ("a.py", 1), 0, 0)
    for took, compiled in steps:
        now, compiling = now + took, compiling + compiled
        finder.mark("batch", ("a.py", 1), now, compiling)
    clean = [took / 1e3 for took, compiled in steps if not compiled]
    found = finder.steps(["batch"], 1.0)
    assert (found.count if found else 0) == len(clean)
    if found:
        assert found.range_us[0] <= found.median_us * (1 + 1e-9) <= found.p99_us * (1 + 1e-8)
        assert sum(time > found.p99_us for time in clean) <= len(clean) / 100
        assert found.p99_us in clean


def with_steps(folder, median, ends):
    (file,) = (folder / "processes").glob("*.json")
    process = json.loads(file.read_text())
    process["run_time"]["steps"] |= {"median_us": median, "range_us": ends}
    file.write_text(json.dumps(process))


@pytest.mark.parametrize(("ends", "verdict"), [((190, 210), "grown"), ((105, 300), "noise")])
def test_a_slower_step_fails_unless_it_is_noise(training, tmp_path, ends, verdict):
    old, new = (shutil.copytree(training.folder, tmp_path / name) for name in "ab")
    with_steps(old, 100, (90, 110))
    with_steps(new, 200, ends)
    done = cli("check", new, "--against", old, "--step-threshold", 20)
    assert (done.returncode, verdict in done.stdout) == (verdict == "grown", True)
    assert cli("check", old, "--against", new, "--step-threshold", 20).returncode == 0
    assert cli("diff", old, new, "--step-threshold", 150).returncode == 0
    assert "+100%" in cli("diff", old, new).stdout


def test_steps_are_not_compared_with_those_that_memory_slowed(training, tmp_path):
    old = shutil.copytree(training.folder, tmp_path / "old")
    (file,) = (old / "processes").glob("*.json")
    process = json.loads(file.read_text())
    other = None if process.get("memory") else {"device": "cpu", "peak_bytes": 1}
    file.write_text(json.dumps(process | {"memory": other}))
    with pytest.raises(inductor_trace.CheckError, match="slowed down by --memory"):
        inductor_trace.check(training.folder, against=old, step_threshold=20)


def test_compile_time_is_compared_only_with_the_same_cache(training, tmp_path):
    old, new = (shutil.copytree(training.folder, tmp_path / name) for name in "ab")
    for file in new.glob("compiles/*/compile.json"):
        compile = json.loads(file.read_text())
        compile["phases"] = {name: 2 * time for name, time in compile["phases"].items()}
        file.write_text(json.dumps(compile))
    with pytest.raises(inductor_trace.CheckError, match="Compile time has grown by over 50%"):
        inductor_trace.check(new, against=old, compile_threshold=50)
    inductor_trace.check(new, against=old, compile_threshold=150)
    for file in new.glob("graphs/*/graph.json"):
        graph = json.loads(file.read_text())
        file.write_text(json.dumps(graph | {"cached": not graph["cached"]}))
    with pytest.raises(inductor_trace.CheckError, match="only one of the runs found"):
        inductor_trace.check(new, against=old, compile_threshold=150)


@pytest.mark.parametrize(
    ("call_ms", "pause_ms", "followed"),
    [(1, 16, False), (12, 4, True), (200, 10, True), (2000, 16, True)],
)
def test_samples_get_rarer_only_where_no_step_is_lost(call_ms, pause_ms, followed):
    sightings, now, last_call = Sightings(), 0, None
    assert sightings.pause_ns() == 4e6
    for _ in range(3000):
        now += (pause := sightings.pause_ns())
        if (call := now // (call_ms * 1e6)) != last_call:
            sightings.new_call()
        sightings.add(pause, in_call=True)
        last_call = call
    assert sightings.pause_ns() / 1e6 == pytest.approx(pause_ms, rel=0.1)
    assert sightings.follow_calls == followed
