"""Outputs, generated tokens and every gradient against eager, on models built small."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import regional_inductor

tf = pytest.importorskip("transformers")

TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "vocab_size": 64,
    "initializer_range": 0.2,
}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TWO_STACKS = {
    "d_model": 32,
    "vocab_size": 64,
    "decoder_start_token_id": 1,
    "dropout": 0.0,
    **TOKENS,
    **{
        f"{side}_{name}": value
        for side in ("encoder", "decoder")
        for name, value in {"layers": 3, "attention_heads": 4, "ffn_dim": 48}.items()
    },
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def text():
    ids = torch.randint(3, 64, (2, 6))
    return {"input_ids": ids, "labels": ids}


def image():
    return {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])}


def speech():
    return {"input_features": torch.randn(2, 8, 16), "labels": torch.randint(3, 64, (2, 5))}


class PlainEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 4, 48, dropout=0.0, batch_first=True)
        self.embed = nn.Linear(32, 32)
        self.encoder = nn.TransformerEncoder(layer, 4)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)

    def forward(self, x):
        logits = self.encoder(self.embed(x))
        return {"logits": logits, "loss": logits.sin().mean()}


def gpt2():
    dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    sizes = {"n_embd": 32, "n_layer": 3, "n_head": 4, "vocab_size": 64}
    config = tf.GPT2Config(**sizes, **dropouts, **TOKENS, scale_attn_by_inverse_layer_idx=True)
    return tf.GPT2LMHeadModel(config)


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 3, "num_heads": 4}
    config = tf.T5Config(**sizes, vocab_size=64, dropout_rate=0.0, decoder_start_token_id=0)
    return tf.T5ForConditionalGeneration(config)


def whisper():
    sizes = {"num_mel_bins": 8, "max_source_positions": 8, "max_target_positions": 16}
    config = tf.WhisperConfig(**TWO_STACKS, **sizes, begin_suppress_tokens=None)
    return tf.WhisperForConditionalGeneration(config)


def mixtral():
    config = tf.MixtralConfig(**DECODER, num_local_experts=4, output_router_logits=True)
    return tf.MixtralForCausalLM(config)


def swin():
    sizes = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "window_size": 2}
    config = tf.SwinConfig(**sizes, depths=[4, 2], num_heads=[2, 2], drop_path_rate=0.0)
    return tf.SwinForImageClassification(config)


def resnet():
    config = tf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[3, 3])
    return tf.ResNetForImageClassification(config)


def vit():
    return tf.ViTForImageClassification(tf.ViTConfig(**TEXT, image_size=16, patch_size=4))


# The model, its inputs, the sizes of its groups, and the most graphs that one phase may take.
MODELS = {
    "llama": (lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER)), text, [4], 1),
    "qwen3": (lambda: tf.Qwen3ForCausalLM(tf.Qwen3Config(**DECODER)), text, [4], 1),
    "gemma2": (
        lambda: tf.Gemma2ForCausalLM(tf.Gemma2Config(**DECODER, sliding_window=8)),
        text,
        [4],
        2,
    ),
    "gpt2": (gpt2, text, [3], 3),
    "mixtral": (mixtral, text, [4], 1),
    "bert": (lambda: tf.BertForMaskedLM(tf.BertConfig(**TEXT, **NO_DROPOUT)), text, [4], 1),
    "t5": (t5, text, [1, 2, 1, 2], 4),
    "bart": (lambda: tf.BartForConditionalGeneration(tf.BartConfig(**TWO_STACKS)), text, [3, 3], 2),
    "whisper": (whisper, speech, [3, 3], 2),
    "vit": (vit, image, [4], 1),
    "swin": (swin, image, [4, 2], 4),
    "resnet": (resnet, image, [1, 2, 1, 2], 4),
    "plain": (PlainEncoder, lambda: {"x": torch.randn(2, 6, 32)}, [4], 1),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_padding_mask_compiles_unless_the_encoder_makes_nested_tensors(pair, compiles):
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)
    model, eager = pair(nn.TransformerEncoder(layer, 3, enable_nested_tensor=False).eval())
    nested, nested_eager = pair(nn.TransformerEncoder(layer, 3).eval())
    inputs = torch.randn(2, 6, 32), None, torch.arange(6) >= torch.tensor([[6], [4]])
    with torch.no_grad():
        assert_close(model(*inputs), eager(*inputs))
        with pytest.warns(regional_inductor.RegionalWarning, match="NestedTensor"):
            assert_close(nested(*inputs), nested_eager(*inputs))
    assert compiles(model) == [1]


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MODELS)
def test_matches_eager(name, backend, pair, compiles, same_gradients, request):
    if (name, backend) == ("t5", "inductor") and torch.__version__ < "2.14":
        # With more threads Inductor itself gets the position bias's gradient wrong: see the manual.
        threads = torch.get_num_threads()
        request.addfinalizer(lambda: torch.set_num_threads(threads))
        torch.set_num_threads(1)
    build, make_inputs, sizes, per_phase = MODELS[name]
    model, eager = pair(build().eval(), backend=backend)
    inputs = make_inputs()
    assert [len(group.members) for group in regional_inductor.report(model).groups] == sizes

    with torch.no_grad():
        assert_close(model(**inputs)["logits"], eager(**inputs)["logits"], rtol=1e-3, atol=1e-4)
    assert sum(compiles(model)) <= per_phase

    losses = [net.train()(**inputs)["loss"] for net in (model, eager)]
    assert_close(*losses, rtol=1e-4, atol=1e-5)
    for loss in losses:
        loss.backward()
    same_gradients(model, eager, tolerance=1e-3)
    assert sum(compiles(model)) <= 2 * per_phase

    if hasattr(model, "generate") and model.can_generate():
        prompt = next(iter(inputs.values()))
        arguments = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
        got, want = (net.eval().generate(prompt, **arguments) for net in (model, eager))
        assert_close(got, want)
        assert sum(compiles(model)) <= 6 * per_phase
