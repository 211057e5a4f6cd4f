"""Failing programs: faults that Inductor injects on request, and real bugs inside a small GPT-2.

The real bugs are those of torch 2.13.0, after pytorch/pytorch 147672, 185450, 186021, 189518,
190908, 195320 and 197106. Another torch or CPU may not show them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import transformers
from torch import Tensor, nn
from torch.export import ExportedProgram, export

Function = Callable[[Tensor], Tensor]
TOKENS, WIDTH = 4, 16


@dataclass(frozen=True)
class Case:
    build: Callable[[], ExportedProgram]
    kind: str
    culprits: tuple[str, ...]  # words that the remaining operators must contain
    settings: dict[str, object] = field(default_factory=dict)


def half_sum_to_bool(h: Tensor, columns: int = WIDTH) -> Tensor:
    halves = (h if columns == WIDTH else h[:, :columns]).half()
    return h * halves.sum(1, True, dtype=torch.bool)


def cumsum_drops_dtype(h: Tensor) -> Tensor:
    steps = torch.cumsum(torch.ones(WIDTH, WIDTH, dtype=torch.bool), 1, dtype=h.dtype)
    return h + h.matmul(steps) / 64


def attention_permuted_key(h: Tensor) -> Tensor:
    def heads(t: Tensor) -> Tensor:
        return t.reshape(1, TOKENS, 4, 4)

    q, v = heads(h).transpose(1, 2), heads(h.sin()).transpose(1, 2)
    scores = q.matmul(heads(h.cos()).permute(0, 2, 3, 1)).mul(0.5)
    return scores.softmax(-1).matmul(v).transpose(1, 2).reshape(h.shape)


def index_put_reads_own_output(h: Tensor) -> Tensor:
    values = h.sin()
    return values.index_put((torch.arange(TOKENS - 1, -1, -1),), values)


def padded_trunc_divide(h: Tensor) -> Tensor:
    divisors = h.abs().mul(3).add(1).int().cumsum(1, dtype=torch.int32)[:, :12]
    quotients = torch.div(1000, divisors, rounding_mode="trunc")
    return h + nn.functional.pad(quotients, (2, 2)) / 1000


def inverse_in_loop(h: Tensor) -> Tensor:
    def whiten(turn: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        inverse = torch.linalg.inv(state @ state.T + torch.eye(TOKENS))
        return turn + 1, state + torch.tanh(inverse @ state)

    _, state = torch.while_loop(lambda turn, _: turn < 3, whiten, (torch.tensor(0), h.clone()))
    return state  # type: ignore[no-any-return]


def attention_on_masked_rows(h: Tensor) -> Tensor:
    live, eye = h[:, 0] > h[:, 0].min(), torch.eye(4)
    rows = h.reshape(TOKENS, 4, 4)[live].transpose(0, 1)
    mixed, _ = nn.functional.multi_head_attention_forward(
        *(rows, rows.sin(), rows),
        embed_dim_to_check=4,
        num_heads=2,
        in_proj_weight=eye.repeat(3, 1),
        in_proj_bias=None,
        bias_k=None,
        bias_v=None,
        add_zero_attn=False,
        dropout_p=0.0,
        out_proj_weight=eye,
        out_proj_bias=None,
        key_padding_mask=(h[:, :4] > 100)[live],
        need_weights=False,
    )
    return h + mixed.sum(1).reshape(1, WIDTH)


class Planted(nn.Module):
    """Applies a function to the one sequence of a batch, with a slope that survives layer norm."""

    def __init__(self, function: Function, width: int) -> None:
        super().__init__()
        self.function = function
        self.slope = nn.Buffer(torch.linspace(0.5, 1.5, width))

    def forward(self, batch: Tensor) -> Tensor:
        return (self.function(batch.reshape(batch.shape[1:])) * self.slope).reshape(batch.shape)


def _gpt2(**sizes: float) -> nn.Module:
    config = transformers.GPT2Config(n_head=2, bos_token_id=0, eos_token_id=0, use_cache=False)
    config.update(sizes)
    return transformers.GPT2Model(config).eval()  # type: ignore[no-any-return]


def buried(function: Function, layers: int = 4, width: int = WIDTH) -> ExportedProgram:
    spread = 0.8 / width**0.5
    model = _gpt2(
        n_layer=layers, n_embd=width, n_positions=8, vocab_size=64, initializer_range=spread
    )
    model.set_submodule(f"h.{layers // 2}.mlp.dropout", Planted(function, width))
    ids = torch.randint(64, (1, TOKENS))
    return export(model.requires_grad_(False), (ids,), {"return_dict": False})


def gpt2_with_relu() -> ExportedProgram:
    model = _gpt2(n_layer=2, n_embd=32, n_positions=16, vocab_size=128)
    model.set_submodule("h.1.mlp.act", nn.ReLU())
    return export(model, (torch.randint(128, (2, 8)),), {"return_dict": False})


def distilgpt2_with_relu() -> ExportedProgram:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.transformer.h[3].mlp.act = nn.ReLU()
    ids = torch.randint(50_000, (1, 32))
    return export(model.eval(), (ids,), {"return_dict": False, "use_cache": False})


class Mlp(nn.Module):
    def __init__(self, activations: dict[int, Function]) -> None:
        super().__init__()
        self.activations = [activations.get(place, torch.tanh) for place in range(10)]
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in self.activations)

    def forward(self, x: Tensor) -> Tensor:
        for layer, activation in zip(self.layers, self.activations, strict=True):
            x = activation(layer(x))
        return x


def mlp(
    rows: int = 8, dynamic: bool = False, activations: dict[int, Function] | None = None
) -> ExportedProgram:
    shapes = ({0: torch.export.Dim("batch", min=2, max=64)},) if dynamic else None
    model = Mlp(activations or {5: torch.relu})
    return export(model, (torch.randn(rows, WIDTH),), dynamic_shapes=shapes)


class RunningMean(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.steps, self.mean = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(WIDTH))

    def forward(self, batch: dict[str, Tensor], *, scale: Tensor) -> dict[str, Tensor]:
        self.steps.add_(1)
        seen = self.first(batch["x"]).tanh() * batch["mask"]
        self.mean.mul_(0.9).add_(seen.mean(0), alpha=0.1)
        y = self.second((seen - self.mean).relu() * scale)
        return {"y": y / self.steps, "total": y.sum()}


def stateful() -> ExportedProgram:
    batch = {"x": torch.randn(8, WIDTH), "mask": torch.rand(8, 1).round()}
    return export(RunningMean(), (batch,), {"scale": torch.rand(WIDTH)})


def injected(
    build: Callable[[], ExportedProgram], fault: str, kind: str = "", **more: object
) -> Case:
    settings = {"inject_relu_bug_TESTING_ONLY": fault, **more}
    kind = kind or fault.removesuffix("_error")
    return Case(build, kind, ("relu",), {f"cpp.{key}": value for key, value in settings.items()})


def real(function: Function, kind: str, *culprits: str, **sizes: int) -> Case:
    return Case(partial(buried, function, **sizes), kind, culprits)


CASES = {
    "mlp_compile": injected(mlp, "compile_error"),
    "mlp_runtime": injected(mlp, "runtime_error"),
    # An exception cannot leave a parallel loop, so the process aborts.
    "mlp_abort": injected(partial(mlp, 1024), "runtime_error", "crash", threads=2),
    "mlp_accuracy": injected(mlp, "accuracy"),
    "dynamic_compile": injected(partial(mlp, dynamic=True), "compile_error"),
    "stateful_accuracy": injected(stateful, "accuracy"),
    "two_faults": injected(
        partial(mlp, activations={2: lambda x: x.abs().log1p(), 7: torch.relu}),
        "compile_error",
        inject_log1p_bug_TESTING_ONLY="accuracy",
    ),
    "gpt2_compile": injected(gpt2_with_relu, "compile_error"),
    "gpt2_accuracy": injected(gpt2_with_relu, "accuracy"),
    "half_sum_to_bool": real(half_sum_to_bool, "compile", "sum"),
    # With AVX2 the bug needs a width that leaves the vector loop a tail.
    "half_sum_to_bool_13": real(partial(half_sum_to_bool, columns=13), "compile", "sum"),
    "cumsum_drops_dtype": real(cumsum_drops_dtype, "runtime", "ones", "cumsum"),
    "inverse_in_loop": real(inverse_in_loop, "compile", "while_loop", "inv"),
    "attention_on_masked_rows": real(attention_on_masked_rows, "compile", "index", "linear"),
    "attention_permuted_key": real(attention_permuted_key, "accuracy", "permute", "softmax"),
    "index_put_reads_own_output": real(index_put_reads_own_output, "accuracy", "index_put"),
    "padded_trunc_divide": real(padded_trunc_divide, "crash", "div", "pad"),
}
DEEP = {
    f"{layers}_layers": real(
        index_put_reads_own_output, "accuracy", "index_put", layers=layers, width=256
    )
    for layers in (4, 40)
}
DISTILGPT2 = injected(distilgpt2_with_relu, "accuracy")
