"""KV caches, output recorders, checkpointing and adapters of transformers models."""

import copy
import inspect

import pytest
import torch
from torch.testing import assert_close

import regional_inductor

transformers = pytest.importorskip("transformers")

with_output_hooks = pytest.mark.skipif(
    transformers.__version__.startswith("4."),
    reason="transformers 4 records attentions by wrapping each layer, which then cannot share code",
)
IDS = torch.tensor([[5, 9, 13, 7, 21, 3], [0, 0, 11, 30, 8, 17]])


def generate(model, ids=IDS[:1], **arguments):
    result = model.generate(
        ids,
        attention_mask=(ids != 0).long(),
        max_new_tokens=6,
        min_new_tokens=6,
        do_sample=False,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        **arguments,
    )
    return result.sequences, result.logits


def close(got, want):
    assert_close(got, want, rtol=1e-4, atol=1e-4)


def cache_keyword(model):
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


@pytest.mark.parametrize(
    ("ids", "arguments"),
    [
        (IDS[:1], {}),
        (IDS, {}),
        (IDS, {"cache_implementation": "static"}),
        (IDS[:1], {"num_beams": 2}),
    ],
    ids=["dynamic", "padded", "static", "beams"],
)
def test_generate_compiles_once_for_prefill_and_once_for_decoding(
    llama, pair, compiles, ids, arguments
):
    model, eager = pair(llama(layers=10), fullgraph=True)
    close(generate(model, ids, **arguments), generate(eager, ids, **arguments))
    assert compiles(model) == [2]


def test_any_prompt_length_and_batch_size(llama, pair, compiles):
    model, eager = pair(llama(layers=2))
    for shape, count in [((1, 5), 2), ((1, 11), 2), ((3, 7), 4), ((2, 12), 4), ((1, 3), 4)]:
        ids = torch.randint(1, 64, shape)
        close(generate(model, ids), generate(eager, ids))
        assert compiles(model) == [count]


def test_generate_with_inductor(llama, pair, compiles):
    model, eager = pair(llama(), backend="inductor")
    for cache in (None, "static"):
        close(
            generate(model, cache_implementation=cache), generate(eager, cache_implementation=cache)
        )
    assert compiles(model) == [4]


def test_a_cache_that_grows_its_layers_ends_as_eagers_does(llama, pair, compiles):
    model, eager = pair(llama())
    caches = []
    for net in (model, eager):
        caches.append(transformers.DynamicCache())
        with torch.no_grad():
            for ids in (IDS[:1], IDS[:1, :1]):
                net(ids, **{cache_keyword(net): caches[-1]})
    assert type(caches[0].layers) is list and vars(caches[0]).keys() == vars(caches[1]).keys()
    close(*([(layer.keys, layer.values) for layer in cache.layers] for cache in caches))
    assert compiles(model) == [2]


def test_a_block_that_uses_other_layers_and_writes_to_the_cache(pair, compiles):
    class Sharing(torch.nn.Module):
        def __init__(self, layer_idx):
            super().__init__()
            self.layer_idx = layer_idx
            self.linear = torch.nn.Linear(4, 4)

        def forward(self, x, cache):
            cache.update(x, x, self.layer_idx)
            cache.latest = self.linear(x)
            return cache.latest + cache.layers[max(self.layer_idx - 1, 0)].keys, cache

    results = []
    for net in pair(torch.nn.ModuleList(Sharing(i) for i in range(3))):
        cache, x = transformers.DynamicCache(), torch.ones(1, 1, 2, 4)
        for block in net:
            x, returned = block(x, cache)
            assert returned is cache
        results.append((x, cache.latest, len(cache.layers)))
    close(*results)


def test_a_cache_that_a_block_returns_in_a_dict_stays_up_to_date(pair):
    class Returning(torch.nn.Linear):
        def forward(self, x, cache):
            cache.update(super().forward(x), x, self.layer_idx)
            return {"cache": cache}

    model = torch.nn.ModuleList(Returning(4, 4) for _ in range(3))
    for index, block in enumerate(model):
        block.layer_idx = index
    results = []
    for net in pair(model):
        cache = original = transformers.DynamicCache()
        for block in [*net, *net]:
            cache = block(torch.ones(1, 1, 2, 4), cache)["cache"]
        assert cache.layers is original.layers
        results.append([layer.keys for layer in cache.layers])
    close(*results)


