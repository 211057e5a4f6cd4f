"""Whether the remedies that a trace gives hold for causes from public reports."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import inductor_trace

from .._child import measure
from .runs import TRACE, VIEWS


def remedies(work: Path, _rounds: int) -> None:
    """Reported breaks and recompiles: does following the remedy remove them?"""
    import torch

    from .reported import PROGRAMS

    def findings(name: str, fixed: bool) -> Any:
        torch.compiler.reset()
        with inductor_trace.record(out := work / f"{name}-{fixed}", skip=VIEWS.split(",")):
            PROGRAMS[name][0](fixed)
        return json.loads(measure(*TRACE, "show", out, "--json").output)["findings"]

    removed = 0
    for name, (_, words) in PROGRAMS.items():
        before = findings(name, fixed=False)
        if not any(words in finding["remedy"] for finding in before):
            result = f"no such remedy: {[(f['reason'], f['remedy']) for f in before]}"
        elif after := findings(name, fixed=True):
            result = f"still there: {[finding['reason'] for finding in after]}"
        else:
            result, removed = "removed", removed + 1
        print(f"  {name}: {result}", flush=True)
    print(f"  {removed} of {len(PROGRAMS)} removed")
