"""What only a real GPU shows."""

import copy
import gc
import warnings

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import npugraph_backend
from npugraph_backend import SkipWarning, npugraphify, report

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error::npugraph_backend.SkipWarning")]


@pytest.fixture
def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, vocab_size=256, pad_token_id=0, eos_token_id=None
    )
    return transformers.LlamaForCausalLM(config).cuda().eval()


@pytest.mark.parametrize("options", [{}, {"max_recordings": 1}], ids=["recorded", "backward not"])
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        ("EFFICIENT_ATTENTION", torch.float32),
        ("FLASH_ATTENTION", torch.bfloat16),
        ("CUDNN_ATTENTION", torch.bfloat16),
    ],
)
def test_attention_dropout_has_eagers_gradients(kernel, dtype, options):
    warnings.filterwarnings("ignore", ".*max_recordings")

    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x * 2, x * 3, dropout_p=0.3)

    compiled = torch.compile(attend, backend="npugraph", options=options)
    for step in range(4):
        x = torch.randn(2, 4, 32, 16, device="cuda", dtype=dtype, requires_grad=True)
        found = []
        for function in (compiled, attend):
            torch.manual_seed(step)
            with sdpa_kernel(getattr(SDPBackend, kernel)):
                y = function(x)
            found.append((y, torch.autograd.grad(y.square().sum(), x)))
        assert_close(*found)
    assert report().recordings == options.get("max_recordings", 2)


def test_a_recording_outlives_other_graphs_and_their_workspaces():
    def products(args):
        a, b = args
        return [a @ b, torch.addmm(b[0], a, b), a.float() @ b.float()]

    # Long thin products are split, with their partial sums in cuBLAS's workspace.
    a, b = (torch.randn(s, device="cuda", dtype=torch.half) for s in ((16, 2**16), (2**16, 16)))
    kept, dropped = npugraphify(products), npugraphify(products)
    kept([a, b]), dropped([a, b])
    del dropped
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # As `mode="reduce-overhead"` does.
    torch.cuda.empty_cache()
    assert_close(kept([a, b]), products([a, b]))
    assert report().replays == 1


def test_a_failed_capture_is_cut_out_and_leaves_the_device_usable():
    @torch.library.custom_op("cuda_tests::reads_back", mutates_args=())
    def reads_back(x: torch.Tensor) -> torch.Tensor:
        return x + x.sum().item()

    reads_back.register_fake(torch.empty_like)

    def f(x):
        return reads_back(x.sin()).cos()

    compiled = torch.compile(f, backend="npugraph")
    with pytest.warns(SkipWarning, match="capture failed"):
        for _ in range(4):
            x = torch.randn(8, device="cuda")
            assert_close(compiled(x), f(x))
    assert report().recordings == 2
    torch.cuda.empty_cache()


def test_decoding_with_a_static_cache(llama):
    warnings.simplefilter("ignore", SkipWarning)
    prompt = torch.randint(1, 256, (1, 8), device="cuda")
    settings = {"max_new_tokens": 12, "do_sample": False, "cache_implementation": "static"}
    expected = llama.generate(prompt, disable_compile=True, **settings)
    llama.forward = torch.compile(llama.forward, backend="npugraph")
    for _ in range(2):
        assert_close(llama.generate(prompt, disable_compile=True, **settings), expected)
    assert report().replays >= 18


def test_convolutions_and_batch_norm_under_autocast():
    ours = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3)
    ).cuda()
    eager = copy.deepcopy(ours)
    compiled = torch.compile(ours, backend="npugraph")
    for x in torch.randn(4, 2, 3, 16, 16, device="cuda"):
        for function in (compiled, eager):
            with torch.autocast("cuda"):
                function(x).float().square().mean().backward()
    found = [[*m.buffers(), *(p.grad for p in m.parameters())] for m in (ours, eager)]
    assert_close(*found, rtol=1e-2, atol=1e-3)
    assert report().replays == 6


def test_trees():
    layer, x = nn.Linear(4, 4).cuda(), torch.ones(2, 4, device="cuda")
    compiled = torch.compile(layer, backend="npugraph", options={"trees": True})
    for _ in range(4):
        npugraph_backend.mark_step_begin()
        layer.zero_grad()
        compiled(x).sum().backward()
        assert_close(layer.bias.grad, torch.full_like(layer.bias, 2))
    assert {graph.driver for graph in report().graphs} == {"cuda trees"}
