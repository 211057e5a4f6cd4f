import gc
import json
import sys
import time
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import inductor_trace
from inductor_trace._recording.memory.peak import Change, Peak, Where

from .support import cli, tag

JOB = """
import sys
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(64, 512, bias=False)  # @up_weight
        self.down = nn.Linear(512, 64, bias=False)  # @down_weight

    def forward(self, x):
        wide = self.up(x)  # @up
        gated = nn.functional.gelu(wide)  # @gelu
        return self.down(gated)  # @down

def main():
    model = Model()
    call = torch.compile(model) if sys.argv[1] == "compiled" else model
    optimizer = torch.optim.Adam(model.parameters())
    batches = torch.utils.data.DataLoader(
        range(4), batch_size=None, num_workers=1, collate_fn=int
    )
    for _ in batches:
        loss = call(torch.randn(int(sys.argv[2]), 64)).sum()
        loss.backward()  # @backward
        optimizer.step()  # @step
    print(loss.item().hex())

torch.manual_seed(0)
if sys.argv[3:]:
    with torch.profiler.profile(profile_memory=True) as profile:
        main()
    profile.export_chrome_trace(sys.argv[3])
else:
    main()
"""
WEIGHT, WIDE = 64 * 512 * 4, 1024 * 512 * 4


def run_job(folder, *arguments):
    script = folder.with_name("job.py")
    script.write_text(JOB)
    done = cli("run", "-q", "-o", folder, "--memory", script, *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout, inductor_trace.load(folder)


@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_the_peak_is_the_allocators_and_each_tensor_has_its_line_and_role(tmp_path, how):
    printed, trace = run_job(tmp_path / "trace", how, 1024)
    memory, held = trace.memory, Counter()
    assert (trace.gaps, len(trace.processes)) == ((), 1)
    for line in memory.lines:
        held[line.file and tag(line), line.role] += line.bytes
    assert held["up_weight", "weight"] == held["down_weight", "weight"] == WEIGHT
    assert 4 * WEIGHT <= held["step", "optimizer state"] < 4 * WEIGHT + 100
    assert held["up", "saved for backward"] == WIDE
    assert memory.by_role["gradient"] >= 2 * WEIGHT
    assert sum(held.values()) == memory.peak_bytes == max(sample.bytes for sample in memory.step)
    assert {sample.phase for sample in memory.step} >= {"forward", "backward", "optimizer"}
    assert [place for place, _ in held if place is None] == []

    # Under the program's own profiler, the peak is left to it.
    again, other = run_job(tmp_path / "other", how, 1024, tmp_path / "events.json")
    events = json.loads((tmp_path / "events.json").read_text())["traceEvents"]
    truth = max(e["args"]["Total Allocated"] for e in events if e.get("name") == "[memory]")
    assert memory.peak_bytes == pytest.approx(truth, rel=0.01)
    assert again == printed
    assert ["own profiler" in gap.reason for gap in other.gaps] == [True]
    assert cli("check", tmp_path / "other", "--max-memory-mb", 1000).returncode == 1

    shown = json.loads(cli("show", tmp_path / "trace", "--json").stdout)["memory"]
    sizes = [line["bytes"] for line in shown["lines"]]
    assert (shown["peak_bytes"], sizes) == (memory.peak_bytes, sorted(sizes, reverse=True))


def test_threads_that_build_kernels_are_not_the_programs(tmp_path):
    (script := tmp_path / "job.py").write_text(JOB)
    env = {"TORCHINDUCTOR_COMPILE_THREADS": "2", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    words = "-q", "-o", tmp_path / "trace", "--profile", "--memory", script, "compiled", 8
    assert cli("run", *words, env=env).returncode == 0
    assert inductor_trace.load(tmp_path / "trace").gaps == ()


def test_eager_calls_are_found_while_memory_is_followed(traced):
    class Slow(nn.Module):
        def forward(self, x):
            time.sleep(0.06)
            return x + 1

    model = Slow()
    trace = traced(lambda: [model(torch.ones(1)) for _ in range(12)], profile=True, memory=True)
    assert trace.run_time.steps is not None


def test_diff_and_check_name_the_lines_that_grew(tmp_path):
    small, large = tmp_path / "small", tmp_path / "large"
    peak = run_job(small, "eager", 256)[1].memory.peak_bytes
    run_job(large, "eager", 1024)
    assert cli("diff", small, large).returncode == 0
    changed = cli("diff", small, large, "--memory-threshold", 10)
    assert (changed.returncode, "wide = self.up(x)" in changed.stdout) == (1, True)
    with pytest.raises(inductor_trace.CheckError, match=r"(?s)Memory has grown.*self\.up\(x\)"):
        inductor_trace.check(large, against=small, memory_threshold=10)
    inductor_trace.check(small, against=large, memory_threshold=10, max_memory_mb=peak / 1e6 + 0.01)
    with pytest.raises(inductor_trace.CheckError, match=r"the limit is 1\.00 MB"):
        inductor_trace.check(small, max_memory_mb=1)


def test_a_trace_without_memory_does_not_pass(training):
    for limit in (
        ["--max-memory-mb", 1e6],
        ["--against", training.folder, "--memory-threshold", 1],
    ):
        done = cli("check", training.folder, *limit)
        assert (done.returncode, "--memory" in done.stdout) == (1, True)


def test_weights_from_before_the_block_count(traced):
    model = nn.Linear(4000, 4000, bias=False)

    def program():
        with torch.no_grad():
            model(torch.ones(1, 4000))

    memory = traced(program, memory=True).memory
    assert 4000 * 4000 * 4 in [line.largest for line in memory.lines if line.role == "weight"]
    assert sys.gettrace() is None
    assert not torch.autograd._profiler_enabled()


def test_weights_in_a_mapped_file_count_once(traced, tmp_path):
    def layers():
        return nn.Sequential(*(nn.Linear(2000, 2000, bias=False) for _ in range(3)))

    def peak(mmap):
        def program():
            with torch.device("meta"):
                model = layers()
            model.load_state_dict(torch.load(tmp_path / "w.pt", mmap=mmap), assign=True)
            model(torch.ones(1, 2000))

        gc.collect()
        memory = traced(program, memory=True).memory
        return [memory.peak_bytes, memory.by_role["weight"]]

    torch.save(layers().state_dict(), tmp_path / "w.pt")
    assert peak(mmap=True) == pytest.approx(peak(mmap=False), abs=10**6)


def test_a_debugger_is_left_alone(traced):
    def tracer(*_):
        return None

    sys.settrace(tracer)
    try:
        trace = traced(lambda: nn.ReLU()(torch.ones(1)), complete=False, memory=True)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(None)
    assert (trace.memory, ["debugger" in gap.reason for gap in trace.gaps]) == (None, [True])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(-50, 100).filter(bool)), min_size=1),
    st.integers(1, 20),
)
def test_the_peak_does_not_depend_on_how_events_are_batched(events, batch):
    live, highest, peak = {}, 0, Peak("cpu")
    for address, size in events:
        live[address] = max(size, 0)
        highest = max(highest, sum(live.values()))
    changes = [
        Change(time, address, size, Where(("a.py", address + 1), "forward", 0, time // 7))
        for time, (address, size) in enumerate(events)
    ]
    for start in range(0, len(changes), batch):
        peak.add(changes[start : start + batch], None)
    memory = peak.memory()
    assert memory.peak_bytes == highest == sum(line.bytes for line in memory.lines)
    assert highest == max(sample.bytes for sample in memory.step)


@pytest.mark.cuda
def test_the_peak_on_cuda_is_the_allocators(traced):
    def program():
        model = nn.Linear(1024, 4096).cuda()
        torch.cuda.reset_peak_memory_stats()
        for _ in range(3):
            model(torch.ones(32768, 1024, device="cuda")).relu().sum().backward()

    memory = traced(program, memory=True).memory
    assert memory.device.startswith("cuda")
    assert memory.peak_bytes == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.05)
