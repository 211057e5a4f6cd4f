"""`capture_step` leaves behind what the same steps leave in eager."""

import copy
import inspect
from collections import UserDict
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from npugraph_backend import CaptureError, SkipWarning, capture_step, report, reset

pytestmark = pytest.mark.filterwarnings("error::npugraph_backend.SkipWarning")


class Job:
    """A model, its optimizer, and the usual step."""

    def __init__(self, make_optimizer=optim.Adam, layers=tuple, device="cpu", dtype=None):
        torch.manual_seed(0)
        layers = nn.Linear(5, 19), *layers(), nn.Tanh(), nn.Linear(19, 3)
        self.model = nn.Sequential(*layers).to(device, dtype)
        self.optimizer = make_optimizer(self.model.parameters())
        self.to = {"device": device, "dtype": dtype}

    def loss(self, x, y):
        return F.mse_loss(self.model(x), y)

    def step(self, x, y):
        self.optimizer.zero_grad()
        loss = self.loss(x, y)
        loss.backward()
        self.optimizer.step()
        return loss

    def batch(self, rows=4):
        return torch.randn(rows, 5).to(**self.to), torch.randn(rows, 3).to(**self.to)

    def between(self, i):
        pass

    def state(self):
        gradients = [param.grad for param in self.model.parameters()]
        return self.model.state_dict(), gradients, self.optimizer.state_dict()["state"]


def train(job, step, rows):
    seen = []
    for i, count in enumerate(rows):
        seen.append(copy.deepcopy((plain(step(*job.batch(count))), job.state())))
        job.between(i)
    return seen


def plain(value):
    return value.detach() if isinstance(value, torch.Tensor) else value


def check(make_job, rows=(4,) * 5, options=None, tolerance=1e-5):
    """Compare after each step. Returns the report."""
    eager = make_job()
    expected = train(eager, eager.step, rows)
    job = make_job()
    with torch.random.fork_rng([]):
        example = job.batch(rows[0])
    before = copy.deepcopy(job.state())
    captured = capture_step(job.step, *example, options=options)
    assert_close(job.state(), before, rtol=0, atol=0)
    assert_close(train(job, captured, rows), expected, rtol=tolerance * 10, atol=tolerance)
    return report()


OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1),
    "sgd-nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": partial(optim.Adam, lr=0.01),
    "adamw-foreach": partial(optim.AdamW, lr=0.01, foreach=True, amsgrad=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_driver(target, name):
    found = check(partial(Job, OPTIMIZERS[name], device=target.device), options=target.options)
    assert found.recordings == 1 and found.replays >= 3


SHARED = {
    "lr": st.sampled_from([0.0, 0.01, 0.1]),
    "weight_decay": st.sampled_from([0, 0.1]),
    "maximize": st.booleans(),
}
ADAM = {"amsgrad": st.booleans(), "betas": st.sampled_from([(0.9, 0.999), (0.0, 0.5)])}
SGD = {"momentum": st.sampled_from([0, 0.9]), "dampening": st.sampled_from([0, 0.3])}


@settings(max_examples=25)
@given(
    st.tuples(st.sampled_from([optim.Adam, optim.AdamW]), st.fixed_dictionaries(SHARED | ADAM))
    | st.tuples(st.just(optim.SGD), st.fixed_dictionaries(SHARED | SGD)),
    st.sampled_from([{}, {"foreach": True}, {"fused": True}]),
    st.sampled_from([torch.float32, torch.float32, torch.float64]),
)
def test_each_setting_of_the_optimizers(chosen, form, dtype):
    reset()
    kind, named = chosen
    assert check(partial(Job, partial(kind, **named, **form), dtype=dtype)).replays >= 3


class Scheduled(Job):
    def __init__(self, make_optimizer, make_scheduler, **more):
        super().__init__(make_optimizer, **more)
        self.scheduler = make_scheduler(self.optimizer)

    def between(self, i):
        self.scheduler.step()


ONE_CYCLE = partial(optim.lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=20)


@pytest.mark.parametrize("name", ["adam", "sgd-nesterov"])
def test_a_scheduler_needs_no_new_recording(target, name):
    job = partial(Scheduled, OPTIMIZERS[name], ONE_CYCLE, device=target.device)
    found = check(job, (4,) * 12, target.options)
    assert (found.recordings, found.replays) == (1, 10)


def test_a_learning_rate_in_a_tensor_and_groups():
    def make(params):
        first, *rest = params
        groups = [{"params": [first], "weight_decay": 0.5}, {"params": rest, "lr": 0.03}]
        return optim.AdamW(groups, lr=torch.tensor(0.01))

    decay = partial(optim.lr_scheduler.ExponentialLR, gamma=0.5)
    assert check(partial(Scheduled, make, decay)).recordings == 1


def test_a_step_that_reads_its_learning_rate_is_traced_again():
    class Reads(Scheduled):
        def loss(self, x, y):
            return super().loss(x, y) * self.optimizer.param_groups[0]["lr"]

    check(partial(Reads, OPTIMIZERS["sgd"], partial(optim.lr_scheduler.StepLR, step_size=2)))


def test_dropout_batch_norm_and_evaluation_between_steps(target):
    class Evaluated(Job):
        def between(self, i):
            with torch.no_grad():
                self.model.eval()(self.batch()[0])
            self.model.train(i != 3)

    def layers():
        return nn.BatchNorm1d(19), nn.Dropout(0.3 * (target.device.type == "cpu"))

    job = partial(Evaluated, OPTIMIZERS["sgd-nesterov"], layers, target.device)
    assert check(job, (4,) * 7, target.options).replays == 4


class Clipped(Job):
    def step(self, x, y):
        self.model.zero_grad()
        self.loss(x, y).backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 0.3)
        nn.utils.clip_grad_value_(self.model.parameters(), 0.02)
        self.optimizer.step()
        return norm


