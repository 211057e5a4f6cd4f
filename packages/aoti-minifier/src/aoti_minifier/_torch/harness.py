"""Compiles an exported program, runs it, and reports how it fails."""

from __future__ import annotations

import copy
import faulthandler
import operator
import os
import re
import tempfile
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch._export.utils import _check_input_constraints_for_graph
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from .._case.environment import (
    broken_compiler,
    environment_fault,
    never_release,
    no_room,
    write_event,
)
from .accelerator import missing_code_generator
from .control_flow import AS_PUBLIC_CALLS, AS_PYTHON, rewritten
from .eager import Program, Slot, by_slot, flat_inputs, is_dense, is_state, snapshot
from .isolate import judge_operators
from .judge import GRIDS, Judge, Mismatch, wrong_aliasing
from .training import Step, joint_program, with_weights_as_inputs, without_autocast


@dataclass(frozen=True)
class Report:
    """Why an attempt is no clean pass."""

    # The compiler fails: compile, runtime or accuracy. It could not be tested: invalid or
    # environment. Results differ, but no fault was found: explained or inconclusive.
    kind: str
    stage: str
    message: str
    cause: str = ""
    details: str = ""
    mismatches: Sequence[Mismatch] = ()


# "aoti", or a backend of torch.compile or its name.
Target = str | Callable[..., Any]


def traced_inputs(program: Program) -> list[Any] | None:
    """Zeros of the sizes that the program was traced with, if its inputs have other sizes."""
    inputs = flat_inputs(program)
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    traced = list(inputs)
    for index, example in enumerate(examples[len(examples) - len(inputs) :]):
        if isinstance(example, torch.Tensor) and is_dense(real := inputs[index]):
            shape = [n if isinstance(n, int) else n.node.hint for n in example.shape]
            if None not in shape and shape != list(real.shape):
                traced[index] = real.new_zeros(shape).requires_grad_(real.requires_grad)
    return None if all(map(operator.is_, traced, inputs)) else traced


def compile_aoti(
    program: ExportedProgram, settings: dict[str, Any], folder: str, enter: Callable[[str], None]
) -> Callable[..., Any]:
    if traced := traced_inputs(program):
        structure, program = pytree.tree_structure(program.example_inputs), copy.copy(program)
        program._example_inputs = pytree.tree_unflatten(traced, structure)
    path = torch._inductor.aoti_compile_and_package(
        program, package_path=str(Path(folder, "model.pt2")), inductor_configs=dict(settings)
    )
    enter("load")
    compiled: Callable[..., Any] = torch._inductor.aoti_load_package(path)
    return compiled


def compile_jit(
    program: Program, settings: dict[str, Any], target: Target, enter: Callable[[str], None]
) -> Callable[..., Any]:
    """Compiles with the first call."""

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        enter("compile")
        if target == "inductor":
            compiled = torch._inductor.compile(graph, inputs, dict(settings))
        else:
            with torch._inductor.config.patch(settings):
                compiled = torch._dynamo.lookup_backend(target)(graph, inputs)
        enter("run")
        return compiled

    # The judge may yet run the program again, from the state in which it is now.
    own = rewritten(program.module(check_guards=False), AS_PUBLIC_CALLS)
    copies: dict[int, Any] = {}
    state = []
    for node in own.graph.find_nodes(op="get_attr"):
        path, _, name = node.target.rpartition(".")
        owner = own.get_submodule(path)
        if is_state(node, value := getattr(owner, name)):
            setattr(owner, name, copy.deepcopy(value, copies))
            state.append((getattr(owner, name), value))
    module = torch.compile(own, backend=backend, fullgraph=True)
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]

    def call(*args: Any, **kwargs: Any) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        for value, example in zip(leaves, examples[len(examples) - len(leaves) :], strict=True):
            for dim, size in enumerate(getattr(example, "shape", ())):
                if isinstance(size, torch.SymInt):
                    torch._dynamo.maybe_mark_dynamic(value, dim)
        return module(*args, **kwargs)

    # An error of Dynamo in this graph, which is not the user's code, is no finding.
    enter("trace")
    if traced := traced_inputs(program):
        args, kwargs = pytree.tree_unflatten(traced, pytree.tree_structure(program.example_inputs))
        call(*args, **kwargs)
        for changed, original in state:
            changed.detach().copy_(original)
    return call


