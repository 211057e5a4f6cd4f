"""Compiles an exported program, runs it, and judges the result against eager PyTorch.

aoti-minifier copies this file beside every `repro.py`. So it needs only torch, and is one file.
"""

from __future__ import annotations

import copy
import faulthandler
import json
import os
import re
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

# Differences that always count as rounding, relative to an element and to its neighbours.
TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
COARSEST_TOLERANCE = 0.25  # float8
# The grids on which float64 runs are rounded, to see how far rounding can move a result.
GRIDS = (1.0, 1.1892, 1.4142, 1.6818)
NOISE_MARGIN = 3
CALLS_BODIES = ("cond", "while_loop", "wrap_with_autocast", "wrap_with_set_grad_enabled")


@dataclass(frozen=True)
class Slot:
    """Where a result is found: in an output or an input, after the first call or the second."""

    role: str
    index: int | None  # None stands for the outputs as a whole
    call: int

    @property
    def name(self) -> str:
        if self.index is None:
            return "outputs"
        return f"{self.role} {self.index}" + (" of the second call" if self.call else "")


@dataclass(frozen=True)
class Mismatch(Slot):
    """One result that differs from eager's."""

    cause: str  # dtype, shape, nan or values
    message: str

    def __str__(self) -> str:
        return f"{self.name} {self.message}"


@dataclass(frozen=True)
class Report:
    """What went wrong in an attempt."""

    kind: str  # invalid, compile, runtime or accuracy
    stage: str
    message: str
    cause: str
    details: str
    mismatches: Sequence[Mismatch] = ()


@dataclass
class Eager:
    """One eager run of a program: as it is, or in float64, or in float64 with coarse rounding."""

    program: ExportedProgram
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
            outputs = _Interpreter(module, self).run(*inputs, enable_io_processing=False)
            if any(tensor._version != version for tensor, version in self._state.values()):
                self.calls = 2
            outputs = pytree.tree_leaves(outputs)
            if call + 1 < self.calls:
                outputs = [self.snapshot(x) for x in outputs]
            self.results |= _by_slot(call, outputs, inputs)
            call += 1
        self._state.clear()
        return self

    def snapshot(self, output: Any) -> Any:
        kept = _snapshot(output)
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
        if _is_float(value) and value.dtype != torch.float64:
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
            if _is_dense(leaf):
                storage = leaf.untyped_storage()
                self._random[storage._cdata] = storage

    def is_random(self, value: Any) -> bool:
        return _is_dense(value) and value.untyped_storage()._cdata in self._random


class _Interpreter(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule, eager: Eager) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.eager = eager
        self.random_scalars: set[torch.fx.Node] = set()

    def run_node(self, node: torch.fx.Node) -> Any:
        eager = self.eager
        if node.op == "get_attr":
            value = super().run_node(node)
            return eager.state(value) if _is_state(node, value) else value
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

        seeds = _generator_states()
        result = node.target(*args, **kwargs)  # type: ignore[operator]
        drew = name not in CALLS_BODIES and seeds != _generator_states()
        if re.match(r"(new_)?empty(_like|_strided|_permuted)?\.", name):
            eager.uninitialised = True
            result.untyped_storage().fill_(eager.garbage)
        if eager.precise:
            result = self.narrowed(node, result, pytree.tree_leaves((args, kwargs)))
        tainted = any(map(eager.is_random, operands)) and name not in CALLS_BODIES[2:]
        if drew or tainted or self.random_scalars.intersection(node.all_input_nodes):
            eager.mark_random(result)
            if isinstance(result, int | float):
                self.random_scalars.add(node)
        return result

    def body(self, arg: Any) -> Any:
        if not isinstance(arg, torch.fx.GraphModule):
            return arg
        return lambda *operands: _Interpreter(arg, self.eager).run(*operands)

    def narrowed(self, node: torch.fx.Node, result: Any, operands: Sequence[Any]) -> Any:
        example = node.meta.get("val")
        if not (_is_float(result) and _is_float(example)):
            return result
        if result.dtype != torch.float64:
            return self.eager.widen(result)
        memory = {x.untyped_storage()._cdata for x in operands if _is_dense(x)}
        if self.eager.grid is None or result.untyped_storage()._cdata in memory:
            return result
        return result.copy_(self.eager.rounded(result, example.dtype))  # type: ignore[union-attr]


def _is_state(node: torch.fx.Node, value: Any) -> bool:
    """Whether a call may change this attribute. Batch norm does not declare that it does."""
    return _is_dense(value) and (not isinstance(value, torch.nn.Parameter) or _is_written(node))


