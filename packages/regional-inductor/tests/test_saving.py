"""`save` and `load`: loaded code gives eager's results, or is refused with the reason."""

import contextlib
import copy
import json
import os
import random
import sys
import types
import warnings
import zipfile
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import regional_inductor
from regional_inductor import RegionalWarning, load, report, save
from regional_inductor._portable import template

SOURCE = """
import torch
from torch import nn

GAIN, TABLE = 2.0, {"shift": 1}

def helper(x, power=2):
    return x**power

class Inner(nn.Module):
    def forward(self, x):
        return x.sin()

class Base(nn.Module):
    def forward(self, x):
        return x * 0.5

class Block(Base):
    kind = "plain"

    def __init__(self, width=8):
        super().__init__()
        self.linear, self.inner, self.act = nn.Linear(width, width), Inner(), torch.tanh
        self.scale, self.config = 0.25, Config()

    @property
    def offset(self):
        return 3

    def forward(self, x):
        y = self.act(self.inner(self.linear(x))) * self.scale * GAIN + TABLE["shift"]
        y = helper(y) + self.offset + torch.tensor([1.0, 2.0, 3.0] * 3).sum()
        if self.config.residual and self.kind == "plain" and self.training:
            y = y + x
        return super().forward(y) / 20

class Config:
    residual = True

def make(depth=3, **sizes):
    return nn.Sequential(*(Block(**sizes) for _ in range(depth)))
"""
X = torch.linspace(-1, 1, 32).view(4, 8)


@contextlib.contextmanager
def program(old="", new=""):
    """The module `net` as another process would have it, with other classes and functions."""
    assert old in SOURCE
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "net", types.ModuleType("net"))
        exec(SOURCE.replace(old, new), vars(sys.modules["net"]))
        yield sys.modules["net"]


def no_compiler():
    return torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)})


def infer(model, x=X):
    with torch.no_grad():
        return model(x)


def train(model):
    x = X.clone().requires_grad_()
    loss = model(x).square().sum()
    loss.backward(retain_graph=True)
    return torch.autograd.grad(loss, [x, *model.parameters()])


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "blocks é.zip"
    with program() as net:
        model = regional_inductor.compile(net.make())
        infer(model), train(model)
        save(model, path)
    return path


@pytest.mark.parametrize("depth", [1, 5])
def test_any_depth_and_weights_run_the_loaded_code(file, depth, tmp_path):
    with program("import torch\n", "# Lines may move.\n\nimport torch\n") as net, no_compiler():
        model = net.make(depth)
        eager = copy.deepcopy(model)
        assert load(load(model, file), str(file)) is model
        for _ in range(4):
            assert_close((infer(model), train(model)), (infer(eager), train(eager)))
        [group] = report(model).groups
        assert (group.loaded, group.compiles, group.compiled_calls) == (2, (), 8 * depth)
        assert "2 graphs loaded" in str(group)

        save(model, tmp_path / "again.zip")
        assert_close(
            train(load(regional_inductor.restore(model), tmp_path / "again.zip")), train(eager)
        )


def each(change):
    return lambda model, net: [change(block) and None for block in model]


def setting(name, value):
    return each(lambda block: setattr(block, name, value))


# For each: an edit of the source or a change to the model, and what the warning must name.
STALE = {
    "forward's code": (("/ 20", "/ 30"), "Block.forward"),
    "a submodule's code": (("x.sin()", "x.cos()"), "Inner.forward"),
    "a base class's code": (("x * 0.5", "x * 0.7"), "Base.forward"),
    "a helper's code": (("x**power", "x**power + 1"), "helper"),
    "a default": (("power=2", "power=3"), "__defaults__"),
    "a property": (("return 3", "return 4"), "offset"),
    "a global": (("GAIN, TABLE = 2.0", "GAIN, TABLE = 3.0"), "GAIN"),
    "a global dict": (('"shift": 1', '"shift": 2'), "TABLE"),
    "a class attribute": (('kind = "plain"', 'kind = "other"'), "kind"),
    "a config": (("residual = True", "residual = False"), "residual"),
    "a new __call__": (
        ("class Inner(nn.Module):", "class Inner(nn.Module):\n    __call__ = lambda _, x: -x"),
        "Inner",
    ),
    "a constant": (setting("scale", 0.5), "scale"),
    "a torch function": (setting("act", torch.sigmoid), "act"),
    "another submodule": (each(lambda b: setattr(b, "inner", nn.ReLU())), "inner"),
    "a patched forward": (each(lambda b: setattr(b.inner, "forward", torch.cos)), "forward"),
    "a patched class": (lambda _, net: setattr(net.Inner, "forward", lambda _, x: x), "Inner"),
    "a hook": (each(lambda b: b.linear.register_forward_hook(lambda m, x, y: -y)), "hooks"),
    "a pre-hook": (each(lambda b: b.inner.register_forward_pre_hook(lambda m, x: -x[0])), "hooks"),
    "no bias": (each(lambda b: setattr(b.linear, "bias", None)), "bias"),
    "eval": (lambda model, _: model.eval(), "training"),
    "a weight's layout": (
        each(lambda b: setattr(b.linear.weight, "data", b.linear.weight.data.t())),
        "stride",
    ),
    "a parametrization": (
        each(lambda b: nn.utils.parametrizations.weight_norm(b.linear)),
        "linear",
    ),
}


