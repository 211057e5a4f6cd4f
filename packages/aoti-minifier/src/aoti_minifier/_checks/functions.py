"""Records the calls of compiled functions, so that two runs of a program can be compared.

A function can change any Python state, so it cannot run twice in one process as its graphs can.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import io
import pickle
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
import msgspec
import torch
from torch import fx

from .._case.script import DATA, FUNCTION_HARNESS, HARNESS, as_comment, harness_source
from .._case.watching import TRACED_CALLS, Fault, Place, RecordedCall, Spot
from .._common.files import write_atomic
from .._output.folder import REPRO
from .._torch import calls
from .._torch.accelerator import generator_states
from .._torch.control_flow import AS_PYTHON, rewritten
from . import places
from .graphs import is_eager_call, is_torchs_own
from .session import Session

_REPRO = f"""\
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent))
import {HARNESS}

# The function and the arguments of its calls. Loading them needs cloudpickle.
sys.exit({HARNESS}.main(Path(__file__).parent / "{DATA}" / "calls.pkl"))
"""
_inside = threading.local()
_seen: Counter[str] = Counter()


def count_function(session: Session, original: Any, context: Any, function: Any) -> Any:
    """In place of `OptimizeContext.__call__`, in a run that checks graphs."""
    if not (context.export or is_torchs_own(places.callable_place(function).file)):
        session.log.functions += 1
        session.flush()
    return original(context, function)


def wrap_function(session: Session, original: Any, context: Any, function: Any) -> Any:
    """In place of `OptimizeContext.__call__`. For a module, torch calls it again with a method."""
    compiled, place = original(context, function), places.callable_place(function)
    if not inspect.isfunction(compiled) or context.export or is_torchs_own(place.file):
        return compiled
    run = compiled if session.options.mode == "traced" else function
    settings = {"fullgraph": context.fullgraph, "dynamic": context._dynamic}
    saved: dict[str, Any] = {"compile": settings, "calls": []}
    ops: list[str] = []
    count = 0

    @functools.wraps(compiled)
    def recording(*args: Any, **kwargs: Any) -> Any:
        nonlocal count
        if getattr(_inside, "ops", None) is not None or torch._C._current_graph_task_id() != -1:
            return run(*args, **kwargs)
        session.count_call(count)
        count += 1
        if count > TRACED_CALLS:
            with _inside_call([]):
                return run(*args, **kwargs)
        key = _key(str(place), function, args, kwargs)
        if session.options.save_call:
            _keep(session, saved, (function, args, kwargs), Spot(place, 0, count), key)
        with _inside_call(ops):
            results, result = calls.record(function, run, args, kwargs)
        coarse = "_enter_autocast" in ops or torch._C._is_any_autocast_enabled()
        with session.file("calls").open("ab") as file:
            file.write(msgspec.json.encode(RecordedCall(key, place, results, ops, coarse)) + b"\n")
        if results.error:
            raise result
        return result

    return recording


@contextmanager
def _inside_call(ops: list[str]) -> Iterator[None]:
    """Compiled functions that this call reaches are part of it. Their operators go to `ops`."""
    _inside.ops = ops
    try:
        yield
    finally:
        _inside.ops = None


def run_graph_eagerly(
    session: Session, original: Any, output: Any, module: fx.GraphModule, inputs: Any
) -> Any:
    """In place of `OutputGraph.call_user_compiler`."""
    if output.export or is_eager_call(output):
        return original(output, module, inputs)
    if getattr(_inside, "ops", None) is not None:
        nodes = (node for node in module.graph.nodes if node.op.startswith("call"))
        _inside.ops += [getattr(node.target, "__name__", node.target) for node in nodes]
    return rewritten(module, AS_PYTHON).forward


def _key(name: str, function: Any, args: Any, kwargs: Any) -> str:
    reached = calls.surroundings(function, args, kwargs)
    state = calls.summaries(reached)
    # The time of day is never the same in two runs.
    state = {
        p: v for p, v in state.items() if not (type(v) is float and abs(v - time.time()) < 1e6)
    }
    # Tracing starts the accelerator, also in a program whose eager run never does.
    on_cpu = all(x.is_cpu for x in reached.values() if isinstance(x, torch.Tensor))
    facts = name, state, generator_states()[: 1 if on_cpu else None], torch.is_grad_enabled()
    digest = hashlib.sha256(repr(facts).encode(errors="replace")).hexdigest()[:24]
    _seen[digest] += 1
    return f"{digest}-{_seen[digest]}"


def _keep(
    session: Session, saved: dict[str, Any], call: tuple[Any, Any, Any], spot: Spot, key: str
) -> None:
    """Copy each call, since an earlier one may have compiled the code that is wrong in a later."""
    function, args, kwargs = call
    try:
        saved["calls"].append(
            pickled_call(getattr(function, "__wrapped__", function), args, kwargs)
        )
    except Exception as error:
        saved["calls"].append(error)
    if key == session.options.save_call:
        fullgraph = saved["compile"]["fullgraph"]
        fault = Fault(
            spot=spot, kind="accuracy", message="", compiler="dynamo", fullgraph=fullgraph
        )
        session.report(fault, [("function", functools.partial(save, saved, spot.place))])


def pickled_call(function: Any, args: Any, kwargs: Any) -> bytes:
    pickler = cloudpickle.Pickler(buffer := io.BytesIO())
    # Given the module's name, Dynamo would look up the script's globals in the repro's `__main__`.
    pickler.globals_ref[id(vars(sys.modules["__main__"]))] = {"__package__": None}
    pickler.dump((function, args, kwargs, torch.is_grad_enabled()))
    return buffer.getvalue()


def save(saved: dict[str, Any], place: Place, folder: Path) -> None:
    for call in saved["calls"]:
        if isinstance(call, Exception):
            raise call
    write_atomic(folder / DATA / "calls.pkl", pickle.dumps(saved))
    write_atomic(folder / f"{HARNESS}.py", harness_source(FUNCTION_HARNESS))
    lines = ["Exits with 0 once the fault is fixed, and not before.", "", f"{place}:"]
    write_atomic(folder / REPRO, as_comment("\n".join([*lines, places.source_of(place)])) + _REPRO)
