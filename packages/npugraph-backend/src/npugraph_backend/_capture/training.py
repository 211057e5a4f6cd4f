"""Traces a training step: autograd runs on the fake tensors, and so do the optimizers."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn, optim

from .._report import CaptureError
from .._torch import tracing, training
from . import optimizers
from .fakes import FakeInputs
from .guards import Attribute, Computed, Entry, Guard
from .optimizers import Settings
from .reads import Reads

_BACKWARD = (Tensor.backward, torch.autograd.backward)
_ZERO_GRAD = (optim.Optimizer.zero_grad, nn.Module.zero_grad)
_ZERO_GRAD_CODE = [inspect.unwrap(function).__code__ for function in _ZERO_GRAD]
_GRAD: Any = Tensor.grad
# Gives the tensor that this key has had since its first use. It makes one with the function.
Keep = Callable[[Any, Callable[[], Any]], Any]


@dataclass
class Effects:
    """What a replay does besides running the graph."""

    # Parameters, and the gradients that they had before.
    read: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    assigned: list[Tensor] = field(default_factory=list)  # The graph returns their new gradients.
    cleared: list[Tensor] = field(default_factory=list)
    settings: list[Settings] = field(default_factory=list)
    # Adam counts steps on the host by default. The graph gets each list as one device tensor.
    counts: list[tuple[list[Tensor], Tensor]] = field(default_factory=list)
    lacks_state: bool = False  # An optimizer has yet to take its first step.


class TrainingInputs(FakeInputs):
    def __init__(
        self, real: Sequence[Tensor], fake: Sequence[Tensor], reads: Reads, keep: Keep
    ) -> None:
        super().__init__(real, fake, reads)
        self.effects, self._keep = Effects(), keep
        # By id, for each parameter whose gradient has been touched: it, and the gradient it had.
        self._touched: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._overwritten: set[int] = set()
        self._stepping = ExitStack()
        for hooks in training.GLOBAL_STEP_HOOKS:  # This trace adds its own.
            reads.state.ignore(hooks)

    @contextmanager
    def around_the_call(self) -> Iterator[None]:
        with (
            torch.enable_grad(),
            training.around_backward(self._in_backward, self.reads.paused),
            training.around_optimizer_steps(self._before_step, self._after_step),
            self._stepping,
        ):
            yield

    @contextmanager
    def _in_backward(self) -> Iterator[None]:
        with self, self.reads.following():
            yield

    def fake(self, tensor: Tensor) -> Tensor:
        is_new = not tracing.is_fake(tensor) and id(tensor) not in self.used
        fake = super().fake(tensor)
        if is_new and tensor.requires_grad:
            if not tensor.is_leaf:
                raise CaptureError("it uses a result that was computed with gradients outside it")
            if training.has_gradient_hooks(tensor):
                raise CaptureError("a parameter has a gradient hook, which a replay would not call")
            fake.grad = None
        return fake

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        if getattr(func, "__self__", None) is _GRAD and not tracing.is_fake(
            param := self.real(args[0])
        ):
            if name == "__get__" and not _is_clearing():
                return self._gradient_of(param)
            if id(param) not in self._touched:
                self._touched[id(param)] = param, None
                self._overwritten.add(id(param))
            new = args[1] if name == "__set__" else None
            self.fake(param).grad = None if new is None else self.fake(new)
            return None
        if name in ("requires_grad_", "register_hook", "register_post_accumulate_grad_hook"):
            target = args[0]
            changes = name != "requires_grad_" or target.requires_grad != (*args[1:], True)[0]
            if changes and not tracing.is_fake(target):
                raise CaptureError(f"it calls {name} on a tensor that outlives the step")
        if func in _BACKWARD:
            # Recomputation may reach parameters that the forward has used without gradients.
            for tensor in [one for one in self.used.values() if one.requires_grad]:
                self._gradient_of(tensor)
        if func is torch.lstm:
            with training.without_onednn():
                return super().call(func, args, kwargs)
        return super().call(func, args, kwargs)

    def _gradient_of(self, param: Tensor) -> Tensor | None:
        fake = self.fake(param)
        if id(param) not in self._touched:
            self._touched[id(param)] = param, param.grad
            fake.grad = None if param.grad is None else self.fake(param.grad)
        return fake.grad

    def _before_step(self, optimizer: optim.Optimizer, args: Any, kwargs: Any) -> Any:
        """Do the update here, and hide the gradients, so that `step` itself finds nothing to do."""
        with self.reads.paused(), tracing.without_function_modes():
            if not optimizers.can_replace(optimizer):
                return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        with torch.enable_grad():
            loss = closure() if closure else None
        self._stepping.enter_context(self.reads.paused())
        with torch.no_grad(), tracing.without_function_modes():
            self.reads.state.use(["param_groups", "state", "found_inf", *training.STEP_HOOKS])
            for group in optimizer.param_groups:
                self._update(optimizer, group)
            for param in (param for group in optimizer.param_groups for param in group["params"]):
                fake = self.fake(param)
                self._stepping.callback(_set_gradient, fake, fake.grad)
                fake.grad = None
        return (optimizer,), {"closure": closure and (lambda: loss)}

    def _after_step(self, *_: Any) -> None:
        self._stepping.close()

    def _update(self, optimizer: optim.Optimizer, group: dict[str, Any]) -> None:
        batches = defaultdict(list)
        for param in group["params"]:
            if (gradient := self._gradient_of(param)) is None:
                continue
            if gradient.is_sparse:
                raise CaptureError("it has a sparse gradient")
            if (state := optimizers.state_of(optimizer, group, param)) is None:
                self.effects.lacks_state = True
            else:
                batches[param.device, param.dtype].append([param, gradient, *state])
        for (device, dtype), rows in batches.items():
            key, precise = (id(group), device, dtype), torch.promote_types(dtype, torch.float32)
            settings = self._keep(key, lambda: Settings(group, device, precise))  # noqa: B023
            self.effects.settings.append(settings)
            if settings.is_adam and any(row[4].device != device for row in rows):
                self._count_on_device(key, rows)
            optimizers.update(group, rows, self.fake(settings.tensor), self.fake)

    def _count_on_device(self, key: Any, rows: list[list[Tensor]]) -> None:
        steps, device = [row[4] for row in rows], rows[0][0].device
        counts = self._keep((key, *map(id, steps)), lambda: torch.zeros(len(rows), device=device))
        self.effects.counts.append((steps, counts))
        for row, count in zip(rows, self.fake(counts).unbind(), strict=True):
            row[4] = count

    def more_outputs(self) -> list[Tensor]:
        gradients = []
        for key, (param, old) in self._touched.items():
            new = self.fake(param).grad
            if old is not None:
                self.effects.read.append((param, old))
            if new is None and (old is not None or key in self._overwritten):
                self.effects.cleared.append(param)
            elif new is not None and self.real(new) is not old:
                self.effects.assigned.append(param)
                gradients.append(new)
        return gradients

    def guards(self, inputs: Sequence[Tensor]) -> list[Guard]:
        state, used = self.reads.state, self.used
        old = {id(gradient) for _, gradient in self.effects.read}
        self.used = {key: tensor for key, tensor in used.items() if key not in old}
        guards = super().guards(inputs)
        guards.append(Computed(training.count_global_step_hooks, None, ""))
        for key, tensor in self.used.items():
            names = ["requires_grad", *training.TENSOR_HOOKS * tensor.requires_grad]
            if key in self._touched and key not in self._overwritten and tensor.grad is None:
                names.append("grad")
            guards += [Attribute(tensor, name, name) for name in names]
            hooks = (getattr(tensor, name) for name in training.TENSOR_HOOKS)
            guards += [Computed(one.__len__, None, "") for one in hooks if one is not None]
        # A replay follows these settings, unless the step's own code reads them too.
        groups = {id(settings.group) for settings in self.effects.settings}
        followed = [name for name in optimizers.SCHEDULED if name not in state.strings]
        state.guards = [
            guard
            for guard in state.guards
            if not (
                isinstance(guard, Entry) and id(guard.owner) in groups and guard.key in followed
            )
        ]
        return guards


def _set_gradient(fake: Tensor, gradient: Tensor | None) -> None:
    with tracing.without_function_modes():
        fake.grad = gradient


def _is_clearing() -> bool:
    """Whether `zero_grad` asks, to set the gradient to None. Then the old one does not matter."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return bool(frame and frame.f_code in _ZERO_GRAD_CODE and frame.f_locals["set_to_none"])