COMPILERS = {"aoti": compile_aoti}


def compile_for(
    target: Target,
    program: ExportedProgram,
    settings: dict[str, Any],
    folder: str,
    enter: Callable[[str], None] = lambda stage: None,
) -> Callable[..., Any]:
    if target != "aoti":
        return compile_jit(program, settings, target, enter)
    enter("compile")
    compiled = COMPILERS["aoti"](program, settings, folder, enter)
    enter("run")
    return compiled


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
            outputs = [snapshot(x) for x in outputs]
        results |= by_slot(call, outputs, inputs)
    return results


def attempt(
    export: Callable[[], ExportedProgram],
    settings: dict[str, Any],
    target: Target = "aoti",
    emit: Callable[..., None] = lambda **event: None,
    accuracy: bool = True,
    grids: Sequence[float] = GRIDS,
    isolate: bool = True,
    backward: bool = False,
) -> Report | None:
    """Export, compile, run and compare. Returns None only for a clean pass."""
    stages = []

    def enter(stage: str) -> None:
        stages.append(stage)
        emit(stage=stage)

    with ExitStack() as stack:  # an error is described while the files that filled a disk are there
        try:
            enter("export")
            program = export()
            if target == "aoti" and traced_inputs(program):
                _check_sizes(program)
            if backward:
                return _attempt_step(program, settings, target, enter, accuracy, grids)
            stack.enter_context(torch.no_grad())
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            enter("eager")
            judge = Judge(program, grids)
            compiled = compile_for(target, program, settings, folder, enter)
            results = run_compiled(compiled, program, judge.eager.calls)
            del compiled
            enter("compare")
            return assess(judge, results, settings, target, emit, isolate) if accuracy else None
        except Exception as error:
            if stages[-1] == "compile" and target in ("aoti", "inductor"):
                values = [node.meta.get("val") for node in program.graph.nodes]
                if missing := missing_code_generator(values):
                    return Report("environment", "compile", missing)
            return describe(error, stages[-1])


def _check_sizes(program: ExportedProgram) -> None:
    """A package owes nothing to sizes that its program rules out."""
    inputs = pytree.tree_flatten_with_path(program.example_inputs)[0]
    nodes = program.graph.find_nodes(op="placeholder")[-len(inputs) :]
    _check_input_constraints_for_graph(nodes, inputs, program.range_constraints)


def _attempt_step(
    program: ExportedProgram,
    settings: dict[str, Any],
    target: Target,
    enter: Callable[[str], None],
    accuracy: bool,
    grids: Sequence[float],
) -> Report | None:
    """The same for a forward with its backward."""
    enter("eager")
    flat = with_weights_as_inputs(program)
    inputs, function = flat_inputs(flat), rewritten(flat.graph_module, AS_PYTHON)
    eager = Step(inputs).run(function)
    compiled = Step(inputs, eager.cotangents).run(compile_jit(flat, settings, target, enter))
    enter("compare")
    if not accuracy:
        return None
    joint = joint_program(function, inputs, eager)
    with torch.no_grad(), without_autocast():
        verdict = eager.named(Judge(joint, grids).compare(compiled.results()))
    if wrong := verdict.wrong or compiled.wrong_aliasing(eager, flat.graph):
        return _report("accuracy", wrong)
    if any(mismatch.cause == "random" for mismatch in verdict.unsure):
        return _report("inconclusive", verdict.unsure, "the step draws random numbers")
    reason = "rounding can move them that far; a backward's operators are not tested one by one"
    return _report("explained", verdict.unsure, reason) if verdict.unsure else None


