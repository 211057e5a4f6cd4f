"""The compiler's settings, from the two forms in which torch writes them down."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_ASSIGNMENT = re.compile(r"^torch\._inductor\.config\.([\w.]+) = (.*)", re.MULTILINE)
# These say where and how fast torch works, and what it logs. They do not change its result.
_IRRELEVANT = re.compile(
    r"(^|\.)(_|trace\.|debug|log_|verbose|worker_|pt2_compile_id|aot_inductor\.(output|serial))"
    r"|cache|compile_threads|_dir\b|_path\b|bundle"
)
_DUMPS = {
    "inductor_config": "",
    "dynamo_config": "dynamo.",
    "functorch_config": "functorch.",
}


def from_script(text: str) -> dict[str, str]:
    """The Inductor settings that a script from torch assigns, with their values as Python text."""
    found = _ASSIGNMENT.findall(text.partition("\nclass ")[0])
    return {name: value for name, value in found if not _IRRELEVANT.search(name)}


def from_metrics(metrics: Mapping[str, Any]) -> dict[str, str]:
    """All settings as they were around a compile; `options` of `torch.compile` are not in it."""
    settings = {}
    for field, prefix in _DUMPS.items():
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            for name, value in json.loads(metrics[field]).items():
                if not _IRRELEVANT.search(name):
                    settings[prefix + name] = repr(value)
    return settings
