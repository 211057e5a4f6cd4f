"""Fill in a compile from its metrics record, for old versions of torch that log little else."""

from __future__ import annotations

import re

from msgspec import Struct
from msgspec.structs import replace

from .._common.text import first_line
from .._format.model import Compile, GraphBreak
from .._parsing.compiles import Context
from .._parsing.stacks import function_name

_RESUMED_AT = re.compile(r"torch_dynamo_resume_in_.+_at_(\d{1,9})")


class Metrics(Struct):
    """The fields that are read, so that one of a wrong type makes a damaged record."""

    co_name: str | None = None
    co_filename: str | None = None
    co_firstlineno: int | None = None
    fail_type: str | None = None
    fail_reason: str | None = None
    fail_user_frame_filename: str | None = None
    fail_user_frame_lineno: int | None = None
    num_graph_breaks: int | None = None
    restart_reasons: list[str] | None = None
    recompile_reason: str | None = None
    entire_frame_compile_time_s: float | None = None
    start_time: float | None = None
    pytorch_version: str | None = None
    python_version: str | None = None


def fill_in(context: Context, metrics: Metrics, previous: Compile | None) -> None:
    """`previous` is the compile that ended before this one."""
    compile = context.compile
    if metrics.co_name and metrics.co_filename:
        compile.function = function_name(metrics.co_name)
        compile.file, compile.line = metrics.co_filename, metrics.co_firstlineno
    if compile.started is None:
        compile.started = metrics.start_time
    if not compile.phases and 0 < (seconds := metrics.entire_frame_compile_time_s or 0) < 1e9:
        compile.phases["phases not recorded"] = seconds
    if context.failed_guards is not None or context.is_recompile:
        reason = metrics.recompile_reason or "the reason is not recorded in this log"
        context.recompiled(context.failed_guards or reason)
    if not compile.graph_breaks and metrics.num_graph_breaks != 0:
        compile.graph_breaks += [
            GraphBreak(reason=first_line(text), file=compile.file, line=None)
            for text in metrics.restart_reasons or ()
        ]
    # The line of such a break shows only in the name of the function that resumes after it.
    resumed = _RESUMED_AT.fullmatch(metrics.co_name or "")
    if resumed and previous and previous.graph_breaks:
        last = previous.graph_breaks[-1]
        if last.line is None and (previous.file, previous.function) == (
            compile.file,
            compile.function,
        ):
            previous.graph_breaks[-1] = replace(last, line=int(resumed[1]))
