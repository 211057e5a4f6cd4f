"""A report as JSON, format 1, and back. Fields are only ever added, with a default."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from .._checking.results import Report

FORMAT = 1
_MOST_BYTES = 500_000_000


def dumps(report: Report, **more: Any) -> str:
    head = {"format": FORMAT, "ok": report.ok, "counts": report.counts}
    return json.dumps(head | more | asdict(report), indent=1)


def read(path: Path) -> Report:
    """Raises `ValueError` for any file that `--json` or `-o` did not write."""
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} is over the limit of {_MOST_BYTES // 10**6} MB")
    try:
        data = json.loads(path.read_bytes())
        if not isinstance(data, dict) or "format" not in data:
            raise ValueError("it names no format")
        if data["format"] != FORMAT:
            raise ValueError(f"format {data['format']!r:.20} needs a newer aot-utils")
        return msgspec.convert(data, Report)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ValueError(f"cannot read {path} as results of aot-utils check: {error}") from None
