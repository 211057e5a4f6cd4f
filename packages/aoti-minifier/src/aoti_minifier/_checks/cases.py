"""From a graph of Dynamo's, with the inputs of a call, to a saved case."""

from __future__ import annotations

import functools
import io
import operator
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from msgspec.structs import replace
from torch import fx
from torch._dynamo.eval_frame import innermost_backend
from torch._guards import compile_context, tracing
from torch.export import ExportedProgram

from .._case.case import Case, Setup
from .._case.formats import Saved
from .._errors import InputError
from .._input.imports import is_importable_script, with_imports
from .._input.settings import Expression, inductor_variables, with_settings
from .._output.folder import write_case
from .._torch import from_fx, loading, settings
from .._torch.accelerator import started_devices
from .._torch.control_flow import AS_PYTHON, rewritten
from .._torch.eager import flat_inputs
from .._torch.harness import traced_inputs
from .._torch.training import FlatProgram, Step, joint_program, keeping_modes, without_autocast
from .._torch.values import Store, hint

_EXPORTABLE = {
    "tag_activation_checkpoint": AS_PYTHON["tag_activation_checkpoint"],
    "autograd_function_apply": lambda *args, **options: _forward_alone(*args),
}


def _forward_alone(forward: fx.GraphModule, backward: Any, *operands: Any) -> Any:
    """Export keeps no custom backward, so autograd derives one."""
    own = rewritten(forward, {})
    for node in own.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
        own.graph.erase_node(node)
    own.recompile()
    return own(*operands)[0]


def has_custom_backward(module: fx.GraphModule) -> bool:
    return "autograd_function_apply" in module.code


class Backend:
    """The backend that a graph was given to, with the settings in force while it compiled."""

    def __init__(self, compiler: Any) -> None:
        owner = getattr(compiler, "__self__", None)  # DDP splits a graph for the real backend
        self.function: Any = innermost_backend(getattr(owner, "backend_compile_fn", compiler))
        self.is_inductor = isinstance(self.function, torch._TorchCompileInductorWrapper)
        self.name: str = getattr(self.function, "compiler_name", None) or getattr(
            self.function, "__name__", type(self.function).__name__
        )
        self._settings = settings.in_force() | (self.function.config if self.is_inductor else {})
        recorded = self._settings.get("triton.cudagraphs") and started_devices()
        self.replays = bool(recorded or re.search("npugraph|cudagraph", self.name))
        self._statements = settings.autograd_statements()

    def setup(self) -> Setup:
        statements = (*settings.global_statements(), *self._statements)
        setup = Setup(self.name, environment=inductor_variables(), statements=statements)
        setup = replace(setup, threads=torch.get_num_threads())
        for key, value in self._settings.items():
            try:
                setup = with_settings(setup, {key: value})
            except InputError:  # such as a pass that the script itself defines
                setup = with_settings(setup, {key: Expression(_by_value(value))})
        if self.is_inductor:
            return setup
        function = getattr(self.function, "compiler_fn", self.function)
        options = getattr(self.function, "kwargs", {})
        module = getattr(function, "__module__", "") or ""
        known = self.name in torch.compiler.list_backends(exclude_tags=())
        if known and not options and module.startswith("torch."):
            return setup
        if not options and (found := _global_name(function)):
            return replace(with_imports(setup, found[:1]), backend=".".join(found))
        if module and module != "__main__":
            setup = with_imports(setup, [module])
        return replace(setup, backend=_by_value(functools.partial(function, **options)))


def _global_name(value: object) -> tuple[str, str] | None:
    """A module and its attribute, by which a repro gets a backend as it is after a fix.

    A backend that a factory has made does not know its own name. `sys.modules` has the module
    that defines it before those that import it.
    """
    for module_name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        if module_name != "__main__" and getattr(names.get("__spec__"), "name", "") == module_name:
            for name, own in list(names.items()):
                if own is value and name.isidentifier():
                    return module_name, name
    return None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """A backend's tables hold operators, which cannot pickle themselves."""
        if isinstance(value, torch._ops._OpNamespace):
            name = value.name
        elif isinstance(value, torch._ops.HigherOrderOperator):
            name = f"higher_order.{value.name()}"
        elif isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            name = str(value)
        else:
            return super().reducer_override(value)
        return operator.attrgetter(f"ops.{name}"), (torch,)