def test_a_layer_whose_scaling_changes_later(llama, pair, compiles):
    model, eager = pair(llama())
    before = generate(model)
    for net in (model, eager):
        net.model.layers[2].self_attn.scaling = 3.0
    after = generate(model)
    close(after, generate(eager))
    assert not torch.allclose(before[1][0], after[1][0]) and compiles(model) == [4]


@with_output_hooks
def test_each_recorded_output_costs_one_compile(llama, pair, compiles):
    model, eager = pair(llama(attn_implementation="eager"), fullgraph=True)
    for wanted, count in [("", 1), ("hidden_states", 2), ("attentions", 3), ("", 3)]:
        arguments = {f"output_{wanted}": True} if wanted else {}
        with torch.no_grad():
            got, want = model(IDS, **arguments), eager(IDS, **arguments)
        close(got[wanted or "logits"], want[wanted or "logits"])
        assert compiles(model) == [count]


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(llama, pair, compiles, same_gradients, reentrant):
    model, eager = pair(llama().train(), backend="aot_eager")
    for net in (model, eager):
        net.gradient_checkpointing_enable({"use_reentrant": reentrant})
        net(IDS, labels=IDS).loss.backward()
    same_gradients(model, eager)
    # Each of the four blocks runs twice, and a reentrant checkpoint first runs without gradients.
    assert regional_inductor.report(model).groups[0].compiled_calls == 8
    assert compiles(model) == [1 + reentrant]


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@with_output_hooks
def test_a_checkpoint_recomputes_after_recording_has_ended(llama, pair, compiles, same_gradients):
    model, eager = pair(llama(attn_implementation="eager").train(), backend="aot_eager")
    for net in (model, eager):
        net.gradient_checkpointing_enable({"use_reentrant": False})
        result = net(IDS, labels=IDS, output_attentions=True)
        (result.loss + sum(weights.square().mean() for weights in result.attentions)).backward()
    same_gradients(model, eager)
    assert compiles(model) == [1]


@pytest.mark.parametrize("first", ["adapters", "compile"])
def test_lora_adapters(llama, compiles, same_gradients, first):
    peft = pytest.importorskip("peft")
    base = llama().train()
    eager = copy.deepcopy(base)
    if first == "compile":
        regional_inductor.compile(base, backend="aot_eager")

    def adapt(net):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(net, config)

    model, eager = adapt(base), adapt(eager)
    if first == "adapters":
        regional_inductor.compile(model, backend="aot_eager")
    for net in (model, eager):
        net(IDS, labels=IDS, use_cache=False).loss.backward()
    same_gradients(model, eager)
    # The first block's input needs no gradient.
    assert compiles(model) == [2]
    with torch.no_grad():
        adapted = model(IDS).logits
        close(adapted, eager(IDS).logits)
        with model.disable_adapter(), eager.disable_adapter():
            close(model(IDS).logits, eager(IDS).logits)
        close(model.merge_and_unload()(IDS).logits, adapted)


def test_adapters_of_one_shape_share_code_under_any_name(pair, compiles):
    peft = pytest.importorskip("peft")
    nn = torch.nn
    base = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)))

    def config(rank=2):
        return peft.LoraConfig(r=rank, target_modules=r"\d\.0", init_lora_weights=False)

    model, eager = pair(peft.get_peft_model(base, config(), adapter_name="style0").eval())
    x = torch.randn(2, 8)
    for number, rank, count in [(1, 2, 1), (2, 2, 1), (3, 2, 1), (4, 3, 2)]:
        for net in (model, eager):
            torch.manual_seed(number)
            net.add_adapter(f"style{number}", config(rank))
            net.set_adapter(f"style{number}")
            net.delete_adapter(f"style{number - 1}")
        with torch.no_grad():
            close(model(x), eager(x))
        assert compiles(model) == [count]


def test_save_pretrained(llama, pair, tmp_path):
    model, eager = pair(llama())
    model.save_pretrained(tmp_path)
    close(type(eager).from_pretrained(tmp_path)(IDS).logits, eager(IDS).logits)


@pytest.mark.slow
def test_generation_with_real_weights(compiles):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot load {name}: {error}")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    want = model.generate(**prompt, max_new_tokens=24, do_sample=False)
    assert "Paris" in tokenizer.decode(want[0])
    regional_inductor.compile(model, fullgraph=True)
    for cache in (None, "static"):
        got = model.generate(
            **prompt, max_new_tokens=24, do_sample=False, cache_implementation=cache
        )
        assert_close(got, want)
    assert compiles(model)[0] <= 5
