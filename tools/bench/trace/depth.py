"""How the cost of a trace and its page grows with the depth of the model."""

from __future__ import annotations

import shutil
import time
from pathlib import Path

import inductor_trace

from .._child import measure
from .runs import TRACE, megabytes, run_workload


def depth(work: Path, rounds: int) -> None:
    """Recording, the report and its page for Llama training steps of 2, 8 and 32 layers."""
    for layers in (2, 8, 32):
        folder = work / f"depth-{layers}"
        run_workload("inductor-trace", "llama", layers, folder, work / "depth-cache")
        trace = inductor_trace.load(folder)
        recording = sum(c.phases.get("recording this trace", 0.0) for c in trace.compiles)
        report = measure(*TRACE, "report", folder)
        opened, linked = _page_seconds(folder / "report.html")
        print(
            f"{layers:2} layers, {sum(len(graph.calls) for graph in trace.graphs):4} calls: "
            f"recording {recording:.1f} s; diagrams and report {report.cpu_seconds:.1f} s, "
            f"{report.peak_mb:.0f} MB of memory; page {megabytes(folder / 'report.html'):.1f} MB, "
            f"summary after {opened:.2f} s, linked panes after {linked:.2f} s"
        )


def _page_seconds(page_file: Path) -> tuple[float, float]:
    """From the start of loading to the summary, and on to the three panes of the top kernel."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        page.goto(page_file.as_uri())
        page.wait_for_selector("#view-summary table")
        opened = time.perf_counter() - start
        page.click("nav a[href='#explore']")
        page.wait_for_selector("#call")
        return opened, time.perf_counter() - start
