"""Real architectures, with small random weights."""

import copy

import pytest
import torch
from torch.testing import assert_close

from npugraph_backend import capture, report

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
