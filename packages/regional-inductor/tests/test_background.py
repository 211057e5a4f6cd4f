"""`background=True`, in scripts: their classes must reach the other process, and it must end."""

import signal
import subprocess
import sys
import time

import psutil
import pytest
from torch import nn

import regional_inductor

MODEL = """
import copy, os, threading, warnings
import psutil, torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
import regional_inductor
from regional_inductor import report, wait

torch.manual_seed(0)
GAIN = 3
def gated(x):
    return x.tanh() * GAIN

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return x + gated(self.linear(x)).sin()

eager = nn.Sequential(*(Block() for _ in range(3)))
model = regional_inductor.compile(copy.deepcopy(eager), background=True)

def counts():
    [group] = report(model).groups
    return len(group.pending), len(group.compiles), group.compiled_calls
"""

SWITCHING = """
warnings.simplefilter("error", regional_inductor.RegionalWarning)

def loss(net, x):
    for block in net:
        x = checkpoint(block, x, use_reentrant=False)
    return x.square().sum()

x = torch.randn(4, 8, requires_grad=True)
expected = torch.autograd.grad(loss(eager, x), [x, *eager.parameters()])
first = loss(model, x)
assert counts() == (1, 0, 0) and "pending  first call" in str(report(model))
assert not wait(model, timeout=0.01)
assert wait(model) and counts() == (0, 1, 0), report(model)
# The code is ready, but the first forward is still to be recomputed.
second = loss(model, x)
for total in (first, second):
    assert_close(torch.autograd.grad(total, [x, *model.parameters()]), expected)
assert counts() == (0, 1, 0)
assert_close(torch.autograd.grad(loss(model, x), [x, *model.parameters()]), expected)
assert counts() == (0, 1, 6), report(model)

for rows, after in ((5, (1, 1, 6)), (7, (0, 2, 9))):
    x = torch.randn(rows, 8, requires_grad=True)
    assert_close(model(x), eager(x))
    assert counts() == after, report(model)
    wait(model)

regional_inductor.save(model, "blocks.zip")
assert report(regional_inductor.load(eager, "blocks.zip")).groups[0].loaded == 2
assert "torch._inductor.compile_fx" not in __import__("sys").modules
print(*(child.pid for child in psutil.Process().children(recursive=True)))
"""

FAILURES = """
def runs_eager(x, words, then=lambda: None, call=lambda net, x: net(x)):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_close(call(model, x), call(eager, x))
            then()
            then = lambda: None
            assert wait(model)
    found = [str(w.message) for w in caught if w.category is regional_inductor.RegionalWarning]
    assert len(found) == 1 and words in found[0], found
    assert counts() == (0, 0, 0)

def kill():
    while not report(model).groups[0].pending or not model[0].forward.pending.jobs[0][0].running():
        pass
    __import__("time").sleep(0.5)
    psutil.Process().children()[0].kill()

torch.set_grad_enabled(False)
runs_eager(torch.ones(2, 8), "the compiling process was ended by SIGKILL", kill)
runs_eager(
    torch.ones(2, 8, requires_grad=True),
    "use_reentrant=False",
    call=lambda net, x: checkpoint(net, x, use_reentrant=True),
)
def gated(x):
    open("calls", "a").write(f"{os.getpid()} ")
    return x
runs_eager(torch.ones(1, 8), "could not be compiled in the background: Unsupported")
assert set(open("calls").read().split()) == {str(os.getpid())}
for block in model:
    block.lock = threading.Lock()
runs_eager(torch.ones(8), "cannot be pickled")
with __import__("pytest").raises(ValueError, match="no code to save: .*in the background: Unsupp"):
    regional_inductor.save(model, "blocks.zip")
"""


def assert_gone(pids):
    assert pids
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        living = [p for p in psutil.process_iter(["status"]) if p.pid in pids]
        if all(process.info["status"] == psutil.STATUS_ZOMBIE for process in living):
            return
        time.sleep(0.1)
    pytest.fail(f"{living} outlived the program")


def test_blocks_switch_when_the_code_is_ready_and_no_backward_is_open(python):
    assert_gone(set(map(int, python(MODEL + SWITCHING).split())))


def test_a_failed_or_killed_compile_leaves_the_model_running(python):
    python(MODEL + FAILURES)


def test_a_warning_of_the_other_process_reaches_the_program(python):
    script = """
def warn_in_each_compile():
    from regional_inductor._blocks.group import Group

    def compile_only(*args, original=Group.compile_only):
        warnings.warn("a slower way", regional_inductor.RegionalWarning)
        return original(*args)

    Group.compile_only = compile_only

class InTheChild:
    def __reduce__(self):
        return warn_in_each_compile, ()

model[0].unused = InTheChild()
with torch.no_grad(), __import__("pytest").warns(regional_inductor.RegionalWarning, match="slower"):
    model(torch.ones(2, 8))
    wait(model)
"""
    python(MODEL + script)


def test_a_killed_program_leaves_no_process():
    script = MODEL + "model(torch.ones(2, 8)); print(flush=True); threading.Event().wait()"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as program:
        program.stdout.readline()
        children = {child.pid for child in psutil.Process(program.pid).children(recursive=True)}
        program.send_signal(signal.SIGKILL)
    assert_gone(children)


@pytest.mark.parametrize("settings", [{"backend": "eager"}, {"options": {"freezing": True}}])
def test_code_that_cannot_leave_a_process_is_refused(settings):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(2)))
    with pytest.raises(ValueError, match="needs Inductor"):
        regional_inductor.compile(model, background=True, **settings)


LLAMA = """
import os, sys, warnings, torch, transformers, regional_inductor
from torch.testing import assert_close

warnings.simplefilter("error", regional_inductor.RegionalWarning)
saving = "SAVE" in os.environ
torch.manual_seed(saving)
config = transformers.LlamaConfig(
    hidden_size=32, intermediate_size=48, num_hidden_layers=2 if saving else 5, vocab_size=64,
    num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2, eos_token_id=None,
)
model = transformers.LlamaForCausalLM(config).eval()
prompt = torch.randint(1, 64, (1, 4 if saving else 9))

def logits():
    return model.generate(
        prompt, max_new_tokens=4, output_logits=True, return_dict_in_generate=True
    ).logits

expected = logits()
if saving:
    regional_inductor.compile(model, background=True)
    assert_close(logits(), expected)
    regional_inductor.save(model, "blocks.zip")
else:
    regional_inductor.load(model, "blocks.zip")
assert_close(logits(), expected, atol=1e-4, rtol=1e-4)
[group] = regional_inductor.report(model).groups
print(len(group.compiles), group.compiled_calls, "torch._inductor.compile_fx" in sys.modules)
"""


def test_a_llama_goes_from_the_background_to_a_machine_without_a_compiler(python, tmp_path):
    pytest.importorskip("transformers")
    assert python(LLAMA, SAVE="1").split() == ["2", "8", "False"]
    bare = {"PATH": "", "CXX": "none", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "empty")}
    assert python(LLAMA, **bare).split()[:2] == ["0", "20"]
