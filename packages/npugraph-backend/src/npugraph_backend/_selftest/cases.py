"""Small programs, each run in eager and recorded, often enough to be replayed."""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._capture.captured import capture
from .._capture.step import capture_step
from .._npugraphify import npugraphify
from .._replay.registry import mark_step_begin, report

CALLS = 4


class Context:
    """What a case works with. It keeps what it compiles alive, for the report."""

    def __init__(self, device: torch.device, options: dict[str, object]) -> None:
        self.device, self.options = device, options
        self.expected_skips: set[str] = set()
        self.allowed_skips: set[str] = set()
        self._kept: list[Any] = []

    def keep(self, function: Any) -> Any:
        self._kept.append(function)
        return function

    def compile(self, function: Any, dynamic: bool | None = None, **options: object) -> Any:
        settings: Any = self.options | options
        return self.keep(
            torch.compile(
                function, backend="npugraph", fullgraph=True, dynamic=dynamic, options=settings
            )
        )

    def capture(self, function: Any, *args: Any) -> Any:
        return self.keep(capture(function, *args, options=self.options))

    def rand(self, *shape: int, grad: bool = False) -> Tensor:
        return torch.randn(shape).to(self.device).requires_grad_(grad)

    def expect(self, *causes: str, maybe: tuple[str, ...] = ()) -> None:
        self.expected_skips.update(causes)
        self.allowed_skips.update(causes, maybe)

    def with_copy(self, module: nn.Module) -> tuple[Any, Any]:
        return module.to(self.device), copy.deepcopy(module)

    def agree(self, recorded: Any, eager: Any, make: Callable[[], tuple[Any, ...]]) -> None:
        """Compare results and arguments, after all calls: none may spoil an earlier one."""
        seen = []
        for function in (recorded, eager):
            torch.manual_seed(1)
            calls = [make() for _ in range(CALLS)]
            seen.append((calls, [function(*args) for args in calls]))
        same(*seen)


def same(actual: Any, expected: Any) -> None:
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


CASES: dict[str, Callable[[Context], None]] = {}


def case(function: Callable[[Context], None]) -> Callable[[Context], None]:
    CASES[function.__name__] = function
    return function


def _network() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 8))


def _gradients(module: nn.Module) -> list[Tensor | None]:
    return [parameter.grad for parameter in module.parameters()]


@case
def outputs_survive_chained_calls(b: Context) -> None:
    def block(x: Tensor) -> Tensor:
        return x.flip(0) + x.sin()

    first, second = b.compile(block), b.compile(lambda x: x.cos() * 2)
    b.agree(
        lambda x: (y := first(x), z := second(y), first(z)),
        lambda x: (y := block(x), z := y.cos() * 2, block(z)),
        lambda: (b.rand(8),),
    )


@case
def input_layouts(b: Context) -> None:
    def f(args: list[Tensor]) -> list[Tensor]:
        return [args[0] * 2 + args[0].sum(0)]

    recorded = b.keep(npugraphify(f, options=b.options))
    for make in (
        lambda: b.rand(3, 3),
        lambda: b.rand(3, 3).t(),
        lambda: b.rand(3).expand(3, 3),
        lambda: b.rand(40)[int(torch.randint(1, 9, ())) :][:9].view(3, 3),
        lambda: b.rand(3, 6)[:, ::2],
        lambda: b.rand(5).unfold(0, 3, 1),
        lambda: b.rand(),
    ):
        b.agree(lambda x: recorded([x]), lambda x: f([x]), lambda make=make: (make(),))  # type: ignore[misc]


@case
def written_inputs(b: Context) -> None:
    def f(x: Tensor) -> Tensor:
        return x.mul_(2).sin()

    compiled = b.compile(f)
    b.agree(lambda x: compiled(x[:, ::2]), lambda x: f(x[:, ::2]), lambda: (b.rand(4, 6),))


@case
def overlapping_inputs(b: Context) -> None:
    def f(x: Tensor, y: Tensor) -> Tensor:
        x.add_(1)
        return y * 2

    captured = b.capture(f, b.rand(4), b.rand(4))
    for start in (0, 2, 4, 1):
        b.agree(
            lambda x, at=start: captured(x[:4], x[at : at + 4]),
            lambda x, at=start: f(x[:4], x[at : at + 4]),
            lambda: (b.rand(8),),
        )
    b.agree(captured, f, lambda: (b.rand(4), b.rand(4)))


@case
def outputs_that_share_memory(b: Context) -> None:
    def f(x: Tensor) -> tuple[Tensor, ...]:
        y = x * 2
        return y, y[1], y, x[1:].t(), x, y.sum().expand(2), x.view(torch.int32)

    def written(function: Any) -> Any:
        return lambda x: (out := function(x), out[1].zero_(), out[3].add_(1))

    b.agree(written(b.capture(f, b.rand(3, 4))), written(f), lambda: (b.rand(3, 4),))


