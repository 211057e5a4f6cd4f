"""Real architectures, built small from their configs."""

import copy

import pytest
import torch
import transformers as hf

from .support import launches

pytestmark = pytest.mark.slow

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def text(model):
    ids = torch.randint(1, 64, (2, 8))
    return model, {"input_ids": ids, "labels": ids}


def image(model):
    return model, {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.tensor([0, 1])}


MODELS = {
    "llama": lambda: text(
        hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, use_cache=False, **SMALL))
    ),
    "bert": lambda: text(hf.BertForMaskedLM(hf.BertConfig(vocab_size=64, **SMALL))),
    "t5": lambda: text(
        hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=64,
                d_model=32,
                d_kv=16,
                d_ff=64,
                num_layers=1,
                num_heads=2,
                decoder_start_token_id=0,
                use_cache=False,
            )
        )
    ),
    "vit": lambda: image(
        hf.ViTForImageClassification(hf.ViTConfig(image_size=32, patch_size=8, **SMALL))
    ),
    "resnet": lambda: image(
        hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
        )
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step(traced, name):
    model, inputs = MODELS[name]()
    eager = copy.deepcopy(model.eval())
    for _ in range(3):
        eager(**inputs).loss.backward()

    def run():
        compiled = torch.compile(model)
        for _ in range(3):
            compiled(**inputs).loss.backward()

    trace = traced(run, profile=True, skip=[])
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-4)
    assert {graph.kind for graph in trace.graphs} >= {"forward", "backward"}
    # The vision models recompile on their second call, and each graph's first run is left out.
    assert sum(graph.runs + 1 for graph in trace.graphs if graph.kind == "backward") == 3
    modules = dict(model.named_modules())
    for graph in trace.graphs:
        code = (traced.folder / "graphs" / graph.id / graph.code_file).read_text()
        assert [call.code_line for call in graph.calls] == launches(code)
        assert "unknown" not in {pair.cause for pair in graph.unfused}
        for call in graph.calls:
            assert call.runs == graph.runs and "/transformers/" in call.sources[0].file
            if graph.root_module == type(model).__name__:
                owner = modules[call.sources[0].module]
                if "convolution" in call.kernel and call.kind != "cpp":
                    assert isinstance(owner, torch.nn.Conv2d)
                if call.kernel in ("extern_kernels.mm", "extern_kernels.addmm"):
                    assert isinstance(owner, torch.nn.Linear)
