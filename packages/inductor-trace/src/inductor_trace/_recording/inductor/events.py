"""Handle the structured records from torch that the trace needs.

They are the records of a `TORCH_TRACE` log. A handler on torch's trace logger would make torch
render all of them, a dozen printouts of each graph among them, and an error in one would fail the
compile. So the function that emits them is wrapped instead, and only these few are rendered.
"""

from __future__ import annotations

import json
import sys
import traceback
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import torch

from ..._common.files import write_atomic
from ..._format.layout import GUARDS_FILE, PRE_GRAD
from ..._format.model import Frame
from ..._parsing import records
from ..._parsing.compiles import Context
from ..._parsing.stacks import stack_in
from ..session import Session
from .collector import Collector


def handle(
    session: Session,
    collector: Collector | None,
    name: str,
    metadata: Callable[[], Any],
    payload: Callable[[], Any],
) -> None:
    name = records.name_of(name, metadata)
    if name == records.SPAN:
        _span(session, payload())
    elif collector and (file := records.FX_GRAPH_FILES.get(name)):
        if file not in collector.texts and PurePath(file).stem not in session.options.skip:
            with session.work(file):
                collector.texts[file] = payload()
    elif context := session.context:
        _compile_record(session, context, name, metadata, payload)


def _compile_record(
    session: Session,
    context: Context,
    name: str,
    metadata: Callable[[], Any],
    payload: Callable[[], Any],
) -> None:
    if name == records.DYNAMO_START:
        # The record's own stack can leave out the line that made the call.
        context.started([*_callers(), _frame(metadata()["stack"][-1])])
        session.save_compile(context)
    elif name == records.GRAPH_BREAK:
        context.graph_break(payload())
    elif name == records.ERROR:
        context.raised(payload())
    elif name == records.RECOMPILE:
        context.recompiled(payload())
    elif name == records.FIXED_SIZE:
        context.size_fixed(metadata()["sources"], _traced_stack())
    elif name in records.CACHE_BYPASSES:
        context.cache_bypassed(json.loads(payload()))
    elif name in (records.METRICS, records.BACKWARD_METRICS):
        metrics = metadata()
        context.ended(metrics)
        session.writer.write_metrics(context.compile.id, metrics, name == records.BACKWARD_METRICS)
    elif name == records.GUARDS and "guards" not in session.options.skip:
        with session.work("guards"):
            write_atomic(session.writer.compile_folder(context.compile.id) / GUARDS_FILE, payload())
    elif name == records.DYNAMO_GRAPH:
        context.root_variable, context.compile.module = _root_module()
        _keep_pre_grad(session, context, payload)
    elif name == records.PRE_GRAD_GRAPH and context.compile.file is None:
        _keep_pre_grad(session, context, payload)


def _keep_pre_grad(session: Session, context: Context, payload: Callable[[], str]) -> None:
    if "fx_graph_pre_grad" not in session.options.skip:
        with session.work(PRE_GRAD):
            context.pre_grad_graph = payload().split("\n\n # graph id")[0]


def _span(session: Session, event: dict[str, Any]) -> None:
    now = event["ts"] / 1e6
    if event["ph"] == "E":
        session.end_span(event["name"], now)
    elif event["ph"] == "B":
        frame_id = str((event.get("args") or {}).get("compile_id"))
        session.begin_span(event["name"], None if frame_id == "None" else frame_id, now)


def _callers() -> list[Frame]:
    stack = reversed(list(traceback.walk_stack(None)))
    return [Frame(at.f_code.co_filename, line or 0, at.f_code.co_name) for at, line in stack]


def _traced_stack() -> list[Frame]:
    """The user's stack for what Inductor is lowering, or AOTAutograd or Dynamo is tracing."""
    virtualized = sys.modules.get("torch._inductor.virtualized")
    node = virtualized and getattr(virtualized.V.graph, "current_node", None)
    meta = node.meta if node else torch.fx.traceback.get_current_meta()
    traced = torch._guards.TracingContext.extract_stack()
    return stack_in(meta.get("stack_trace") or "".join(traceback.format_list(traced)))


def _frame(frame: dict[str, Any]) -> Frame:
    files = {number: name for name, number in torch._logging.structured.INTERN_TABLE.items()}
    return Frame(files[frame["filename"]], frame["line"] or 0, frame["name"])


def _root_module() -> tuple[str | None, str | None]:
    """The variable and class of the module that Dynamo's frame is about, if there is just one."""
    translator = sys.modules["torch._dynamo.symbolic_convert"].tls.current_tx
    variables = dict(translator.f_locals) if translator else {}
    # A decorator's frame has the module among its `*args`.
    for name, value in list(variables.items()):
        if type(value) is tuple and value:
            variables[f"{name}.0"] = value[0]
    modules = {n: type(v) for n, v in variables.items() if issubclass(type(v), torch.nn.Module)}
    if "self" not in modules and len(modules) != 1:
        return None, None
    name = "self" if "self" in modules else next(iter(modules))
    return name, modules[name].__name__