def _is_written(node: torch.fx.Node) -> bool:
    for user in node.users:
        schema = getattr(user.target, "_schema", None)
        if schema is None:  # a body, or an item of a list of views
            if user.op == "call_function":
                return True
        elif schema.is_mutable or (getattr(user.target, "is_view", False) and _is_written(user)):
            return True
    return False


def _snapshot(output: Any) -> Any:
    """An output may be a buffer, which the next call changes."""
    return output.clone() if isinstance(output, torch.Tensor) else output


def _generator_states() -> list[bytes]:
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states += torch.cuda.get_rng_state_all()
    return [bytes(state[:64].tolist()) for state in states]


def _is_dense(value: Any) -> bool:
    plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return plain and value.layout == torch.strided


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _by_slot(call: int, outputs: Sequence[Any], inputs: Sequence[Any]) -> dict[Slot, Any]:
    results = {Slot("output", i, call): x for i, x in enumerate(outputs)}
    return results | {Slot("input", i, call): x for i, x in enumerate(inputs) if _is_dense(x)}


def flat_inputs(program: ExportedProgram, *, copied: bool = False) -> list[Any]:
    leaves = pytree.tree_leaves(program.example_inputs)
    if not copied:
        return leaves
    # A deep copy keeps strides, offsets and shared memory.
    return copy.deepcopy([x.detach() if isinstance(x, torch.Tensor) else x for x in leaves])


class Judge:
    """Tells wrong results from rounding noise.

    Results close to eager's pass at once. Otherwise float64 is the truth, and a result is wrong
    if it is much further from it than both eager and float64 runs with coarse rounding are.
    """

    def __init__(self, program: ExportedProgram, grids: Sequence[float] = GRIDS) -> None:
        self.program, self.grids = program, grids
        self.module = program.module(check_guards=False)
        self.eager = self._run()
        self._refilled = self._run(garbage=1) if self.eager.uninitialised else self.eager
        self._references: list[Eager] | None = None

    def _run(self, **options: Any) -> Eager:
        torch.manual_seed(0)
        return Eager(self.program, **options).run(self.module)

    def references(self) -> list[Eager]:
        """The float64 run and the rounded ones, or none if the program cannot run in float64."""
        if self._references is None:
            try:
                calls = self.eager.calls
                runs = [self._run(precise=True, grid=g, calls=calls) for g in (None, *self.grids)]
            except Exception:  # any operator may refuse float64
                runs = []
            self._references = runs
        return self._references

    def mismatches(self, results: dict[Slot, Any]) -> Iterator[Mismatch]:
        if results.keys() != self.eager.results.keys():
            yield Mismatch("output", None, 0, "shape", "are not as many as in eager")
            return
        for slot, actual in results.items():
            if difference := self._difference(slot, actual):
                yield Mismatch(slot.role, slot.index, slot.call, *difference)

    def _difference(self, slot: Slot, actual: Any) -> tuple[str, str] | None:
        """The cause and a message, if this result is wrong."""
        expected = self.eager.results[slot]
        if not isinstance(expected, torch.Tensor | int | float):
            return None
        if not isinstance(actual, torch.Tensor | int | float):
            return "dtype", f"is {actual!r}, not a {type(expected).__name__}"
        if isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor):
            if actual.dtype != expected.dtype:
                return "dtype", f"is {actual.dtype}, not {expected.dtype}"
        elif isinstance(expected, float):
            expected, actual = torch.tensor(expected), torch.as_tensor(actual)
        actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
        random = self.eager.is_random(expected)
        if actual.shape != expected.shape and not (random and self._sizes_vary()):
            return "shape", f"has shape {list(actual.shape)}, not {list(expected.shape)}"
        if random:
            has_new_nan = actual.isnan().any() and self._never_nan(slot)
            return ("nan", "holds NaN, which eager does not with any seed") if has_new_nan else None

        tolerance = _tolerance(expected.dtype)
        actual, expected = _comparable(actual), _comparable(expected)
        defined = _same(expected, _comparable(self._refilled.results[slot]))
        wrong = defined & (_excess(actual, expected, tolerance) > 0)
        if wrong.any():
            wrong &= self._beyond_noise(slot, actual, expected, defined, tolerance)
        if not wrong.any():
            return None
        special = wrong & (actual.isfinite() != expected.isfinite())
        distance = (actual.double() - expected.double()).abs().nan_to_num(1.0).clamp(min=1e-300)
        worst = int((distance * (special if special.any() else wrong)).argmax())
        got, wanted = actual[worst].item(), expected[worst].item()
        count = f"{int(wrong.sum())} of {wrong.numel()} elements"
        message = f"differs from eager in {count}, such as {got:.7g} for {wanted:.7g}"
        return "nan" if special.any() else "values", message

    def _sizes_vary(self) -> bool:
        return any("unbacked_bindings" in node.meta for node in self.program.graph.nodes)

    def _never_nan(self, slot: Slot) -> bool:
        runs = (Eager(self.program).run(self.module) for _ in range(16))
        return not any(run.results[slot].isnan().any() for run in runs)

    def _beyond_noise(
        self,
        slot: Slot,
        actual: torch.Tensor,
        expected: torch.Tensor,
        defined: torch.Tensor,
        tolerance: float,
    ) -> torch.Tensor:
        runs = [_comparable(run.results[slot]) for run in self.references()]
        if not runs or any(run.shape != expected.shape for run in runs):
            examples = pytree.tree_leaves([n.meta.get("val") for n in self.program.graph.nodes])
            coarsest = max((_tolerance(x.dtype) for x in examples if _is_float(x)), default=0)
            return _excess(actual, expected, 4 * coarsest if tolerance else 0) > 0

        truth, noisy = runs[0], [expected, *runs[1:]]
        error = _excess(actual, truth, tolerance).where(defined, 0)
        noise = torch.stack([_excess(run, truth, tolerance).where(defined, 0) for run in noisy])
        if not tolerance:
            # Rounding can flip an index or a comparison, but only about as often as it did here.
            flipped = int((noise > 0).sum(1).max())
            return (error > 0) & (int((error > 0).sum()) > NOISE_MARGIN * flipped)
        overflows = noise.isinf().any(0)
        return (error > NOISE_MARGIN * noise.where(~overflows, 0).max()) & ~overflows


