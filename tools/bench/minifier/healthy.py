"""Ten small models that Inductor compiles correctly, with random weights."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch.export import ExportedProgram

_LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
_TEXT = _LAYERS | {"num_hidden_layers": 2, "vocab_size": 99}
_DECODER = _TEXT | {"num_key_value_heads": 1, "use_cache": False}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_T5 = {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_heads": 2, "num_layers": 2, "vocab_size": 99}

# The class of each model, and its sizes.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "bert": ("BertModel", _TEXT),
    "gpt2": ("GPT2Model", _TEXT | {"use_cache": False, "bos_token_id": 0, "eos_token_id": 0}),
    "llama": ("LlamaForCausalLM", _DECODER),
    "gemma2": ("Gemma2ForCausalLM", _DECODER | {"head_dim": 16}),
    "gpt_neox": ("GPTNeoXModel", _TEXT | {"use_cache": False}),
    "t5": ("T5EncoderModel", _T5),
    "vit": ("ViTModel", _LAYERS | {"num_hidden_layers": 2, "image_size": 32, "patch_size": 8}),
    "resnet": ("ResNetModel", _STAGES | {"embedding_size": 8}),
    "convnext": ("ConvNextModel", _STAGES | {"num_stages": 2, "layer_scale_init_value": 1.0}),
    "regnet": ("RegNetModel", _STAGES | {"embedding_size": 8, "groups_width": 4}),
}


def model_and_input(name: str, dropout: float | None = None) -> tuple[Any, torch.Tensor]:
    """With `dropout`, every rate of dropout that the architecture has is set to it."""
    class_name, sizes = MODELS[name]
    kind = getattr(transformers, class_name)
    config = kind.config_class(**sizes)
    for key, value in config.to_dict().items() if dropout else ():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, dropout)
    model = kind(config)
    is_text = model.main_input_name == "input_ids"
    return model, torch.randint(99, (2, 12)) if is_text else torch.randn(2, 3, 32, 32)


def build(name: str, dtype: torch.dtype) -> ExportedProgram:
    model, x = model_and_input(name)
    x = x.to(dtype) if x.is_floating_point() else x
    return torch.export.export(model.to(dtype).eval(), (x,), {"return_dict": False})
