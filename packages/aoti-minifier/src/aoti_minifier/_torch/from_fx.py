"""From torch's graphs to the minifier's."""

from __future__ import annotations

import builtins
import keyword
import math
import operator
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from .._case.graph import (
    Arg,
    Body,
    Code,
    Graph,
    Items,
    Node,
    Ref,
    Size,
    Tensor,
    Value,
    leaves,
    uses,
)
from .._common.frames import parse_frames, user_frame
from .eager import flat_inputs
from .harness import traced_inputs
from .values import Store, describe, literal

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "floordiv": "//", "truediv": "/", "mod": "%", "pow": "**",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and_": "&", "or_": "|",
}  # fmt: skip
_ROLES = {
    InputKind.PARAMETER: "parameter",
    InputKind.BUFFER: "buffer",
    InputKind.CONSTANT_TENSOR: "constant",
}
_SIZE_ARGUMENTS = {
    "size", "sizes", "shape", "normalized_shape", "split_size", "split_sizes", "end", "n", "m",
}  # fmt: skip
_RESERVED = {"self", "torch", "math", "operator", "observe", "load", "strided", "inputs", "export"}


class UnsupportedError(Exception):
    """The graph holds something that cannot be written as source."""


class _Reader:
    def __init__(self, store: Store, taken: set[str], other_sizes: bool) -> None:
        self.store = store
        self.values: dict[str, Value] = {}
        self.bodies: dict[fx.GraphModule, Body] = {}
        self.no_grad = False
        self.other_sizes = other_sizes  # the inputs have other sizes than it was traced with
        self.taken = taken | _RESERVED | set(keyword.kwlist) | set(dir(torch.nn.Module()))
        self.taken |= {"float", "complex", "slice", "tuple", "zip"}

    def fresh(self, hint: str) -> str:
        base = re.sub(r"\W", "_", hint).lstrip("_0123456789") or "value"
        name, count = base, 0
        while name in self.taken:
            count += 1
            name = f"{base}_{count}"
        self.taken.add(name)
        return name

    def define(self, hint: str, example: Any) -> Ref:
        name = self.fresh(hint)
        if (value := describe(example)) is not None:
            if self.other_sizes and isinstance(value, Tensor) and value.symbols:
                value = replace(value, traced=value.shape)
            self.values[name] = value
        return Ref(name)

    def tensor(self, hint: str, example: Any, real: torch.Tensor, role: str) -> Ref:
        ref = self.define(hint, real if example is None else example)
        self.values[ref.name] = self.store.put(
            ref.name, real, replace(self.values[ref.name], role=role)
        )
        return ref

    def read(
        self, module: fx.GraphModule, parameters: list[Any], autocast: str = ""
    ) -> tuple[list[Node], Arg]:
        """The nodes of `module` and what it returns, given what its placeholders stand for."""
        env: dict[fx.Node, Any] = dict(
            zip(module.graph.find_nodes(op="placeholder"), parameters, strict=True)
        )
        nodes: list[Node] = []
        for node in module.graph.nodes:
            if node.op == "get_attr":
                value = operator.attrgetter(node.target)(module)
                is_tensor = isinstance(value, torch.Tensor)
                env[node] = self.tensor(node.name, None, value, "constant") if is_tensor else value
            elif node.op == "output":
                return nodes, self.arg(node.args[0], env)
            elif node.op != "placeholder":
                nodes += self.call(node, env, autocast)
        raise UnsupportedError("a graph without an output")

    def call(self, node: fx.Node, env: dict[fx.Node, Any], autocast: str) -> list[Node]:
        name = getattr(node.target, "__name__", "")
        if node.op != "call_function":
            raise UnsupportedError(f"{node.op} {node.target}")
        if name.startswith("_assert_tensor_metadata"):
            return []  # export adds these again
        if node.target is operator.getitem and isinstance(env[node.args[0]], Items):  # type: ignore[index]
            env[node] = env[node.args[0]].items[node.args[1]]  # type: ignore[index]
            return []
        if name in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
            position = 1 if name == "wrap_with_set_grad_enabled" else 4
            if position == 4:
                device, dtype, enabled, _ = node.args[:4]
                inside = autocast or torch.is_autocast_enabled(str(device))
                options = f"dtype={dtype}" if enabled else "enabled=False"
                autocast = f"{device!r}, {options}" if enabled or inside else ""
            outer = self.no_grad
            self.no_grad = outer if position == 4 else self.store.backward and not node.args[0]
            operands = [self.arg(arg, env) for arg in node.args[position + 1 :]]
            inner, env[node] = self.read(env[node.args[position]], operands, autocast)  # type: ignore[index]
            self.no_grad = outer
            return inner

        schema = getattr(node.target, "_schema", None)
        formals = {} if schema is None else dict(enumerate(schema.arguments))
        by_name = {formal.name: formal for formal in formals.values()}
        args = tuple(self.arg(a, env, formals.get(i)) for i, a in enumerate(node.args))
        kwargs = tuple((k, self.arg(a, env, by_name.get(k))) for k, a in node.kwargs.items())
        example = node.meta.get("val")
        unpack = isinstance(example, tuple | list)
        if isinstance(example, tuple | list):
            used = {
                u.args[1]: u.meta.get("val") for u in node.users if u.target is operator.getitem
            }
            whole = len(used) < len(node.users)
            refs = [
                self.define(f"{node.name}_{i}", used.get(i, x)) if whole or i in used else Ref("_")
                for i, x in enumerate(example)
            ]
            env[node], own_name = Items(tuple(refs)), self.fresh(node.name)
        else:
            env[node] = self.define(node.name, example)
            own_name = env[node].name
            refs = [env[node]] if example is not None or node.users else []
        call = _call(node.target)
        if name == "invoke_subgraph":
            call, args = "{0}({rest})", (args[0], *args[2:])
        elif "higher_order" in call:
            call = call.replace("{args}", _tuples(node.args)) if not kwargs else call
        mutates = schema.is_mutable if schema else bool(node.kwargs.get("mutated_arg_indices"))
        names = tuple(ref.name for ref in refs)
        source = source_line(node.meta.get("stack_trace") or "")
        node.meta["minifier_name"] = own_name
        op = op_name(node.target)
        made = Node(own_name, op, call, args, kwargs, names, unpack, mutates, autocast, source)
        return [replace(made, no_grad=self.no_grad)]

    def arg(self, value: Any, env: dict[fx.Node, Any], formal: Any = None) -> Arg:
        if isinstance(value, fx.Node):
            known = env[value]
            if isinstance(known, fx.GraphModule):
                if known not in self.bodies:
                    self.bodies[known] = self.body(value.name, known)
                return self.bodies[known]
            if not isinstance(known, Ref | Code | Items):
                raise UnsupportedError(f"the {type(known).__name__} {value.name}")
            optional = formal is not None and str(formal.type) == "Optional[Tensor]"
            return replace(known, optional=optional) if isinstance(known, Ref) else known
        if isinstance(value, tuple | list):
            return Items(tuple(self.arg(item, env, formal) for item in value))
        if type(value) is int and formal is not None and formal.name in _SIZE_ARGUMENTS:
            return Size(value) if value < 2**62 else Code(repr(value))
        return Code(_constant(value))

    def body(self, hint: str, module: fx.GraphModule) -> Body:
        placeholders = module.graph.find_nodes(op="placeholder")
        parameters = [self.define(node.name, node.meta.get("val")) for node in placeholders]
        nodes, returns = self.read(module, list(parameters))
        return Body(self.fresh(hint), tuple(p.name for p in parameters), tuple(nodes), returns)

    def finish(self, nodes: list[Node], outputs: list[Arg], ranges: dict[Any, Any]) -> Graph:
        # What is computed from weights alone stays a constant when it is cut off, because
        # Inductor folds constants and treats them in other ways than inputs.
        def is_constant(name: str) -> bool:
            value = self.values.get(name)
            return isinstance(value, Tensor) and value.role in ("parameter", "constant")

        for node in nodes:
            if not node.mutates and all(map(is_constant, uses(node))):
                for name in node.results:
                    if isinstance(value := self.values.get(name), Tensor) and not value.symbols:
                        self.values[name] = replace(value, role="constant")
        names = dict.fromkeys(arg.name for arg in leaves(outputs) if isinstance(arg, Ref))
        bounds = {
            str(symbol): (max(int(r.lower), 0), int(r.upper) if r.upper < 2**62 else None)
            for symbol, r in ranges.items()
            if r.lower > -(2**62)
        }
        return Graph(tuple(nodes), tuple(names), self.values, bounds)