def assert_runs_eager(model, file, named, x=X):
    expected = infer(model, x)
    load(model, file)
    with no_compiler(), pytest.warns(RegionalWarning, match="loaded code does not fit") as caught:
        assert_close(infer(model, x), expected)
    assert named in str(caught[0].message)
    assert report(model).groups[0].compiled_calls == 0


@pytest.mark.parametrize("way", STALE)
def test_other_code_or_state_is_noticed(file, way):
    change, named = STALE[way]
    with program(*change if isinstance(change, tuple) else ()) as net:
        model = net.make()
        if callable(change):
            change(model, net)
        assert_runs_eager(model, file, named)


def test_other_tensors_and_settings_of_torch_are_noticed(file, request):
    with program() as net:
        assert_runs_eager(net.make().double(), file, "dtype torch.float64", X.double())
        assert_runs_eager(net.make(width=4), file, "size (4, 4)", X[:, :4].contiguous())
        with torch.autocast("cpu"):
            assert_runs_eager(net.make(), file, "autocast")
        threads = torch.get_num_threads()
        request.addfinalizer(lambda: torch.set_num_threads(threads))
        torch.set_num_threads(threads + 1)
        assert_runs_eager(net.make(), file, "num_threads")


def test_a_block_that_does_not_fit_is_compiled_anew_and_the_others_are_not(file):
    with program() as net:
        model = net.make()
        model[1].act = torch.sigmoid
        expected = infer(model)
        load(regional_inductor.compile(model, backend="eager"), file)
        with pytest.warns(
            RegionalWarning, match="compiled anew.*block.act is the builtin.*sigmoid"
        ):
            assert_close(infer(model), expected)
        [group] = report(model).groups
        assert (len(group.compiles), group.compiled_calls) == (1, 3)
        with pytest.warns(RegionalWarning, match="lacks some.*only Inductor's code"):
            save(model, file.with_name("partial.zip"))

        load(regional_inductor.compile(model, fullgraph=True), file)
        with no_compiler(), pytest.raises(RuntimeError, match=r"no C\+\+ compiler.*block.act"):
            infer(model)


def edited(file, path, edit):
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(path, "w") as new:
        manifest = json.loads(old.read("manifest.json"))
        edit(manifest)
        new.writestr("manifest.json", json.dumps(manifest))
        for name in set(old.namelist()) - {"manifest.json"}:
            new.writestr(name, old.read(name))
    return path


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m["versions"].update(torch="2.1.0"), "is for torch 2.1.0, and this is 2."),
        (lambda m: m["versions"].update(Python="cpython-39"), "is for Python cpython-39"),
        (lambda m: m["versions"].update(system="win32 ARM64"), "is for system win32"),
        (lambda m: m["cpu_features"].append("avx1024"), "a CPU with avx1024, which this one lacks"),
        (lambda m: m.update(format=2), "format 2, which needs a newer"),
        (lambda m: m.pop("groups"), "or no file of"),
        (lambda m: m["groups"][0]["variants"][0].update(body="manifest.json"), "or no file of"),
        (lambda m: m["groups"][0].update(name="Layer"), r"another model: .* Layer at \*"),
    ],
)
def test_a_file_for_something_else_is_refused(file, tmp_path, edit, message):
    with program() as net:
        model = net.make()
        with pytest.raises(ValueError, match=message):
            load(model, edited(file, tmp_path / "other.zip", edit))
        assert "forward" not in vars(model[0])


@settings(max_examples=25)
@given(st.floats(0, 1), st.booleans())
def test_a_damaged_file_is_refused_or_right(file, where, is_cut):
    data = bytearray(file.read_bytes())
    at = int(where * (len(data) - 1))
    data[at] ^= 0x55
    path = file.with_name("damaged.zip")
    path.write_bytes(data[:at] if is_cut else data)
    with program() as net:
        model = net.make()
        expected = infer(model)
        try:
            load(model, path)
        except ValueError as error:
            assert str(error).startswith(str(path))
        assert_close(infer(model), expected)


