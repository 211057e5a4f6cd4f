"""The sum of kernel times that `profile=True` reports, against torch.profiler's."""

from __future__ import annotations

import os
from pathlib import Path

import inductor_trace

STEPS = 30


def times(work: Path, rounds: int) -> None:
    """Sum of kernel times against torch.profiler, in alternating steps of two copies; 2 layers."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    import torch

    from .workload import training_step

    for model in ("llama", "vit", "t5"):
        torch.compiler.reset()
        # The profiler sees C++ kernels only if they are built to report to it.
        theirs = training_step(model, 2, {"cpp.enable_kernel_profile": True})
        theirs()
        theirs()  # ViT compiles once more on its second call.
        ours, profiled_us = training_step(model, 2), 0.0
        with inductor_trace.record(work / model, profile=True, skip=["report"], force=True):
            ours()
            ours()
            for _ in range(STEPS):
                ours()
                with torch.profiler.profile() as profile:
                    theirs()
                profiled_us += sum(
                    event.cpu_time_total
                    for event in profile.events()
                    if event.cpu_parent and "Call CompiledFxGraph" in event.cpu_parent.name
                )
        graphs = inductor_trace.load(work / model).graphs
        traced_us = STEPS * sum(graph.total_us / graph.runs for graph in graphs if graph.runs)
        print(
            f"{model:6} {traced_us / STEPS / 1e3:.1f} ms a step, "
            f"{traced_us / profiled_us:.3f}x the profiler's {profiled_us / STEPS / 1e3:.1f} ms"
        )