def read_program(program: ExportedProgram, store: Store, modules: tuple[str, ...]) -> Graph:
    """The graph of `program`, with its inputs and weights put in `store`."""
    taken = {name.partition(".")[0] for name in modules}
    reader = _Reader(store, taken, other_sizes=traced_inputs(program) is not None)
    state = {**program.state_dict, **program.constants}
    examples = iter(flat_inputs(program))
    parameters: list[Any] = []
    shared: dict[object, Ref] = {}
    signature = program.graph_signature
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, signature.input_specs, strict=True):
        real = next(examples) if spec.kind == InputKind.USER_INPUT else state.get(spec.target or "")
        example = node.meta.get("val")
        if not isinstance(real, torch.Tensor):
            known = spec.kind == InputKind.USER_INPUT
            parameters.append(Code(_constant(real)) if known else real)
            continue
        role = _ROLES.get(spec.kind, "input")
        hint = node.name if role == "input" else "_".join((spec.target or "").split(".")[-2:])
        if not node.users:
            parameters.append(reader.define(hint, example))
            continue
        # Tied weights are stored once.
        key = node if role == "input" else (real.data_ptr(), real.shape, real.stride(), real.dtype)
        if key not in shared:
            shared[key] = reader.tensor(hint, example, real, role)
        parameters.append(shared[key])

    nodes, returned = reader.read(program.graph_module, parameters)
    by_target = {
        key: parameter
        for spec, parameter in zip(signature.input_specs, parameters, strict=True)
        for key in (spec.target, spec.arg.name)
    }
    outputs = []
    for spec, value in zip(signature.output_specs, leaves([returned]), strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            outputs.append(value)
        elif spec.target in by_target:  # a functional graph returns what it would have mutated
            call, args = "torch.ops.aten.copy_.default({args})", (by_target[spec.target], value)
            nodes.append(
                Node(reader.fresh("copy_"), "aten.copy_.default", call, args, mutates=True)
            )
    return reader.finish(nodes, outputs, program.range_constraints)


def label_nodes(program: ExportedProgram, modules: tuple[str, ...]) -> None:
    """Give each node the stack trace that it would have in `repro.py`, where its name shows."""
    with suppress(UnsupportedError):
        read_program(program, Store(Path(), deferred=True), modules)
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            if name := node.meta.get("minifier_name"):
                node.meta["stack_trace"] = (
                    f'File "repro.py", line 1, in forward\n    {name} = ...\n'
                )


def op_name(target: Any) -> str:
    return str(target) if isinstance(target, torch._ops.OperatorBase) else target.__name__


def _call(target: Any) -> str:
    name = target.__name__
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"torch.ops.higher_order.{name}({{args}})"
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        path = "torch.ops"
        for part in str(target).split("."):
            path = f"getattr({path}, {part!r})" if keyword.iskeyword(part) else f"{path}.{part}"
        return path + "({args})"
    if name in _INFIX and target is getattr(operator, name):
        return f"{{0}} {_INFIX[name]} {{1}}"
    for module in (operator, math, torch, builtins):
        if getattr(module, name, None) is target:
            return f"{module.__name__}.{name}({{args}})".removeprefix("builtins.")
    raise UnsupportedError(f"the function {name}")


def _tuples(args: tuple[Any, ...]) -> str:
    """Argument slots for an operator that wants its operands in tuples."""
    slots = (f"tuple({{{i}}})" if isinstance(a, tuple) else f"{{{i}}}" for i, a in enumerate(args))
    return ", ".join(slots)


def _constant(value: Any) -> str:
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if isinstance(value, torch._ops.OpOverload):
        return f"torch.ops.{value}"
    if value is None or isinstance(value, bool | int | float | complex | str):
        return literal(value)
    raise UnsupportedError(f"an argument of type {type(value).__name__}")


def source_line(stack_trace: str) -> str:
    """The user's line in a node's stack trace, as `file.py:12: code`."""
    frame = user_frame(parse_frames(stack_trace))
    if frame is None:
        return ""
    return f"{Path(frame.file).name}:{frame.line}: {frame.code}".removesuffix(": ")