def _tolerance(dtype: torch.dtype) -> float:
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0
    return TOLERANCE.get(dtype.to_real(), COARSEST_TOLERANCE)


def _comparable(value: Any) -> torch.Tensor:
    tensor = torch.as_tensor(value).detach().cpu().to_dense().resolve_conj()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if not tensor.is_floating_point():
        return tensor.long().flatten()
    return (tensor if tensor.dtype == torch.float64 else tensor.float()).flatten()


def _same(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _excess(value: torch.Tensor, reference: torch.Tensor, tolerance: float) -> torch.Tensor:
    """By how much each element is outside the tolerance: infinitely, if only one is finite."""
    same = _same(value, reference)
    if not tolerance or same.all():
        return (~same).float()
    size = reference.abs()
    # Zeros and the huge values of attention masks say nothing of the scale of the rest.
    sample = size[:: size.numel() // 10_007 + 1]
    ordinary = sample[(sample > 0) & (sample < 6e4)]
    typical = float(ordinary.median()) if ordinary.numel() else 0.0
    allowed = tolerance * (size + typical) + min(tolerance, 1e-4) * 1e-3
    excess = ((value - reference).abs() - allowed).clamp(min=0)
    return excess.nan_to_num(float("inf"), float("inf")).where(~same, 0)


def compile_aoti(
    program: ExportedProgram, settings: dict[str, Any], folder: str, enter: Callable[[str], None]
) -> Callable[..., Any]:
    path = torch._inductor.aoti_compile_and_package(
        program, package_path=str(Path(folder, "model.pt2")), inductor_configs=dict(settings)
    )
    enter("load")
    compiled: Callable[..., Any] = torch._inductor.aoti_load_package(path)
    return compiled


def compile_inductor(
    program: ExportedProgram, settings: dict[str, Any], folder: str, enter: Callable[[str], None]
) -> Callable[..., Any]:
    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        enter("compile")
        compiled = torch._inductor.compile(graph, inputs, dict(settings))
        enter("run")
        return compiled

    # The judge may yet run the program again, from the state in which it is now.
    own = program.module(check_guards=False)
    copies: dict[int, Any] = {}
    for node in own.graph.find_nodes(op="get_attr"):
        path, _, name = node.target.rpartition(".")
        owner = own.get_submodule(path)
        if _is_state(node, value := getattr(owner, name)):
            setattr(owner, name, copy.deepcopy(value, copies))
    module = torch.compile(own, backend=backend, fullgraph=True)
    names = program.graph_signature.user_inputs
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]

    def call(*args: Any, **kwargs: Any) -> Any:
        enter("compile")
        for value, example in zip(
            pytree.tree_leaves((args, kwargs)), examples[len(examples) - len(names) :], strict=True
        ):
            for dim, size in enumerate(getattr(example, "shape", ())):
                if isinstance(size, torch.SymInt):
                    torch._dynamo.maybe_mark_dynamic(value, dim)
        return module(*args, **kwargs)

    return call


COMPILERS = {"aoti": compile_aoti, "inductor": compile_inductor}


def run_compiled(compiled: Callable[..., Any], program: ExportedProgram, calls: int) -> Any:
    results: dict[Slot, Any] = {}
    structure = pytree.tree_structure(program.example_inputs)
    for call in range(calls):
        inputs = flat_inputs(program, copied=True)
        args, kwargs = pytree.tree_unflatten(inputs, structure)
        outputs = pytree.tree_leaves(compiled(*args, **kwargs))
        if torch.accelerator.is_available():  # device faults show only once the work is awaited
            for device in {x.device for x in inputs + outputs if isinstance(x, torch.Tensor)}:
                if device.type not in ("cpu", "meta"):
                    torch.accelerator.synchronize(device)
        if call + 1 < calls:
            outputs = [_snapshot(x) for x in outputs]
        results |= _by_slot(call, outputs, inputs)
    return results


def attempt(
    export: Callable[[], ExportedProgram],
    settings: dict[str, Any],
    target: str = "aoti",
    on_stage: Callable[[str], None] = lambda stage: None,
    accuracy: bool = True,
    grids: Sequence[float] = GRIDS,
) -> Report | None:
    """Export, compile, run and compare. Returns what went wrong, if anything did."""
    stages = []

    def enter(stage: str) -> None:
        stages.append(stage)
        on_stage(stage)

    try:
        enter("export")
        program = export()
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            enter("eager")
            judge = Judge(program, grids)
            enter("compile")
            compiled = COMPILERS[target](program, settings, folder, enter)
            enter("run")
            results = run_compiled(compiled, program, judge.eager.calls)
            del compiled
    except Exception as error:
        return describe(error, stages[-1])
    enter("compare")
    with torch.no_grad():
        mismatches = list(judge.mismatches(results)) if accuracy else []
    if not mismatches:
        return None
    # A wrong dtype or shape leads to wrong values further on, never the other way round.
    first = min(mismatches, key=lambda m: ("dtype", "shape", "nan", "values").index(m.cause))
    details = "\n".join(map(str, mismatches))
    return Report("accuracy", "compare", str(first), first.cause, details, mismatches)


def describe(error: BaseException, stage: str) -> Report:
    details = _without_warnings("".join(traceback.format_exception(error)))
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    while type(error).__name__ == "LoweringException" and (error.__cause__ or error.__context__):
        error = error.__cause__ or error.__context__ or error
    first_line = next((line for line in str(error).splitlines() if line.strip()), "")
    message = f"{type(error).__name__}: {first_line}"
    frames = traceback.extract_tb(error.__traceback__)
    cause = frames[-1].name if frames else ""
    kind = {"export": "invalid", "eager": "invalid", "compile": "compile"}.get(stage, "runtime")
    if stage == "compile":
        stage = "lowering"
        if hasattr(error, "cmd") and isinstance(output := getattr(error, "output", None), str):
            command = " ".join(error.cmd)
            is_kernel = re.search(r"(kernel|main)\.cpp", command)
            stage = "wrapper" if "wrapper.cpp" in command else "kernel" if is_kernel else "link"
            found = re.search(r"error: (.+)", output)
            cause, message = "C++", found[1] if found else output.strip()[:200]
    return Report(kind, stage, message, cause, details)


def _without_warnings(text: str) -> str:
    """g++'s errors come among hundreds of kilobytes of warnings about torch's headers."""
    place = r"(?:(?:In file included| +) from .*|\S+: In .*|\S+: +required .*)\n"
    quoted = r"(?: *\d* \|.*\n)*"
    warning = rf"^(?:{place})*\S+: warning: .*\n{quoted}(?:(?:{place})*\S+: note: .*\n{quoted})*"
    return re.sub(warning, "", text, flags=re.MULTILINE)


def main(
    export: Callable[[], ExportedProgram],
    settings: dict[str, Any],
    target: str = "aoti",
    limits: dict[str, float] | None = None,
) -> int:
    """Returns 1 while the fault is there, 0 once it is gone, and 2 if eager fails too."""
    watcher = os.environ.get("AOTI_MINIFIER_EVENTS")

    def emit(event: dict[str, Any]) -> None:
        if watcher:
            with Path(watcher).open("a", encoding="utf-8") as events:
                print(json.dumps(event), file=events)

    def on_stage(stage: str) -> None:
        emit({"stage": stage})
        faulthandler.cancel_dump_traceback_later()
        if limits and stage in limits and not watcher:
            faulthandler.dump_traceback_later(limits[stage], exit=True)

    faulthandler.enable()
    report = attempt(export, settings, target, on_stage)
    faulthandler.cancel_dump_traceback_later()
    emit({"result": report and asdict(report)})
    if report is None:
        print("passed: the compiled program agrees with eager")
        return 0
    print(report.details)
    if report.kind == "invalid":
        print(f"cannot test: {report.stage} fails with {report.message}")
        return 2
    print(f"{report.kind} failure ({report.stage}): {report.message}")
    return 1