def test_nothing_to_save_and_a_failed_write_leave_the_old_file(file, tmp_path):
    path = tmp_path / "kept.zip"
    path.write_text("old")
    with program() as net:
        model = regional_inductor.compile(net.make(), backend="eager")
        with pytest.raises(ValueError, match="no code to save: call the model first"):
            save(model, path)
        infer(model)
        with pytest.raises(ValueError, match=r"no code to save.*only Inductor's code"):
            save(model, path)
        load(model, file)
        warnings.simplefilter("ignore", RegionalWarning)
        full = OSError("No space left on device")
        with (
            mock.patch.object(zipfile.ZipFile, "writestr", side_effect=full),
            pytest.raises(OSError, match="space"),
        ):
            save(model, path)
        with pytest.raises(FileNotFoundError):
            load(model, tmp_path / "missing.zip")
    assert (os.listdir(tmp_path), path.read_text()) == (["kept.zip"], "old")  # noqa: PTH208


def test_blocks_that_torch_cannot_cache_never_get_each_others_code():
    class Uncacheable(nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return self.function(x)

    state = random.getstate()
    for function in (torch.sin, torch.cos):
        random.setstate(state)  # As in two runs of a script that sets a seed.
        model = nn.Sequential(Uncacheable(function), Uncacheable(function))
        regional_inductor.compile(model, blocks=Uncacheable)
        assert_close(infer(model), function(function(X)))
        assert random.getstate() == state


def test_settings_are_saved_one_by_one_and_what_is_lost_is_named(file, tmp_path):
    options = {"post_grad_custom_post_pass": lambda graph: None, "epilogue_fusion": False}
    with program() as net:
        model = regional_inductor.compile(net.make(), recompile_limit=1, options=options)
        load(model, file)
        with pytest.warns(RegionalWarning, match="cannot hold the setting post_grad_custom_post"):
            save(model, tmp_path / "again.zip")
        model = load(net.make(), tmp_path / "again.zip")
        assert model[0].forward.group.settings == {"options": {"epilogue_fusion": False}}
        infer(model)
        with pytest.warns(RegionalWarning, match="limit of 1 compiles"):
            infer(model, X[:2])
        with pytest.warns(RegionalWarning, match="lacks some.*limit of 1 compiles"):
            save(model, tmp_path / "again.zip")


@pytest.mark.slow
@pytest.mark.parametrize("route", ["built libraries", "as on a GPU"])
def test_the_python_wrapper_and_a_written_buffer(route, tmp_path, monkeypatch, compiles):
    def make():
        blocks = (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()) for _ in range(2))
        return nn.Sequential(*blocks)

    if route == "as on a GPU":
        monkeypatch.setattr(regional_inductor._torch.packing, "is_for_cpu", lambda _: False)
    model = regional_inductor.compile(make(), options={"cpp_wrapper": False})
    infer(model), train(model)
    save(model, tmp_path / "blocks.zip")
    eager = make()
    model = load(copy.deepcopy(eager), tmp_path / "blocks.zip")
    results = [(infer(net), train(net), net.state_dict()) for net in (model, eager)]
    assert_close(*results, atol=1e-4, rtol=1e-4)
    assert compiles(model) == [0]


def test_a_first_block_of_its_own_kind_shares_the_others_indices(tmp_path):
    """T5's first block holds the position bias, so it has no twin to show what numbers it."""
    tf = pytest.importorskip("transformers")
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "vocab_size": 32}
    config = tf.T5Config(**sizes, num_layers=3, decoder_start_token_id=0)
    eager = tf.T5ForConditionalGeneration(config).eval()

    def logits(model, length):
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(torch.arange(2, 2 + length)[None], **options).logits

    model = regional_inductor.compile(copy.deepcopy(eager), blocks="decoder.block.*")
    logits(model, 5)
    save(model, tmp_path / "t5.zip")
    with no_compiler():
        model = load(copy.deepcopy(eager), tmp_path / "t5.zip")
        assert_close(logits(model, 7), logits(eager, 7))
    assert [(g.compiled_calls, g.fallback_calls) for g in report(model).groups] == [(1, 0), (2, 0)]


def test_a_call_that_did_not_fit_is_refused_by_one_guard_and_spoils_no_other(file):
    with program() as net, no_compiler():
        eager = net.make(1)
        model = load(copy.deepcopy(eager), file)
        with pytest.warns(RegionalWarning, match="no C.. compiler"):
            infer(model, X[:2])
        with mock.patch.object(template, "shown", wraps=template.shown) as shown:
            assert_close(infer(model, X[:2]), infer(eager, X[:2]))
        assert shown.call_count == 2  # One for each of the file's graphs.
        assert_close(infer(model), infer(eager))
        [group] = report(model).groups
        assert (group.compiled_calls, group.fallback_calls) == (1, 2)
