"""Checks one call of a function, with nothing in torch patched."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch
from torch._dynamo.eval_frame import OptimizedModule, innermost_backend

from .._case.records import Record, difference
from .._case.watching import Fault, Log, Spot, Watch
from .._torch import calls
from .._torch.control_flow import AS_PYTHON, rewritten
from .._torch.eager import is_dense
from . import graphs, places
from .compare import undisturbed
from .session import Session


def check_call(given: Any, args: Any, kwargs: Any) -> tuple[Log, int]:
    """The log, and how many calls were compared for Dynamo's tracing. Raises what eager raises."""
    function, backend, options = _uncompiled(given)
    session, place = Session(Watch()), places.callable_place(function)

    # A copy of a function still reaches the same globals and closure.
    reached = (
        calls.surroundings(inspect.unwrap(function), (), {}) if inspect.isfunction(function) else {}
    )
    shared = [
        (x, x.detach().clone()) for x in reached.values() if is_dense(x) and x.is_contiguous()
    ]

    def recorded(compiler: Callable[..., Any] | None) -> tuple[Record, Any]:
        own, own_args, own_kwargs = _copied((function, args, kwargs))
        run = torch.compile(own, backend=compiler, **options) if compiler else own
        calls.seed_all()
        try:
            # What it calls may be compiled too.
            with torch.compiler.set_stance("default" if compiler else "force_eager"):
                return calls.record(own, run, own_args, own_kwargs)
        finally:
            for tensor, before in shared:
                tensor.data.copy_(before)

    def checking(module: Any, inputs: Any) -> Any:
        return graphs.checked(session, backend, backend, module, inputs, place, False)

    # Each call adds entries to the function's cache, under backends that nothing else uses.
    limits = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
    with undisturbed(runs_python=True), torch._dynamo.config.patch(limits):
        eager, result = recorded(None)
        if eager.error:
            raise result
        traced, _ = recorded(lambda module, inputs: rewritten(module, AS_PYTHON).forward)
        message = difference(eager, traced, torch._C._is_any_autocast_enabled())
        skipped = eager.skipped
        if message and difference(eager, recorded(None)[0]):
            skipped = "its results vary in eager mode too"
        if skipped:
            session.gap(f"Dynamo's tracing of {place}", skipped)
        elif message:
            kind: Any = "compile" if traced.error else "accuracy"
            fault = Fault(spot=Spot(place, 0, 1), kind=kind, message=message, compiler="Dynamo")
            session.report(fault)
        if not session.log.faults:
            compiled, result = recorded(checking)
            if compiled.error and not session.log.faults:
                raise result
    return session.log, int(not skipped)


def _uncompiled(given: Any) -> tuple[Any, Any, dict[str, Any]]:
    """The function, its backend, and the other arguments of `torch.compile`."""
    function, wrapper = given, getattr(given, "_compiled_call_impl", None) or given
    if isinstance(given, OptimizedModule):
        function, context = given._orig_mod, given.dynamo_ctx
    elif inspect.isfunction(wrapper) and hasattr(wrapper, "get_compiler_config"):
        # Another decorator may lie around torch.compile's, and have taken over its attributes.
        wrapper = inspect.unwrap(wrapper, stop=lambda f: f.__code__.co_name == "compile_wrapper")
        context = inspect.getclosurevars(wrapper).nonlocals["self"]
        function = wrapper._torchdynamo_orig_callable if wrapper is given else given  # type: ignore[attr-defined]
        if function is given and inspect.isfunction(given):
            function = _without_attributes(given)
    elif callable(given):
        return given, torch._TorchCompileInductorWrapper(None, None, None), {}
    else:
        raise TypeError(f"expected a function or a module, not {given!r:.60}")
    options = {"fullgraph": context.fullgraph, "dynamic": context._dynamic}
    return function, innermost_backend(context.callback), options


def _without_attributes(function: FunctionType) -> FunctionType:
    """With those of the compiled function inside it, Dynamo would skip this one."""
    parts = function.__globals__, function.__name__, function.__defaults__, function.__closure__
    bare = FunctionType(function.__code__, *parts)
    bare.__kwdefaults__, vars(bare)["__wrapped__"] = (
        function.__kwdefaults__,
        inspect.unwrap(function),
    )
    return bare


def _copied(call: Any) -> Any:
    """A deep copy, also of tensors that are no leaves."""
    copies = {}
    for value in calls.surroundings(*call).values():
        if getattr(value, "grad_fn", None) is not None:
            with suppress(RuntimeError):
                copies[id(value)] = value.detach().clone().requires_grad_().clone()
    try:
        own = copy.deepcopy(call, copies)
    except TypeError as error:
        raise TypeError(f"the module and the arguments must allow a deep copy: {error}") from error
    for value in calls.surroundings(*call).values():
        if isinstance(value, torch.nn.Parameter) and value.grad is not None and id(value) in copies:
            copies[id(value)].grad = value.grad.clone()
    return own