def assess(
    judge: Judge,
    results: dict[Slot, Any],
    settings: dict[str, Any],
    target: Target = "aoti",
    emit: Callable[..., None] = lambda **event: None,
    isolate: bool = True,
) -> Report | None:
    """Judge the whole program, and where that is unsure, its operators on identical inputs."""
    verdict = judge.compare(results)
    if target != "aoti" and not verdict.wrong:  # a package promises no aliasing
        verdict.wrong = wrong_aliasing(results, judge.eager.results, judge.program.graph)
    if verdict.wrong or not verdict.unsure:
        return _report("accuracy", verdict.wrong) if verdict.wrong else None
    untested = _report("inconclusive", verdict.unsure, "the operators were not tested")
    if not isolate:
        return untested
    # If this process dies from here on, that is no failure of the program that was given.
    emit(stage="operators", provisional=asdict(untested))

    def run(program: ExportedProgram, calls: int) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            return run_compiled(compile_for(target, program, settings, folder), program, calls)

    try:
        wrong, reason = judge_operators(judge, verdict.unsure, run)
    except Exception as error:
        failed = describe(error, "compile")
        if failed.kind == "environment":
            return failed
        reason = f"testing the operators on identical inputs ended in {failed.message}"
        return _report("inconclusive", verdict.unsure, reason)
    return _report("accuracy", wrong) if wrong else _report("explained", verdict.unsure, reason)


def most_telling(mismatches: Sequence[Mismatch]) -> Mismatch:
    # A wrong dtype or shape leads to wrong values further on, never the other way round.
    causes = "dtype", "shape", "nan", "values", "aliasing", "random"
    return min(mismatches, key=lambda mismatch: causes.index(mismatch.cause))


def _report(kind: str, mismatches: Sequence[Mismatch], reason: str = "") -> Report:
    first = most_telling(mismatches)
    details = "\n".join(map(str, mismatches))
    return Report(kind, "compare", reason or str(first), first.cause, details, mismatches)


def describe(error: BaseException, stage: str) -> Report:
    # A backward is compiled when it first runs.
    functions = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
    if stage == "run" and functions & {"bw_compiler", "_wrapped_bw_compiler", "compile_fx_inner"}:
        stage = "compile"
    # Eager had enough memory, so a compiled program that asks for more is at fault.
    if fault := environment_fault(error, memory=stage != "run") or no_room():
        never_release(error)
        return Report("environment", stage, fault)
    details = _without_warnings("".join(traceback.format_exception(error)))
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    while type(error).__name__ == "LoweringException" and (error.__cause__ or error.__context__):
        error = error.__cause__ or error.__context__ or error
    first_line = next((line for line in str(error).splitlines() if line.strip()), "")
    message = f"{type(error).__name__}: {first_line}"
    frames = traceback.extract_tb(error.__traceback__)
    cause = frames[-1].name if frames else ""
    kind = {"compile": "compile", "load": "runtime", "run": "runtime"}.get(stage, "invalid")
    if stage == "compile":
        stage = "lowering"
        if hasattr(error, "cmd") and isinstance(output := getattr(error, "output", None), str):
            if fault := broken_compiler(error.cmd[0]):
                return Report("environment", stage, fault)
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
    target: Target = "aoti",
    limits: dict[str, float] | None = None,
    backward: bool = False,
) -> int:
    """Returns 1 while the fault is there, 0 once it is gone, and 2 if that cannot be told."""
    watcher = os.environ.get("AOTI_MINIFIER_EVENTS")

    def emit(**event: Any) -> None:
        faulthandler.cancel_dump_traceback_later()
        if watcher:
            write_event(Path(watcher), event)
        elif limits and event.get("stage") in limits:
            faulthandler.dump_traceback_later(limits[event["stage"]], exit=True)

    faulthandler.enable()
    report = attempt(export, settings, target, emit, backward=backward)
    emit(result=report and asdict(report))
    if report is None:
        print("passed: the compiled program agrees with eager")
        return 0
    if report.kind == "environment":
        print(f"cannot test: {report.message}")
        return 2
    print(report.details)
    if report.kind == "explained":
        print(f"no fault was found: {report.message}")
        return 0
    if report.kind == "inconclusive":
        print(f"could not check whether this is a fault: {report.message}")
        return 2
    if report.kind == "invalid":
        print(f"cannot test: {report.stage} fails with {report.message}")
        return 2
    print(f"{report.kind} failure ({report.stage}): {report.message}")
    return 1
