"""Any size, recording ahead of time, padding, standing in for a module, and exported programs."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from npugraph_backend import CaptureError, SkipWarning, capture, npugraphify, report, reset, warm_up
from npugraph_backend._replay import runner

pytestmark = pytest.mark.filterwarnings("error::npugraph_backend.SkipWarning")
DYNAMIC = {"dynamic": True}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(20, 8), nn.Embedding(40, 8)
        self.mix, self.dropout = nn.Linear(8, 8), nn.Dropout(0.5)

    def forward(self, ids, mask):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        x = nn.functional.scaled_dot_product_attention(x, x, x, mask[:, None].bool())
        x = self.dropout(self.mix(x))
        return {"tokens": x, "mean": (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)}


def request(length, rows=2, device="cpu"):
    return torch.randint(20, (rows, length)).to(device), torch.ones(rows, length).to(device)


def test_one_trace_takes_other_sizes(target):
    model = Encoder().eval().to(target.device)
    fast = capture(model, *request(5, device=target.device), options=DYNAMIC | target.options)
    warm_up(fast, [request(length, 3, target.device) for length in range(2, 22)])
    for length in range(2, 22):
        args = request(length, 3, target.device)
        assert_close(fast(*args), model(*args))
    (graph,) = report().graphs
    assert (graph.recordings, graph.replays) == (20, 20)


FUNCTIONS = [
    lambda x: x * 2 if x.shape[0] > 3 else x - len(x),
    lambda x: x.reshape(-1)[::2] / x.shape[1] ** 0.5,
    lambda x: torch.stack([row.sum() for row in x]),
    lambda x: x.squeeze() + 1,
    lambda x: (x.t().contiguous().view(-1), x.shape[0] // 2),
    lambda x: x @ x if x.shape[0] == x.shape[1] else x[:, -2:].softmax(0),
]


@pytest.mark.filterwarnings("ignore:.*retraced")
@settings(max_examples=20)
@given(
    st.sampled_from(FUNCTIONS),
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5), st.booleans()), max_size=6),
)
def test_code_that_depends_on_sizes(f, shapes):
    reset()
    fast = capture(f, options=DYNAMIC)
    for rows, columns, transposed in shapes * 2:
        x = torch.randn(columns, rows + 1).t()[1:] if transposed else torch.randn(rows, columns)
        assert_close(fast(x), f(x))


def test_a_new_shape_is_recorded_over_several_calls_and_each_is_right():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20)))
    fast = capture(model, options=DYNAMIC)
    fast(torch.randn(2, 4))
    for _ in range(100_000):
        model[0].bias.data += 0.01
        assert_close(fast(x := torch.randn(3, 4)), model(x))
        if report().replays:
            break
    (graph,) = report().graphs
    assert (graph.recordings, graph.replays) == (2, 1) and graph.unrecorded_calls > 0


@pytest.mark.parametrize("f", [lambda x: x.add_(1) * 2, lambda x: x + torch.rand_like(x)])
def test_recording_on_the_side_neither_writes_nor_draws(f, monkeypatch):
    monkeypatch.setattr(runner, "_SHARE", 1000)

    def run(function):
        torch.manual_seed(0)
        inputs = [torch.zeros(size) for size in (2, *[3] * 50)]
        return inputs, [function(x) for x in inputs]

    fast = capture(f, options=DYNAMIC)
    assert_close(run(fast), run(f))
    assert report().recordings == 2


def test_threads_with_new_shapes():
    model = Encoder().eval()
    fast, requests = capture(model, options=DYNAMIC), [request(2 + i % 5) for i in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda args: fast(*args), requests))
    assert_close(results, [model(*args) for args in requests])


PAD = {"dim": 1, "sizes": [8, 16], "values": {0: 0, "mask": 0}}


def test_padding(target):
    model = Encoder().eval().to(target.device)
    fast = capture(model, options={"pad": PAD} | target.options)
    for length in (2, *range(1, 17)):
        ids, mask = request(length, device=target.device)
        assert_close(fast(ids, mask=mask), model(ids, mask))
    assert report().recordings == 2
    with pytest.raises(CaptureError, match="at most 16, but got 17"):
        fast(ids.new_zeros(2, 17), mask=mask.new_ones(2, 17))
    with pytest.raises(CaptureError, match="argument 'mask'"):
        fast(ids, mask)


def test_padding_that_changes_the_results_is_refused():
    ids, mask = request(5)
    wrong = capture(Encoder().eval(), options={"pad": PAD | {"values": {0: 0, "mask": 1}}})
    for _ in range(2):
        with pytest.raises(CaptureError, match="from 5 to 8 changes the results"):
            wrong(ids, mask=mask)
    with pytest.raises(CaptureError, match="cannot be checked"):
        capture(Encoder(), options={"pad": PAD})(ids, mask=mask)


class Pooling(nn.Module):
    pools = False

    def forward(self, x, rows=False, columns=False):
        y = x - x.mean(1, keepdim=True) if self.pools else x * 2
        y = torch.cat([y, torch.full_like(y, -9984)])
        return y.t() if columns else y


def test_padding_is_checked_again_for_each_trace_and_beside_a_mask():
    model, x = Pooling(), torch.randn(4, 5) / 10 + 0.5
    fast = capture(model, options={"pad": {"dim": 1, "sizes": [8], "values": {0: 0}}})
    for keywords in ({"rows": True}, {"columns": True}) * 2:
        assert_close(fast(x, **keywords), model(x, **keywords))
    model.pools = True
    with pytest.raises(CaptureError, match="changes the results"):
        fast(x, rows=True)


def test_a_recording_in_steps_that_fails_is_reported_but_not_a_failed_call(monkeypatch):
    table = nn.Embedding(4, 3)
    fast = capture(table, options=DYNAMIC)
    fast(torch.tensor([0, 1]))
    with pytest.raises(IndexError):
        fast(torch.tensor([0, 1, 9]))
    for _ in range(10**5):  # The graph is so small that each call pays for very little.
        fast(torch.tensor([0, 1, 2]))
        if report().recordings == 2:
            break
    assert report().recordings == 2
    monkeypatch.setattr("npugraph_backend._drivers.cpu.driver.drop_unused", lambda tape: [][0])
    with pytest.warns(SkipWarning, match="could not be recorded: IndexError") as caught:
        for _ in range(10**5):
            assert fast(torch.arange(4)).equal(table.weight)
            if caught.list:
                break


@pytest.mark.parametrize("change", [{"sizes": []}, {"sizes": [0]}, {"values": [0]}, {"size": 3}])
def test_the_option_pad_is_checked(change):
    with pytest.raises(ValueError, match="must have the form"):
        capture(torch.sin, options={"pad": PAD | change})
    with pytest.raises(ValueError, match="only capture"):
        npugraphify(list, options={"pad": PAD})


def test_a_captured_module_stands_in_for_the_original():
    model, args = Encoder().eval(), request(5)
    outer = nn.ModuleDict({"encoder": capture(model, options=DYNAMIC)})
    fast = outer["encoder"]
    assert isinstance(fast, Encoder) and fast.mix is model.mix
    assert list(outer.state_dict()) == [f"encoder.{key}" for key in model.state_dict()]
    for change in (lambda: fast.load_state_dict(Encoder().state_dict()), outer.double):
        change()
        assert_close([fast(*args), fast.forward(*args)], [model(*args)] * 2)
    assert report().replays == 2
    outer.train()
    assert model.training and not fast(*args)["tokens"].all()
    for other in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert type(other) is Encoder and other.mix is not model.mix


def llama():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, vocab_size=50, eos_token_id=None
    )
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize(
    "target", ["cpu", pytest.param("npu", marks=pytest.mark.npu)], indirect=True
)
def test_decoding_with_a_static_cache(target, recwarn):
    model = llama().to(target.device)
    fast = capture(model, options=DYNAMIC)
    settings = {"max_new_tokens": 8, "do_sample": False, "output_logits": True}
    for length in (4, 4, 6):
        ids = torch.randint(50, (1, length)).to(target.device)
        ours, eager = (
            one.generate(ids, **settings, return_dict_in_generate=True, **more)
            for one, more in ((fast, {"cache_implementation": "static"}), (model, {}))
        )
        assert_close((ours.sequences, ours.logits), (eager.sequences, eager.logits))
    assert report().replays >= 13
    # A new cache moves its length to the device, in the call that reads the prompt.
    assert {skip.cause for skip in report().skips} <= (
        {"cpu_scalar"} if target.name == "npu" else set()
    )


def exported(model, device="cpu"):
    shape = {1: torch.export.Dim("length", max=30)}
    return torch.export.export(model, request(5, device=device), dynamic_shapes=(shape, shape))


def test_an_exported_program(target):
    model = Encoder().eval().to(target.device)
    fast = capture(exported(model, target.device), options=target.options)
    for length in (5, 9, 5, 9):
        args = request(length, device=target.device)
        assert_close(fast(*args), model(*args))
    assert (report().recordings, report().replays) == (2, 2)


def test_an_exported_program_checks_its_arguments_and_updates_its_buffers():
    fast, (ids, mask) = capture(exported(Encoder().eval())), request(5)
    for args in (request(31), request(5, 3), (ids,), (ids, mask.double()), (ids, mask[:, :3])):
        with pytest.raises(CaptureError, match="not exported for these arguments"):
            fast(*args)
    model, batches = nn.BatchNorm1d(3), torch.randn(3, 4, 3)
    program = torch.export.export(copy.deepcopy(model), (batches[0],))
    fast = capture(program)
    assert_close([fast(x) for x in batches], [model(x) for x in batches])
    assert_close(dict(program.state_dict), dict(model.state_dict()))


def test_a_new_process_needs_only_the_file(tmp_path):
    model, args = Encoder().eval(), request(7)
    torch.export.save(exported(model), tmp_path / "my model.pt2")
    torch.save((args, model(*args)), tmp_path / "data.pt")
    code = """import torch, npugraph_backend as npugraph
args, expected = torch.load("data.pt")
fast = npugraph.capture("my model.pt2")
torch.testing.assert_close([fast(*args), fast(*args)], [expected] * 2)
assert npugraph.report().replays == 1"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_files_that_hold_no_program(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        capture(tmp_path / "missing.pt2")
    torch.save({}, tmp_path / "weights.pt2")
    (tmp_path / "empty.pt2").touch()
    for name in ("weights.pt2", "empty.pt2"):
        with pytest.raises(CaptureError, match=f"{name} is not a file of torch"):
            capture(str(tmp_path / name))
