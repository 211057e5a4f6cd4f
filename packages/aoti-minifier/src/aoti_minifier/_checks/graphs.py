"""Stands between Dynamo and any backend, and checks some calls of each graph that it compiles."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo import exc

from .._case.failure import Kind
from .._case.watching import ACCURACY, Fault, Place, Spot
from .._torch import harness
from .._torch.accelerator import missing_code_generator
from .._torch.control_flow import AS_PYTHON, rewritten, with_bodies
from .._torch.eager import flat_inputs
from .._torch.training import (
    FlatProgram,
    Step,
    current_modes,
    keeping_modes,
    with_weights_as_inputs,
)
from .._torch.values import hint
from . import cases, places
from .compare import Comparison, Difference, RandomError, error_difference, undisturbed
from .fixed_draws import FixedDraws
from .schedule import Schedule
from .session import Savers, Session

_PLAIN_INPUTS = torch.Tensor, torch.nn.Parameter, int, float, bool, torch.SymInt, torch.SymFloat
# What a second run of the graph would do a second time.
_EFFECTS = re.compile(r"c10d|distributed|higher_order\.print|_print|call_hook|call_backward")


def is_torchs_own(file: str) -> bool:
    """Torch compiles `cond`, `flex_attention` and the like to run them in eager mode."""
    return bool(re.search(r"/torch/(_higher_order_ops|nn/attention)/", file))


def is_eager_call(output: Any) -> bool:
    own = is_torchs_own(output.root_tx.f_code.co_filename)
    return own and not cases.Backend(output.compiler_fn).is_inductor


def compile_graph(
    session: Session, original: Any, output: Any, module: fx.GraphModule, inputs: Sequence[Any]
) -> Any:
    """In place of `OutputGraph.call_user_compiler`."""
    place = places.frame_place(output.root_tx.f_code, output.root_tx.f_locals)
    if output.export or is_eager_call(output):
        return original(output, module, inputs)
    compile_it, fullgraph = partial(original, output), bool(output.root_tx.one_graph)
    return checked(session, compile_it, output.compiler_fn, module, inputs, place, fullgraph)


def checked(
    session: Session,
    compile_it: Callable[..., Any],
    compiler: Any,
    module: fx.GraphModule,
    inputs: Sequence[Any],
    place: Place,
    fullgraph: bool,
) -> Callable[..., Any]:
    try:
        graph = WatchedGraph(session, module, cases.Backend(compiler), place, inputs, fullgraph)
    except Exception as error:
        session.gap(place, error)
        return compile_it(module, inputs)  # type: ignore[no-any-return]
    graph.compile(partial(compile_it, module, inputs), list(map(hint, inputs)))
    return graph.call


class WatchedGraph:
    def __init__(
        self,
        session: Session,
        module: fx.GraphModule,
        backend: cases.Backend,
        place: Place,
        inputs: Sequence[Any],
        fullgraph: bool,
    ) -> None:
        self.session, self.backend = session, backend
        self.module = rewritten(module, {})  # a backend may change the graph that it is given
        self.held = _lift_parameters(self.module)
        # Without the hook that tells of the program's backward, there is none to wait for.
        self.had_backward = session.run is None or torch._dynamo.config.compiled_autograd
        self.root, self.place = place, places.graph_place(self.module, place)
        self.entry, self.number = session.add(self.place, backend.name)
        nodes = self.module.graph.find_nodes(op="placeholder")
        self.comparison = Comparison(
            rewritten(self.module, AS_PYTHON), _missing, [*map(_name, nodes)]
        )
        self.dynamic = [i for i, node in enumerate(nodes) if _has_symbolic_size(node)]
        self.schedule, self.fullgraph = Schedule(), fullgraph
        self.twin: _Twin | None = None
        self.checking = not (reason := _why_not_repeatable(self.module, inputs))
        if reason:
            session.gap(self.place, reason)

    def spot(self) -> Spot:
        return Spot(self.place, self.number, self.entry.calls)

    def compile(self, compile_it: Callable[[], Any], inputs: Sequence[Any]) -> None:
        try:
            marked = self.session.in_compiled_code(self.spot())
            with self._before_crash(inputs), marked, self.session.pausing():
                self.comparison.compiled = compile_it()
        except (exc.RestartAnalysis, exc.SkipFrame, exc.Unsupported):  # Dynamo steers itself so
            self.session.log.graphs.remove(self.entry)
            raise
        except Exception as error:
            self._failed(error, "compile", inputs)
            raise

    def call(self, *inputs: Any) -> Any:
        session, entry = self.session, self.entry
        if session.paused:
            return self.comparison.compiled(*inputs)
        session.count_call(entry.calls)
        entry.calls += 1
        due = self.schedule.is_due(entry.calls, tuple(inputs[i].shape for i in self.dynamic))
        due = due and self.checking and (session.options.level == ACCURACY or entry.calls == 1)
        if torch._C._current_graph_task_id() != -1:  # a checkpoint runs its forward again
            if due and (check := self._check_for_later(inputs, counts=True)):
                session.after_backward.append(check)
            return self.comparison.compiled(*inputs)
        if not (due or session.options.diagnosing):
            return self._call(inputs)
        with self._before_crash(inputs):
            if due:
                self._check(inputs, self.spot())
            waits = due and self.checking and not self.had_backward and _trains(inputs)
            check = self._check_for_later(inputs, counts=False) if waits else None
            with session.in_compiled_code(self.spot()):
                outputs = self._call(inputs)
        if check:
            self._await_backward(outputs, check)
        return outputs

    def _call(self, inputs: Sequence[Any]) -> Any:
        try:
            return self.comparison.compiled(*inputs)
        except Exception as error:
            self._failed(error, "run", inputs)
            raise

    def _check_for_later(self, inputs: Sequence[Any], counts: bool) -> Callable[[], None] | None:
        """A check with gradients, of the inputs and in the modes as they are now."""
        try:
            with undisturbed():
                copies, modes, spot = Step(inputs).inputs, current_modes(), self.spot()
        except Exception as error:
            self.session.gap(self.place, error)
            return None

        def check() -> None:
            self.had_backward = True
            with keeping_modes():
                modes()
                self._check(copies, spot, counts=counts)

        return check

    def _await_backward(self, outputs: Any, check: Callable[[], None]) -> None:
        """The first backward compiles, for `retain_graph` or not, so it must be the program's."""
        pending, spot = [check], self.spot()

        def starts(gradients: object) -> None:
            self.session.after_backward += pending
            self.session.mark(spot)
            pending.clear()

        for node in {getattr(output, "grad_fn", None) for output in outputs} - {None}:
            node.register_prehook(starts)  # type: ignore[union-attr]

    def _check(self, inputs: Sequence[Any], spot: Spot, *, counts: bool = True) -> None:
        if not self.checking:
            return
        try:
            with self.session.pausing(), undisturbed():
                found, savers = self._compare([*inputs, *self.held], spot)
                self.entry.checked += counts and self.session.options.level == ACCURACY
                if found:
                    self.checking = False
                    self.session.report(self._fault(found.kind, found.message, spot), savers)
        except RandomError:
            self.checking = False
            self.session.gap(self.place, "it draws random numbers that cannot be fixed")
        except Exception as error:
            self.session.gap(self.place, error)
        self.session.flush()

    def _compare(self, inputs: Sequence[Any], spot: Spot) -> tuple[Difference | None, Savers]:
        options, entry, comparison = self.session.options, self.entry, self.comparison
        accuracy, found = options.level == ACCURACY, None
        backward = self.had_backward
        # More calls would change the program's weights, or which of its calls are recorded.
        twin_only = self.backend.replays or bool(self.held)
        if not twin_only:
            try:
                marked = partial(self.session.in_compiled_code, spot)
                found = comparison.run(inputs, marked, backward=backward, accuracy=accuracy)
            except RandomError:
                entry.random = True
        savers, timed = self._savers(inputs, found), (comparison, inputs)
        if accuracy and not found and (entry.random or twin_only):
            self.twin = self.twin or _Twin(self, inputs)
            comparison = self.twin.comparison
            found, savers, given = self.twin.run(inputs, twin_only, backward)
            entry.random |= self.twin.draws.changed
            timed = (comparison, given) if twin_only else timed
        first_gradients = comparison.gradients and not entry.gradients
        entry.gradients, entry.rounding = comparison.gradients, comparison.rounding
        runs = not found or found.kind == "accuracy"
        if options.diagnosing and runs and (first_gradients or not entry.timing):
            entry.timing = timed[0].timing(timed[1], backward)
        return found, savers

    def _failed(self, error: Exception, stage: str, inputs: Sequence[Any]) -> None:
        """Report an error of the compiler or of compiled code, unless eager mode has one too."""
        if not self.checking and stage != "compile":
            return
        if self.backend.is_inductor and (missing := missing_code_generator(inputs)):
            self.session.gap(self.place, missing)
            return
        try:
            with self.session.pausing(), undisturbed():
                found, given = error_difference(error, stage), [*inputs, *self.held]
                if self.checking:
                    Step(given).forward(self.comparison.eager)
                fault = self._fault(found.kind, found.message, self.spot())
                self.session.report(fault, self._savers(given, found) if self.checking else ())
        except Exception as other:
            self.session.gap(f"{self.place}, which fails without the compiler too", other)

    def _before_crash(self, inputs: Sequence[Any]) -> Any:
        fault = partial(self._fault, "crash", "the process dies", self.spot())
        savers = self._savers([*inputs, *self.held], None) if self.checking else ()
        return self.session.before_crash(fault, self.spot(), savers)

    def _fault(self, kind: Kind, message: str, spot: Spot) -> Fault:
        return Fault(
            spot=spot,
            kind=kind,
            message=message,
            compiler=self.backend.name,
            fullgraph=self.fullgraph,
            root=self.root,
            stacks=places.stacks(self.module),
        )

    def _savers(self, inputs: Sequence[Any], found: Difference | None) -> Savers:
        def forward(folder: Any) -> None:
            with undisturbed():
                cases.save_forward(cases.on_tensors(self.module, inputs), self.backend, folder)

        def joint(folder: Any) -> None:
            with undisturbed():
                cases.save_joint(self.comparison.eager, inputs, self.backend, folder)

        return _in_order(forward, joint, inputs, found, cases.has_custom_backward(self.module))