class Autocast(Job):
    def loss(self, x, y):
        with torch.autocast("cpu"):
            return super().loss(x, y)


class ClearsLast(Job):
    def step(self, x, y):
        self.loss(x, y).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


class KeepsZeros(Job):
    def step(self, x, y):
        self.optimizer.zero_grad(set_to_none=False)
        self.loss(x, y).backward()
        self.optimizer.step()


class TwoBackwards(Job):
    def step(self, x, y):
        self.optimizer.zero_grad()
        for part in zip(x.chunk(2), y.chunk(2), strict=True):
            self.loss(*part).backward()
        self.optimizer.step()


class Accumulates(Job):
    """Only the forward and the backward are captured."""

    def step(self, x, y):
        self.loss(x, y).backward()

    def between(self, i):
        if i % 3 == 2:
            self.optimizer.step()
            self.optimizer.zero_grad()


class Closure(Job):
    def step(self, x, y):
        def closure():
            self.optimizer.zero_grad()
            (loss := self.loss(x, y)).backward()
            return loss

        return self.optimizer.step(closure)


class Recomputes(Job):
    def loss(self, x, y):
        return F.mse_loss(checkpoint(self.model, x, use_reentrant=False), y)


class Reversed(torch.autograd.Function):
    factor = -1.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * Reversed.factor


class CustomBackward(Job):
    def loss(self, x, y):
        return F.mse_loss(Reversed.apply(self.model(x)), y)

    def between(self, i):
        Reversed.factor = 0.5 if i == 3 else -1.0


class Penalty(Job):
    def loss(self, x, y):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.model(x).sum(), x, create_graph=True)
        return super().loss(x, y) + slope.square().mean()


class Recurrent(Job):
    def __init__(self):
        super().__init__(layers=lambda: [nn.LSTM(19, 19), nn.GRU(19, 3)])

    def loss(self, x, y):
        for layer in self.model[:3]:
            x = layer(x)[0] if isinstance(layer, nn.RNNBase) else layer(x)
        return F.mse_loss(x, y)


class Frozen(Job):
    def between(self, i):
        self.model[0].requires_grad_(i not in (2, 3))


class Resumed(Job):
    def between(self, i):
        if i == 1:
            self.saved = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))
        if i == 3:
            self.model.load_state_dict(self.saved[0])
            self.optimizer.load_state_dict(self.saved[1])


class MixedWithEager(Job):
    def between(self, i):
        self.step(*self.batch())


class ActorCritic(Job):
    """Two optimizers, one backward through both models, and a target that follows slowly."""

    def __init__(self, **more):
        super().__init__(**more)
        self.critic = nn.Sequential(nn.Linear(8, 7), nn.ELU(), nn.Linear(7, 1)).to(**self.to)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.critic_optimizer = optim.SGD(self.critic.parameters(), 0.1, momentum=0.5)

    def step(self, x, action):
        with torch.no_grad():
            wanted = 1 + 0.9 * self.target(torch.cat([x, self.model(x)], 1))
        self.critic_optimizer.zero_grad()
        F.smooth_l1_loss(self.critic(torch.cat([x, action], 1)), wanted).backward()
        self.critic_optimizer.step()
        self.optimizer.zero_grad()
        policy = torch.distributions.Normal(self.model(x), torch.ones_like(action))
        value = self.critic(torch.cat([x, policy.mean], 1))
        (-value.mean() - policy.log_prob(action).mean()).backward()
        self.optimizer.step()
        for new, old in zip(self.critic.parameters(), self.target.parameters(), strict=True):
            old.data.copy_(0.1 * new.data + 0.9 * old.data)
        return {"value": value.mean().detach()}

    def state(self):
        gradients = [param.grad for param in self.critic.parameters()]
        return super().state(), self.critic.state_dict(), self.target.state_dict(), gradients


@pytest.mark.parametrize(
    "job",
    [
        *(Autocast, TwoBackwards, Closure, Recomputes, CustomBackward, Penalty),
        *(Recurrent, Frozen, MixedWithEager),
    ],
)
def test_forms_of_a_step(job):
    assert check(job, (4,) * 7).replays >= 3


