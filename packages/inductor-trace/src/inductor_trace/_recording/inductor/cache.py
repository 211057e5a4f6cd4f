"""Keep a graph's data in Inductor's cache, so that a cache hit is recorded in full."""

from __future__ import annotations

import functools
import hashlib
import os
from pathlib import Path
from typing import Any

from ..._format import layout
from ..._format.gaps import Missing
from ..._format.graph_files import GraphData
from ..._format.model import Gap, Graph
from .collector import graph_kind

_PACKAGE = Path(__file__).parents[2]
# Set on a compiled graph, and so pickled into Inductor's cache with it.
_ATTRIBUTE = "_inductor_trace_facts"


def attach(compiled: Any, data: GraphData) -> None:
    setattr(compiled, _ATTRIBUTE, data.pack())


def restore(compiled: Any) -> GraphData:
    """What `attach` has kept, or else the texts that Inductor keeps itself."""
    if packed := getattr(compiled, _ATTRIBUTE, None):
        return GraphData.unpack(packed)
    texts = {
        layout.PYTHON_CODE: compiled.source_code,
        layout.RUNNABLE: compiled.runnable_graph_str,
        layout.TRANSFORMED: compiled.inductor_post_grad_graph_str,
    }
    reason = "it was loaded ready-made, and had been compiled without tracing"
    gap = Gap(Missing.CALLS.part(), reason)
    return GraphData(Graph(kind=graph_kind(compiled.fx_kwargs)), texts, [gap])


@functools.cache
def code_version(package: Path = _PACKAGE) -> str:
    """A hash of all source files. Data that other code has cached may have another form."""
    # In a checkout `_common` is a link, which `Path.rglob` would not follow.
    files = (
        Path(folder, name)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if name.endswith(".py")
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()