class _Twin:
    """The graph compiled once more by the same backend, with fixed draws if it is random."""

    def __init__(self, graph: WatchedGraph, inputs: Sequence[Any]) -> None:
        self.backend = graph.backend
        tensors = cases.on_tensors(graph.module, inputs)
        program = with_weights_as_inputs(cases.exported(tensors))
        self.constants = flat_inputs(program)[: -len(flat_inputs(tensors)) or None]
        self.draws = FixedDraws(program)
        twin = self._program(inputs)
        compiled = harness.compile_jit(twin, {}, self.backend.function, lambda stage: None)
        given = zip(graph.comparison.names, inputs, strict=True)
        names = ["a constant"] * len(self.constants) + [n for n, x in given if torch.is_tensor(x)]
        self.comparison = Comparison(rewritten(twin.graph_module, AS_PYTHON), compiled, names)

    def _program(self, inputs: Sequence[Any]) -> FlatProgram:
        given = self.draws.inputs([*self.constants, *filter(torch.is_tensor, inputs)])
        return FlatProgram(self.draws.module, (tuple(given), {}))

    def run(
        self, inputs: Sequence[Any], alone: bool, backward: bool
    ) -> tuple[Difference | None, Savers, list[Any]]:
        """Also returns its own inputs. It is `alone` if the program's graph has not just run."""
        program, replays = self._program(inputs), self.backend.replays
        given = flat_inputs(program)
        found = self.comparison.run(given, nullcontext, backward=backward)
        if replays and not found:  # a first call only records
            found = self.comparison.run(given, nullcontext, backward=backward)
        if found and found.kind != "accuracy" and not alone:
            raise RuntimeError(f"its twin with fixed draws fails: {found.message}")
        forward = partial(cases.save_forward, program, self.backend)
        joint = partial(cases.save_joint, self.comparison.eager, given, self.backend)
        return found, _in_order(forward, joint, given, found, custom_backward=False), given


