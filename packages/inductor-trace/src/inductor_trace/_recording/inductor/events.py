"""Pass on those of torch's structured records that the trace needs.

They are the records of a `TORCH_TRACE` log. A handler on torch's trace logger would make torch
render all of them, a dozen printouts of each graph among them, and an error in one would fail the
compile. So the function that emits them is wrapped instead, and only these few are rendered.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch

from ..._common.files import write_atomic
from ..._format.layout import GUARDS_FILE
from ..._format.model import Frame
from ..._parsing.compiles import Context
from ..session import Session
from .collector import Build

_GRAPH_TEXTS = {
    "fx_graph_runnable": "fx_graph_runnable.py",
    "before_post_grad_graph": "fx_graph_readable.py",
    "inductor_post_grad_graph": "fx_graph_transformed.py",
}
_METRICS = ("compilation_metrics", "bwd_compilation_metrics")


def pass_on(
    session: Session,
    build: Build | None,
    name: str,
    metadata: Callable[[], Any],
    payload: Callable[[], Any],
) -> None:
    if name == "chromium_event":
        _span(session, payload())
        return
    if name == "artifact":
        name = metadata()["name"]
    if build and name in _GRAPH_TEXTS:
        if _GRAPH_TEXTS[name].removesuffix(".py") not in session.options.skip:
            with session.work(_GRAPH_TEXTS[name]):
                build.texts.setdefault(_GRAPH_TEXTS[name], payload())
    elif context := session.context:
        _compile_record(session, context, name, metadata, payload)


def _compile_record(
    session: Session,
    context: Context,
    name: str,
    metadata: Callable[[], Any],
    payload: Callable[[], Any],
) -> None:
    if name == "dynamo_start":
        # The record's own stack can leave out the line that made the call.
        context.started([*_callers(), _frame(metadata()["stack"][-1])])
        session.save_compile(context)
    elif name == "dynamo_graph_break_reason":
        context.graph_break(payload())
    elif name == "recompile_reasons":
        context.recompiled(payload())
    elif name in _METRICS:
        metrics = metadata()
        context.ended(metrics)
        session.writer.write_metrics(context.compile.id, metrics, name != _METRICS[0])
    elif name == "dynamo_cpp_guards_str" and "guards" not in session.options.skip:
        with session.work("guards"):
            write_atomic(session.writer.compile_folder(context.compile.id) / GUARDS_FILE, payload())
    elif name == "dynamo_output_graph":
        context.root_variable, context.compile.module = _root_module()
        _keep_pre_grad(session, context, payload)
    elif name == "before_pre_grad_graph" and context.compile.file is None:
        _keep_pre_grad(session, context, payload)


def _keep_pre_grad(session: Session, context: Context, payload: Callable[[], str]) -> None:
    if "fx_graph_pre_grad" not in session.options.skip:
        with session.work("fx_graph_pre_grad.py"):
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