@case
def parameters_updated_moved_and_replaced(b: Context) -> None:
    layer, x = nn.Linear(4, 4).to(b.device), b.rand(2, 4)
    with torch.no_grad():
        functions = [b.compile(layer), b.capture(layer, x)]
        for change in (
            lambda: layer.weight.mul_(2),
            lambda: setattr(layer.weight, "data", b.rand(4, 4)),
            lambda: setattr(layer, "weight", nn.Parameter(b.rand(4, 4))),
            lambda: setattr(layer.weight, "data", b.rand(4, 4).t()),
            lambda: None,
        ):
            same([function(x) for function in functions * 2], [layer(x)] * 4)
            change()
    b.expect(maybe=("moving_parameter",))


@case
def buffers_change_once_a_call(b: Context) -> None:
    ours, eager = b.with_copy(nn.BatchNorm1d(3))
    with torch.no_grad():
        for function in (b.compile(ours), b.capture(ours, b.rand(8, 3))):
            b.agree(function, eager, lambda: (b.rand(8, 3),))
            same(ours.state_dict(), eager.state_dict())


@case
def random_numbers(b: Context) -> None:
    def f(x: Tensor) -> Tensor:
        return nn.functional.dropout(x, 0.5) + torch.rand_like(x)

    def draws(function: Any) -> list[Tensor]:
        torch.manual_seed(3)
        return [*(function(x) for _ in range(CALLS)), torch.rand(4, device=b.device)]

    compiled, x = b.compile(f), b.rand(64)
    first, again, once_more = draws(compiled), draws(compiled), draws(compiled)
    require(not torch.equal(again[1], again[2]), "two replays drew the same numbers")
    same(again, once_more)
    same(first[0], draws(f)[0])
    if b.device.type == "cpu":
        same([first, again], [draws(f)] * 2)


@case
def training_with_accumulation(b: Context) -> None:
    ours, eager = b.with_copy(_network())
    batches = [b.rand(4, 8) for _ in range(6)]
    for function, module in ((b.compile(ours), ours), (eager, eager)):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for i, batch in enumerate(batches):
            function(batch).square().mean().backward()
            if i % 2:
                optimizer.step()
                optimizer.zero_grad()
    same(ours.state_dict(), eager.state_dict())
    counts = {graph.kind: graph.recordings for graph in report().graphs}
    require(counts == {"forward": 1, "backward": 1}, f"recordings: {counts}")


@case
def forwards_before_one_backward(b: Context) -> None:
    ours, eager = b.with_copy(_network())
    batches = [b.rand(4, 8) for _ in range(CALLS)]
    for function in (b.compile(ours), eager):
        loss = torch.stack([function(function(batch)).sin().sum() for batch in batches[:2]]).sum()
        loss.backward(retain_graph=True)
        loss.backward()
    same(_gradients(ours), _gradients(eager))


@case
def training_with_dropout(b: Context) -> None:
    """The output is linear in `v`, so its gradient shows whether both passes dropped the same."""

    def f(x: Tensor, v: Tensor) -> Tensor:
        y = nn.functional.scaled_dot_product_attention(x, x * 2, v, dropout_p=0.3)
        return nn.functional.dropout(y, 0.3)

    compiled, x, weights = b.compile(f), b.rand(2, 2, 16, 16), b.rand(2, 2, 16, 16)
    v, totals = b.rand(2, 2, 16, 16, grad=True), set()
    for _ in range(CALLS):
        total = (compiled(x, v) * weights).sum()
        (gradient,) = torch.autograd.grad(total, v)
        torch.testing.assert_close((gradient * v).sum(), total, rtol=1e-2, atol=1e-2)
        totals.add(total.item())
    require(len(totals) == CALLS, "two steps dropped the same elements")


@case
def whole_training_step(b: Context) -> None:
    def train(model: nn.Module, wrap: Callable[..., Any]) -> Any:
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20)

        def step(x: Tensor) -> Tensor:
            optimizer.zero_grad()
            loss: Tensor = model(x).sin().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            return loss.detach()

        run, losses = wrap(step), []
        for x in batches:
            losses.append(run(x))
            scheduler.step()
        return losses, model.state_dict(), optimizer.state_dict()["state"]

    batches = [b.rand(4, 8) for _ in range(CALLS + 1)]
    ours, eager = b.with_copy(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)))
    recorded = train(ours, lambda step: b.keep(capture_step(step, batches[0], options=b.options)))
    same(recorded, train(eager, lambda step: step))


