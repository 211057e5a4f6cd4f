"""Real architectures, with small random weights."""

import copy

import pytest
import torch
from torch.testing import assert_close

from npugraph_backend import CaptureError, capture, report

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}


@pytest.mark.parametrize(
    "name",
    ["gpt2", *(pytest.param(n, marks=pytest.mark.slow) for n in ("bert", "llama", "gpt_neox"))],
)
def test_transformer(name):
    import transformers as hf

    config = hf.AutoConfig.for_model(name, **SIZES, intermediate_size=64, use_cache=False)
    ours = hf.AutoModel.from_config(config).train()
    eager = copy.deepcopy(ours)
    batches, weights = torch.randint(50, (3, 2, 7)), torch.randn(2, 7, 32)
    mask = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])

    def hidden_states(model):
        return lambda tokens: model(tokens, attention_mask=mask)[0]

    for function in (torch.compile(hidden_states(ours), backend="npugraph"), hidden_states(eager)):
        torch.manual_seed(0)
        for tokens in batches:
            (function(tokens) * weights).mean().backward()
    assert_close(*([p.grad for p in m.parameters()] for m in (ours, eager)), rtol=1e-3, atol=1e-5)

    captured = capture(ours.eval(), batches[0], attention_mask=mask)
    for tokens in batches:
        result = captured(tokens, attention_mask=mask)
        assert_close(result.last_hidden_state, ours(tokens, attention_mask=mask)[0])
    assert report().replays == 6 and not report().skips


def test_a_transformers_model_is_named_and_its_cache_is_explained():
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.ones(1, 2, dtype=torch.long)
    with torch.no_grad():
        compiled = torch.compile(model, backend="npugraph")
        compiled(ids, use_cache=False)
    assert report().graphs[0].name.startswith("GPT2LMHeadModel.forward")
    with pytest.raises(CaptureError, match="use_cache=False"):
        capture(model, ids)
    with pytest.raises(CaptureError, match=r"called with a ndarray\. Capture"):
        capture(model, ids, use_cache=False)(ids.numpy(), use_cache=False)
