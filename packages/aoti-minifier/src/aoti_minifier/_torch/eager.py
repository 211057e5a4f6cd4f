"""Runs an exported program in eager mode: as it is, or in float64 as a reference."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch.utils import _pytree as pytree

from .accelerator import generator_states
from .control_flow import AS_PYTHON

CALLS_BODIES = (
    *("cond", "while_loop"),
    *("wrap_with_autocast", "wrap_with_set_grad_enabled", "invoke_subgraph"),
)


class Program(Protocol):
    """What eager mode and the judge need of an exported program."""

    @property
    def example_inputs(self) -> Any: ...

    @property
    def graph(self) -> torch.fx.Graph: ...

    def module(self, check_guards: bool = ...) -> Any: ...


@dataclass(frozen=True)
class Slot:
    """Where a result is: an output, an input or its gradient, of the first call or the second."""

    role: str
    index: int | None  # None stands for the outputs as a whole
    call: int

    @property
    def name(self) -> str:
        if self.index is None:
            return "outputs"
        role = "the gradient of input" if self.role == "gradient" else self.role
        return f"{role} {self.index}" + (" of the second call" if self.call else "")


@dataclass
class Eager:
    """One eager run of a program: as it is, or in float64, or in float64 with coarse rounding."""

    program: Program
    precise: bool = False
    grid: float | None = None
    garbage: int = 0  # what uninitialised memory holds
    calls: int = 1
    uninitialised: bool = False
    results: dict[Slot, Any] = field(default_factory=dict)
    _state: dict[int, Any] = field(default_factory=dict)
    _random: dict[int, Any] = field(default_factory=dict)

    def run(self, module: torch.fx.GraphModule) -> Eager:
        """Call the module, and once more if that changed its buffers."""
        call = 0
        while call < self.calls:
            inputs = [self.widen(x) for x in flat_inputs(self.program, copied=True)]
            outputs = EagerInterpreter(module, self).run(*inputs, enable_io_processing=False)
            if any(tensor._version != version for tensor, version in self._state.values()):
                self.calls = 2
            outputs = pytree.tree_leaves(outputs)
            if call + 1 < self.calls:
                outputs = [self.snapshot(x) for x in outputs]
            self.results |= by_slot(call, outputs, inputs)
            call += 1
        self._state.clear()
        return self

    def snapshot(self, output: Any) -> Any:
        kept = snapshot(output)
        if self.is_random(output):
            self.mark_random(kept)
        return kept

    def state(self, tensor: torch.Tensor) -> torch.Tensor:
        """This run's own copy of a buffer, or of a parameter that the program writes to."""
        if id(tensor) not in self._state:
            own = self.widen(copy.deepcopy(tensor.detach()))
            self._state[id(tensor)] = own, own._version
        return self._state[id(tensor)][0]  # type: ignore[no-any-return]

    def widen(self, value: Any) -> Any:
        if not self.precise:
            return value
        if isinstance(value, torch.dtype):
            return torch.float64 if value.is_floating_point else value
        if is_float(value) and value.dtype != torch.float64:
            return self.rounded(value, value.dtype)
        return value

    def rounded(self, value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """`value` in float64, a little less precise than `dtype` holds it. Whole numbers stay."""
        wide = value.to(torch.float64, copy=True)
        if self.grid is None:
            return wide
        step = torch.finfo(dtype).eps * (8 if dtype.itemsize >= 4 else 2)
        last_bit = int(step * 2**52)
        # In pieces, since the temporaries of a whole embedding table would take gigabytes.
        for piece in wide.as_strided((wide.numel(),), (1,)).split(2**16):
            bits = (piece * self.grid).view(torch.int64).add_(last_bit // 2).bitwise_and_(-last_bit)
            coarse = bits.view(torch.float64).div_(self.grid)
            piece.copy_(coarse.where(piece.frac().abs_() > 0, piece))
        return wide

    def mark_random(self, value: Any) -> None:
        for leaf in pytree.tree_leaves(value):
            if is_dense(leaf):
                storage = leaf.untyped_storage()
                self._random[storage._cdata] = storage

    def is_random(self, value: Any) -> bool:
        return is_dense(value) and value.untyped_storage()._cdata in self._random


class EagerInterpreter(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule, eager: Eager) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.eager = eager
        self.random_scalars: set[torch.fx.Node] = set()
        self.drew: set[torch.fx.Node] = set()  # the nodes that drew random numbers

    def run_node(self, node: torch.fx.Node) -> Any:
        eager = self.eager
        if node.op == "get_attr":
            value = super().run_node(node)
            return eager.state(value) if is_state(node, value) else value
        if node.op != "call_function":
            return super().run_node(node)

        name = getattr(node.target, "__name__", "")
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        operands = pytree.tree_leaves((args, kwargs))
        if eager.precise:
            if name.startswith("_assert_tensor_metadata"):
                return None
            if name == "view.dtype":
                raise NotImplementedError("the bits of a float64 are not those of the original")
            # Weights are widened for one operator at a time, to save memory.
            args, kwargs = pytree.tree_map(eager.widen, (args, kwargs))
        if name in CALLS_BODIES:
            args = tuple(self.body(arg) for arg in args)

        seeds = generator_states()
        target: Any = AS_PYTHON[name] if name == "invoke_subgraph" else node.target
        result = target(*args, **kwargs)
        if name not in CALLS_BODIES and seeds != generator_states():
            self.drew.add(node)
        if re.match(r"(new_)?empty(_like|_strided|_permuted)?\.", name):
            eager.uninitialised = True
            result.untyped_storage().fill_(eager.garbage)
        if eager.precise:
            result = self.narrowed(node.meta.get("val"), result, pytree.tree_leaves((args, kwargs)))
        tainted = any(map(eager.is_random, operands)) and name not in CALLS_BODIES[2:]
        if node in self.drew or tainted or self.random_scalars.intersection(node.all_input_nodes):
            eager.mark_random(result)
            if isinstance(result, int | float):
                self.random_scalars.add(node)
        return result

    def body(self, arg: Any) -> Any:
        if not isinstance(arg, torch.fx.GraphModule):
            return arg
        return lambda *operands: EagerInterpreter(arg, self.eager).run(*operands)

    def narrowed(self, example: Any, result: Any, operands: Sequence[Any]) -> Any:
        if type(result) is tuple and isinstance(example, tuple) and len(example) == len(result):
            return tuple(map(self.narrowed, example, result, [operands] * len(result)))
        if not (is_float(result) and is_float(example)):
            return result
        if result.dtype != torch.float64:
            return self.eager.widen(result)
        memory = {x.untyped_storage()._cdata for x in operands if is_dense(x)}
        if self.eager.grid is None or result.untyped_storage()._cdata in memory:
            return result
        return result.copy_(self.eager.rounded(result, example.dtype))  # type: ignore[union-attr]


def is_state(node: torch.fx.Node, value: Any) -> bool:
    """Whether a call may change this attribute. Batch norm does not declare that it does."""
    return is_dense(value) and (not isinstance(value, torch.nn.Parameter) or _is_written(node))


def _is_written(node: torch.fx.Node) -> bool:
    for user in node.users:
        schema = getattr(user.target, "_schema", None)
        if schema is None:  # a body, or an item of a list of views
            if user.op == "call_function":
                return True
        elif schema.is_mutable or (getattr(user.target, "is_view", False) and _is_written(user)):
            return True
    return False


def snapshot(output: Any) -> Any:
    """An output may be a buffer, which the next call changes."""
    return output.clone() if isinstance(output, torch.Tensor) else output


def is_dense(value: Any) -> bool:
    plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return plain and value.layout == torch.strided


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def by_slot(call: int, outputs: Sequence[Any], inputs: Sequence[Any]) -> dict[Slot, Any]:
    results = {Slot("output", i, call): x for i, x in enumerate(outputs)}
    return results | {Slot("input", i, call): x for i, x in enumerate(inputs) if is_dense(x)}


def flat_inputs(program: Program, *, copied: bool = False) -> list[Any]:
    leaves = pytree.tree_leaves(program.example_inputs)
    if not copied:
        return leaves
    # A deep copy keeps strides, offsets and shared memory.
    return copy.deepcopy([x.detach() if isinstance(x, torch.Tensor) else x for x in leaves])
