"""Runs a function's forward and backward, and traces both into one graph for the judge."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from .eager import Slot, by_slot, flat_inputs, is_dense
from .judge import Mismatch, Verdict, wrong_aliasing

SURPLUS_BYTES = 2**24


@dataclass
class FlatProgram:
    """A graph that takes all its tensors as inputs. It can stand in for an exported program."""

    graph_module: fx.GraphModule
    example_inputs: tuple[tuple[Any, ...], dict[str, Any]]

    @property
    def graph(self) -> fx.Graph:
        return self.graph_module.graph

    def module(self, check_guards: bool = False) -> fx.GraphModule:
        return self.graph_module


def with_weights_as_inputs(program: ExportedProgram) -> FlatProgram:
    state, given = {**program.state_dict, **program.constants}, iter(flat_inputs(program))
    specs = program.graph_signature.input_specs
    inputs = tuple(state[spec.target] if spec.target else next(given) for spec in specs)
    return FlatProgram(program.graph_module, (inputs, {}))


class Step:
    """One call on copies of some inputs, with a backward if an output needs one."""

    def __init__(self, inputs: Sequence[Any], cotangents: dict[int, Any] | None = None) -> None:
        """Without `cotangents`, the run draws them. They are keyed by the place of the result."""
        tensors = {id(x): x for x in inputs if isinstance(x, torch.Tensor)}
        # A deep copy keeps strides, offsets and shared memory.
        copies = copy.deepcopy(_without_surplus({key: x.detach() for key, x in tensors.items()}))
        self.inputs = [copies.get(id(x), x) for x in inputs]
        self.cotangents = cotangents
        self.outputs: list[Any] = []
        self.gradients: dict[int, torch.Tensor] = {}
        self._leaves: dict[int, torch.Tensor] = {}
        for index, x in enumerate(inputs):
            if tensors.pop(id(x), None) is not None and x.requires_grad:
                own = self.inputs[index]
                # A function may write to an input only if that is no leaf.
                stays_leaf = x.is_leaf or 0 in x.stride() or torch.is_inference_mode_enabled()
                self._leaves[index] = (own if stays_leaf else own.clone()).requires_grad_()
                if not stays_leaf:
                    with torch.enable_grad():
                        own.copy_(self._leaves[index])

    def run(self, function: Callable[..., Any]) -> Step:
        return self.forward(function).backward()

    def forward(self, function: Callable[..., Any]) -> Step:
        before = [getattr(x, "grad_fn", None) for x in self.inputs]
        with keeping_modes():
            self.outputs = pytree.tree_leaves(function(*self.inputs))
        self._written = [getattr(x, "grad_fn", None) is not b for x, b in zip(self.inputs, before)]  # noqa: B905
        return self

    def backward(self) -> Step:
        results = dict(enumerate([*self.outputs, *self.inputs]))
        if self.cotangents is None:
            wanted = [getattr(x, "grad_fn", None) is not None for x in self.outputs] + self._written
            self.cotangents = {i: _cotangent(i, x) for i, x in results.items() if wanted[i]}
        if not (self.cotangents and self._leaves):
            return self
        # A result that is missing or has another shape is reported as such, not as an error.
        usable = {
            i: cotangent
            for i, cotangent in self.cotangents.items()
            if getattr(results.get(i), "requires_grad", False)
            and results[i].shape == cotangent.shape
        }
        leaves = list(self._leaves.values())
        found: Sequence[Any] = [None] * len(leaves)
        if usable:
            with without_autocast():
                roots, seeds = [results[i] for i in usable], [c.clone() for c in usable.values()]
                found = torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
        for (index, leaf), gradient in zip(self._leaves.items(), found, strict=True):
            self.gradients[index] = torch.zeros_like(leaf) if gradient is None else gradient
        return self

    def results(self) -> dict[Slot, Any]:
        """As the joint program gives them: gradients follow outputs, cotangents follow inputs."""
        inputs = [*self.inputs, *(self.cotangents or {}).values()]
        return by_slot(0, [*self.outputs, *self.gradients.values()], inputs)

    def wrong_aliasing(self, eager: Step, graph: fx.Graph) -> list[Mismatch]:
        ours, theirs = (by_slot(0, step.outputs, step.inputs) for step in (self, eager))
        return wrong_aliasing(ours, theirs, graph)

    def named(self, verdict: Verdict) -> Verdict:
        """The verdict on `results`, with gradients called so."""
        sources = dict(enumerate(self.gradients, len(self.outputs)))

        def rename(mismatch: Mismatch) -> Mismatch:
            if mismatch.role == "output" and mismatch.index in sources:
                return replace(mismatch, role="gradient", index=sources[mismatch.index])
            return mismatch

        return Verdict([*map(rename, verdict.wrong)], [*map(rename, verdict.unsure)])


def _without_surplus(tensors: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    """A batch may be a view of a whole dataset, of which it needs no copy."""
    dense = {key: x for key, x in tensors.items() if is_dense(x) and x.numel()}
    users = Counter(x.untyped_storage().data_ptr() for x in dense.values())
    for key, x in dense.items():
        storage = x.untyped_storage()
        if users[storage.data_ptr()] == 1 and storage.nbytes() > 2 * x.nbytes + SURPLUS_BYTES:
            offset = x.storage_offset() % 64  # only its alignment matters
            span = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
            covered = x.as_strided((offset + span,), (1,), x.storage_offset() - offset)
            tensors[key] = covered.clone().as_strided(x.shape, x.stride(), offset).detach()
    return tensors


def _cotangent(seed: int, result: torch.Tensor) -> torch.Tensor:
    dtype = torch.complex64 if result.is_complex() else torch.float32
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(result.shape, generator=generator, dtype=dtype, device="cpu").to(result)


def joint_program(
    function: Callable[..., Any], inputs: Sequence[Any], eager: Step, decompositions: Any = None
) -> FlatProgram:
    """Every operator that eager mode runs in the step, with autocast's casts written out."""
    step = Step(inputs, eager.cotangents)
    cotangents = list((eager.cotangents or {}).values())

    def both(*tensors: Any) -> list[Any]:
        return [*step.run(function).outputs, *step.gradients.values()]

    # Python's branches on tensors are fixed as they go for these inputs.
    trace = make_fx(both, decompositions, _error_on_data_dependent_ops=False)
    module = trace(*step.inputs, *cotangents)
    module.graph.set_codegen(fx.graph.CodeGen())
    module.recompile()
    plain = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
    return FlatProgram(module, ((*plain, *cotangents), {}))


def autocast_devices() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    devices = ["cpu", *([accelerator.type] if accelerator else [])]
    return [device for device in devices if torch.amp.is_autocast_available(device)]


def current_modes() -> Callable[[], None]:
    """A function that sets grad mode and autocast to what they are now."""
    grad, devices = torch.is_grad_enabled(), autocast_devices()
    autocast = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices]

    def restore() -> None:
        torch.set_grad_enabled(grad)
        for device, enabled, dtype in autocast:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)

    return restore


@contextmanager
def keeping_modes() -> Iterator[None]:
    """A graph that ends at a graph break, or in an error, may leave these switched."""
    functorch = torch._C._functorch
    autograd: Any = torch._C._autograd
    with ExitStack() as stack:
        depth = functorch.get_dynamic_layer_stack_depth()
        stack.callback(functorch.pop_dynamic_layer_stack_and_undo_to_depth, depth)
        if autograd._saved_tensors_hooks_is_enabled():
            stack.callback(autograd._saved_tensors_hooks_enable)
        stack.callback(current_modes())
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


@contextmanager
def without_autocast() -> Iterator[None]:
    with keeping_modes():
        for device in autocast_devices():
            torch.set_autocast_enabled(device, False)
        yield