def _in_order(
    forward: Any, joint: Any, inputs: Sequence[Any], found: Difference | None, custom_backward: bool
) -> Savers:
    """Only the joint graph holds a custom backward. Only the other goes through AOTAutograd's."""
    if not _trains(inputs):
        return [("inference", forward), ("inference", joint)]
    kind = "backward" if found and found.in_backward else "forward"
    savers = [(kind, forward), (kind, joint)]
    return savers[::-1] if custom_backward else savers


def _trains(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)


def _lift_parameters(module: fx.GraphModule) -> list[torch.Tensor]:
    """An optimizer's graph holds its parameters and state. Make those its last inputs."""
    held, graph = [], module.graph
    if next(module.parameters(), None) is not None:
        for node in graph.find_nodes(op="get_attr"):
            if torch.is_tensor(value := operator.attrgetter(node.target)(module)):
                with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
                    lifted = graph.placeholder(f"{node.name}_held")
                lifted.meta = dict(node.meta)
                node.replace_all_uses_with(lifted)
                graph.erase_node(node)
                delattr(module, node.target)
                held.append(value)
        module.recompile()
    return held


def _missing(*inputs: Any) -> Any:
    raise RuntimeError("the graph is not compiled yet")


def _name(placeholder: fx.Node) -> str:
    """As the user would write it: `self.gate.weight`."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    name = source.name if source else placeholder.name
    name = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", name)
    return re.sub(r"\b[LG]\['(\w+)'\]", r"\1", name)


def _has_symbolic_size(placeholder: fx.Node) -> bool:
    example = placeholder.meta.get("example_value")
    return isinstance(example, torch.Tensor) and any(type(n) is not int for n in example.shape)


def _why_not_repeatable(module: fx.GraphModule, inputs: Sequence[Any]) -> str:
    if other := next((type(x) for x in inputs if type(x) not in _PLAIN_INPUTS), None):
        return f"an input of type {other.__name__} cannot be copied"
    for inner in with_bodies(module):
        for node in inner.graph.nodes:
            target = f"{getattr(node.target, '__module__', '')} {node.target}"
            if node.op == "call_function" and _EFFECTS.search(target):
                return f"{node.name} has effects outside the graph, so it cannot run twice"
    return ""