@pytest.mark.parametrize(
    "job", [Clipped, ClearsLast, KeepsZeros, Accumulates, Resumed, ActorCritic]
)
def test_forms_of_a_step_on_each_driver(target, job):
    assert check(partial(job, device=target.device), (4,) * 8, target.options).replays >= 3


@pytest.mark.parametrize(("dynamic", "graphs"), [(False, 2), (True, 1)])
def test_a_smaller_last_batch(dynamic, graphs):
    found = check(Job, (4, 4, 4, 3) * 2, {"dynamic": dynamic})
    assert (found.recordings, found.replays) == (2, 5)
    assert sum(graph.replays > 0 for graph in found.graphs) == graphs


def test_a_loss_and_a_gradient_that_are_kept_stay(target):
    job = Job(OPTIMIZERS["sgd"], device=target.device)
    step = capture_step(job.step, *job.batch(), options=target.options)
    kept = [(step(*job.batch()), job.model[0].weight.grad) for _ in range(3)]
    copies = copy.deepcopy(kept)
    step(*job.batch())
    assert_close(kept, copies, rtol=0, atol=0)


class Lion(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if not (state := self.state[param]):
                    state["average"] = torch.zeros_like(param)
                param.sub_(state["average"].lerp(param.grad, 0.1).sign(), alpha=group["lr"])
                state["average"].lerp_(param.grad, 0.01)


@pytest.mark.parametrize("kind", [Lion, optim.RMSprop])
def test_other_optimizers_are_traced_once_they_have_their_state(kind):
    def stepped():
        job = Job(kind)
        job.step(*job.batch())
        return job

    job = Job(kind)
    with pytest.raises(CaptureError, match="once first"):
        capture_step(job.step, *job.batch())
    assert not job.optimizer.state
    assert check(stepped).replays == 4


def test_item_is_reported_with_its_line():
    class Logs(Job):
        def step(self, x, y):
            return super().step(x, y).item()

    line = inspect.getsourcelines(Logs.step)[1] + 1
    with pytest.warns(SkipWarning, match="on the host"):
        found = check(Logs)
    assert found.replays == 3 and (found.skips[0].file, found.skips[0].line) == (__file__, line)


def with_hook(job):
    job.model[0].weight.register_hook(lambda gradient: gradient * 2)
    return job.step


def with_hook_on_the_accumulator(job):
    job.node = torch.autograd.graph.get_gradient_edge(job.model[0].weight).node
    job.node.register_hook(lambda *_: None)
    return job.step


def with_branch(job):
    return lambda x, y: job.step(x, y) if job.loss(x, y).isfinite() else None


def with_scheduler(job):
    scheduler = optim.lr_scheduler.StepLR(job.optimizer, 1)
    return lambda x, y: (job.step(x, y), scheduler.step())


def with_checkpointed_dropout(job):
    job.loss = lambda x, y: checkpoint(F.dropout, job.model(x), use_reentrant=False).sum()
    return job.step


def with_log(job):
    losses = []
    return lambda x, y: losses.append(job.step(x, y).detach())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (with_hook, "gradient hook"),
        (with_hook_on_the_accumulator, "gradient hook"),
        (with_branch, r"depends on a tensor's values at .*test_step.py:\d+"),
        (with_scheduler, "scheduler between the steps"),
        (with_checkpointed_dropout, "checkpointing or dropout"),
        (with_log, "'losses'"),
    ],
)
def test_what_a_replay_would_miss_is_refused_and_nothing_changes(make, message):
    job = Job()
    job.step(*job.batch())
    step, before = make(job), copy.deepcopy(job.state())
    with pytest.raises(CaptureError, match=message):
        capture_step(step, *job.batch())
    assert_close(job.state(), before, rtol=0, atol=0)
    assert job.optimizer.param_groups[0]["lr"] == 0.001


def test_a_hook_that_comes_later_is_noticed():
    job = Job(OPTIMIZERS["sgd"])
    step = capture_step(job.step, *job.batch())
    step(*job.batch()), step(*job.batch())
    with_hook(job)
    with pytest.raises(CaptureError, match="gradient hook"):
        step(*job.batch())
    with pytest.raises(CaptureError, match="as a plain dict"):
        step(UserDict(), None)
    with pytest.raises(CaptureError, match="requires a gradient"):
        step(*(tensor.requires_grad_() for tensor in job.batch()))


class Doubled(nn.Sequential):
    def forward(self, x):
        return self[0](x) * 2


def test_ddp_is_refused_and_works_with_the_backend():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        job = Job()
        job.model = nn.parallel.DistributedDataParallel(Doubled(job.model))
        with pytest.raises(CaptureError, match="DistributedDataParallel"):
            capture_step(job.step, *job.batch())
        exchanges, model = [], job.model
        model.register_comm_hook(
            None, lambda _, bucket: exchanges.append(1) or allreduce_hook(None, bucket)
        )
        job.model = torch.compile(model, backend="npugraph")
        for _ in range(3):
            job.step(*job.batch())
        assert len(exchanges) == 3 and report().replays == 4
    finally:
        torch.distributed.destroy_process_group()