@case
def freed_recordings(b: Context) -> None:
    def products(args: list[Tensor]) -> list[Tensor]:
        return [args[0] @ args[1], (args[1].t() @ args[0].t()).sin()]

    # Long thin products are split, with their partial sums in a workspace.
    x, y = b.rand(8, 2**14) / 16, b.rand(2**14, 8) / 16
    kept = b.keep(npugraphify(products, options=b.options))
    for _ in range(CALLS):
        same(kept([x, y]), products([x, y]))
        npugraphify(products, options=b.options)([x, y])
        gc.collect()
        if b.device.type != "cpu":
            torch.get_device_module(b.device).empty_cache()


@case
def decoding_with_a_cache(b: Context) -> None:
    def step(x: Tensor, at: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        keys.index_copy_(0, at, x.sin())
        values[at] = x.cos()
        return (x @ keys.t()).softmax(-1) @ values

    def decode(function: Any, x: Tensor, *cache: Tensor) -> list[Tensor]:
        return [x := function(x, at, *cache) for at in torch.arange(6).to(b.device).split(1)]

    b.agree(
        partial(decode, b.compile(step)),
        partial(decode, step),
        lambda: (b.rand(1, 8), b.rand(6, 8), b.rand(6, 8)),
    )


@case
def one_recording_a_shape(b: Context) -> None:
    def f(x: Tensor, n: int) -> tuple[Tensor, int]:
        return x[:n].cos() / x.shape[0], x.shape[0] + n

    compiled = b.compile(f, dynamic=True)
    for rows, n in ((5, 2), (7, 2), (7, 3), (5, 2)):
        b.agree(compiled, f, lambda rows=rows, n=n: (b.rand(rows, 4), n))  # type: ignore[misc]
    require(report().recordings == 3, f"three shapes gave {report().recordings} recordings")


@case
def the_cap_holds(b: Context) -> None:
    functions = [
        b.keep(npugraphify(lambda a: [a[0] + 1], options=b.options | {"max_recordings": 3}))
        for _ in range(2)
    ]
    for size in [*range(1, 6)] * 3:
        x = b.rand(size)
        same([function([x])[0] for function in functions], [x + 1] * 2)
    counts = report().recordings, report().replays
    require(counts == (3, 6), f"recordings and replays: {counts}")
    b.expect("cap")


@case
def recording_around_a_host_sync(b: Context) -> None:
    def f(x: Tensor) -> Tensor:
        y = x.sin()
        return (y.cos() + y.argmax().item()).exp()

    b.agree(b.compile(f), f, lambda: (b.rand(6),))
    require(report().recordings == 2, f"expected one recording on each side:\n{report()}")
    b.expect("host_sync")


@case
def recording_around_a_data_dependent_shape(b: Context) -> None:
    def f(x: Tensor) -> Tensor:
        y = x.sin()
        return y.cos() * (y[y > 0] * 2).sum()

    for function in (b.compile(f), b.capture(f, b.rand(16))):
        b.agree(function, f, lambda: (b.rand(16),))
    b.expect("data_dependent_shape")


@case
def cpu_tensors_in_a_device_graph(b: Context) -> None:
    def f(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return (x * scale + shift.sin().to(x.device)).cos()

    b.agree(b.compile(f, cpu_scalars=True), f, lambda: (b.rand(4), torch.rand(()), torch.rand(4)))
    if b.device.type != "cpu":
        b.expect("cpu_node")


@case
def threads(b: Context) -> None:
    model = _network().to(b.device).requires_grad_(False)
    batches = [b.rand(4, 8) for _ in range(64)]
    captured = b.capture(model, batches[0])
    with ThreadPoolExecutor(4) as pool:
        same(list(pool.map(captured, batches)), [model(batch) for batch in batches])
    require(report().recordings == 1, f"four threads made {report().recordings} recordings")


@case
def inference_mode_and_back(b: Context) -> None:
    captured, x = b.capture(lambda x: x.cos() * 2, b.rand(4)), b.rand(4)
    for inside in (True, False, True, False):
        with torch.inference_mode(inside):
            y = captured(x.clone())
        same(y, x.cos() * 2)
        require(y.is_inference() == inside, "the result is of the wrong mode")


@case
def zero_copy_outputs_last_a_step(b: Context) -> None:
    compiled = b.compile(lambda x: x.flip(0) * 2, copy_outputs=False)
    for _ in range(CALLS):
        mark_step_begin()
        xs = [b.rand(8), b.rand(8)]
        same([compiled(x) for x in xs], [x.flip(0) * 2 for x in xs])


@case
def attention(b: Context) -> None:
    ours, eager = b.with_copy(nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True))
    compiled, weights = b.compile(ours), b.rand(2, 5, 16)
    for _ in range(CALLS):
        x = b.rand(2, 5, 16)
        for function in (compiled, eager):
            (function(x) * weights).sum().backward()
    same(_gradients(ours), _gradients(eager))
    # Fused attention may keep its random seed on the host.
    b.expect(maybe=("host_sync", "cpu_scalar", "cpu_node"))
