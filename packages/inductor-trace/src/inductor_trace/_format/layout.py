"""The names of the files in a trace folder."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from .storage import printable

FORMAT = 1
MANIFEST = "inductor-trace.json"
REPORT = "report.html"
GRAPHS, COMPILES, PROCESSES, SOURCES = "graphs", "compiles", "processes", "sources"
GRAPH_FILE, TIMES_FILE, COMPILE_FILE = "graph.json", "times.json", "compile.json"
METRICS_FILE, GUARDS_FILE, TIMELINE_FILE = "metrics.json", "guards.txt", "timeline.json"
REPLAY_FILE, INPUTS_FILE, RECORDS = "replay.json", "inputs.safetensors", "records"
PRE_GRAD, RUNNABLE = "fx_graph_pre_grad.py", "fx_graph_runnable.py"
READABLE, TRANSFORMED = "fx_graph_readable.py", "fx_graph_transformed.py"
PYTHON_CODE, CPP_CODE = "output_code.py", "output_code.cpp"
ARCHIVE = "trace.tar.gz"
FOLDERS = (COMPILES, GRAPHS, PROCESSES, SOURCES)
# What `--skip` can leave out. A graph's files go by their names without the suffix.
ARTIFACTS = (
    "fx_graph_pre_grad",
    "fx_graph_readable",
    "fx_graph_transformed",
    "fx_graph_runnable",
    "ir_pre_fusion",
    "ir_post_fusion",
    "output_code",
    "provenance",
    "replay",
    "guards",
    "logs",
    "autotuning",
    "graph_diagram",
    "orig_fx_graph_diagram",
    "sources",
    "report",
)


def source_path(folder: Path, file: str) -> Path:
    """Where the copy of a source file is kept. No name in a trace can lead outside the folder."""
    file = printable(file)
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", re.split(r"[/\\]", file)[-1])[-60:]
    return folder / SOURCES / f"{hashlib.sha256(file.encode()).hexdigest()[:10]}-{name}"