def _by_value(value: object) -> str:
    _Pickler(buffer := io.BytesIO()).dump(value)
    return f"pickle.loads({buffer.getvalue()!r})"


def on_tensors(module: fx.GraphModule, inputs: Sequence[Any]) -> FlatProgram:
    """Dynamo also passes sizes as inputs. This graph reads them from its tensors instead."""
    own = rewritten(module, _EXPORTABLE)
    graph, tensors = own.graph, []
    sizes: dict[str, tuple[fx.Node, int]] = {}
    placeholders = list(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node, value in placeholders:
        node.meta["val"] = node.meta.get("example_value", node.meta.get("val"))
        node.target = node.name = re.sub(
            r"^l_|(?<=_)(modules|parameters|buffers)_|_$", "", node.name
        )
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            shape = getattr(node.meta["val"], "shape", ())
            sizes |= {str(size): (node, dim) for dim, size in enumerate(shape)}
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for node, value in placeholders:
            if not isinstance(value, torch.Tensor):
                source = sizes.get(str(node.meta["val"]))
                given = graph.call_method("size", source) if source else hint(value)
                for user in list(node.users):
                    swap = functools.partial(
                        lambda old, new, x: new if x is old else x, node, given
                    )
                    user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), swap)  # type: ignore[assignment]
                graph.erase_node(node)
    own.recompile()
    return FlatProgram(own, (tuple(tensors), {}))


def exported(program: FlatProgram) -> ExportedProgram:
    """It is traced with the sizes that the graph was, and has the inputs of the call."""
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    dynamic = tuple(
        {d: torch.export.Dim.AUTO for d, n in enumerate(x.shape) if isinstance(n, torch.SymInt)}
        if isinstance(x, torch.Tensor)
        else None
        for x in examples
    )
    # One tensor that is given twice would be one input.
    inputs = tuple(Step([x]).inputs[0] for x in flat_inputs(program))
    traced = traced_inputs(FlatProgram(program.graph_module, (inputs, {})))
    with tracing(None), compile_context(None), keeping_modes():
        result = torch.export.export(
            program.graph_module, tuple(traced or inputs), dynamic_shapes=dynamic, strict=False
        )
    result._example_inputs = inputs, {}
    return result


def save_forward(program: FlatProgram, backend: Backend, folder: Path) -> None:
    """With its backward, if it has one."""
    inputs = flat_inputs(program)
    backward = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    _save(exported(program), replace(backend.setup(), backward=backward), folder)


def save_joint(
    eager: fx.GraphModule, inputs: Sequence[Any], backend: Backend, folder: Path
) -> None:
    """The operators that eager mode runs in the forward and the backward, as one forward."""
    joint = joint_program(eager, inputs, Step(inputs).run(eager))
    with torch.no_grad(), without_autocast():
        program = on_tensors(joint.graph_module, flat_inputs(joint))
        _save(exported(program), backend.setup(), folder)


def _save(program: ExportedProgram, setup: Setup, folder: Path) -> None:
    setup = with_imports(setup, modules_to_import(program))
    with tempfile.TemporaryDirectory(prefix="aoti-minifier-") as store:
        values = Store(Path(store), backward=setup.backward)
        graph = from_fx.read_program(program, values, setup.imports)
        write_case(folder, Saved(case=Case(setup, graph)), Path(store))


def modules_to_import(program: ExportedProgram, *, required: bool = True) -> list[str]:
    """Those that define the custom operators. The script is one, if importing it runs nothing."""
    modules = loading.modules_behind(program.graph_module, with_main=True)
    if "__main__" not in modules:
        return modules
    script = Path(getattr(sys.modules["__main__"], "__file__", ""))
    if not is_importable_script(script):
        if not required:
            return [module for module in modules if module != "__main__"]
        raise from_fx.UnsupportedError(
            "it has a custom operator from a script without `if __name__ == '__main__':`"
        )
    return [str(script) if module == "__main__" else module for module in modules]
