"""Measures `diagnose` and `watch` on whole programs, and torch's own check beside them."""

from __future__ import annotations

import json
import re
import shutil
import statistics
import sys
from pathlib import Path
from typing import Any

from .._paced import Paced, ratio, together
from .measure import measure, start_from

Row = dict[str, Any]
OURS = sys.executable, "-m", "aoti_minifier"
WATCH = *OURS, "watch", "--repro-level", 4
TRAIN = "-m", f"{__package__}.train"
BUGS, ROOT = Path(__file__).with_name("bugs"), str(Path(__file__).parents[3])
ROUNDS = 3


def diagnosed(name: str, folder: Path, cache: Path) -> Row:
    cost = measure([*OURS, "diagnose", "-o", "out", BUGS / f"{name}.py"], folder, cache)
    moved = Path(shutil.move(folder / "out", folder / "moved"))
    findings = json.loads((moved / "diagnosis.json").read_text())["findings"]
    first, fails = findings[0] if findings else {}, False
    if first.get("repro"):
        code = measure([sys.executable, moved / first["repro"]], folder / "again", cache)["exit"]
        printed = (folder / "again" / "log.txt").read_text()
        value = first["message"].split()[0]
        said = "failure (" in printed or f"differs from eager: {value}" in printed
        fails = code < 0 if first["kind"] == "crash" else code == 1 and said
    return {
        "bug": name,
        **cost,
        "findings": len(findings),
        **{key: first.get(key) for key in ("kind", "stage", "speedup")},
        "ops": first.get("ops", []),
        "fails_after_move": fails,
        "workaround": first.get("effect"),
    }


def under_torchs_check(name: str, folder: Path, cache: Path) -> Row:
    """Whether torch's own switches save a launcher for its minifier, in any of their modes."""
    script = BUGS / f"{name}.py"
    modes: dict[str, dict[str, Any]] = {
        f"{after}, level {level}": {
            "TORCHDYNAMO_REPRO_AFTER": after,
            "TORCHDYNAMO_REPRO_LEVEL": level,
        }
        for after, level in (("dynamo", "4"), ("aot", "4"), ("aot", "3"))
    }
    if "aoti_compile" in script.read_text():
        modes = {"aoti, level 4": {"DUMP_AOTI_MINIFIER": "1", "AOTINDUCTOR_REPRO_LEVEL": "4"}}
    for mode, variables in modes.items():
        # Level 3 saves every graph, which only finds anything if the process then dies.
        code = measure([sys.executable, script], folder, cache, **variables)["exit"]
        if code and any(folder.glob("torch_compile_debug/**/*.py")):
            return {"bug": name, "tool": "torch", "saved_with": mode}
    return {"bug": name, "tool": "torch", "saved_with": None}


def watched_training(name: str, folder: Path, cache: Path) -> Row:
    command = *WATCH, "-o", "cases", *TRAIN, name, "float32,bfloat16", 4
    cost = measure(command, folder, cache, PYTHONPATH=ROOT)
    said = re.findall(r"^aoti-minifier: (.+)", (folder / "log.txt").read_text(), re.MULTILINE)
    return {"model": name, **cost, "alarms": len([*folder.glob("cases/*")]), "said": said}


def overhead(folder: Path, cache: Path) -> Row:
    """The CPU time of 1,000 steps after the first, watched over plain, with both on one core."""
    job, ratios, losses = (*TRAIN, "bert", "float32", 1000, "paced"), [], set()
    shutil.rmtree(folder, ignore_errors=True)
    env = {**start_from(cache, folder), "PYTHONPATH": ROOT}
    for _ in range(ROUNDS):
        with (
            Paced(sys.executable, *job, env=env) as plain,
            Paced(*WATCH, "-o", folder / "cases", *job, env=env) as watched,
        ):
            together(plain)
            together(watched)
            ratios.append(round(ratio(watched, plain), 3))
            losses |= {plain.finish(), watched.finish()}
    return {"overhead": statistics.median(ratios), "rounds": ratios, "last_losses": sorted(losses)}
