"""The process that runs cases. It reads a JSON request a line, and writes an answer a line."""

from __future__ import annotations

import dataclasses
import faulthandler
import json
import os
import queue
import sys
import threading
from typing import Any

from .._common.text import first_line
from .catalog import cases
from .loading import Handle, load
from .results import BackendLoadError


def main() -> None:
    faulthandler.enable()
    # The backend may print, or read.
    answers, requests = os.fdopen(os.dup(1), "w", buffering=1), os.fdopen(os.dup(0))
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    waiting: queue.Queue[Any] = queue.Queue()

    def listen() -> None:
        for line in requests:
            waiting.put(json.loads(line))
        os._exit(0)  # The checker is gone; this also ends a case that hangs.

    threading.Thread(target=listen, daemon=True).start()
    setup = waiting.get()
    sys.path[:] = setup["path"]
    try:
        _check_device(setup["device"])
        backend = load(Handle(**setup["handle"]))
    except BackendLoadError as error:
        print(json.dumps({"error": str(error)}), file=answers)
        return
    from .judging import judge

    print("{}", file=answers)
    by_name = {case.name: case for case in cases()}
    while True:
        verdict = judge(by_name[waiting.get()], backend, setup["device"])
        print(json.dumps(dataclasses.asdict(verdict)), file=answers)


def _check_device(device: str) -> None:
    import torch

    try:
        torch.ones(1, device=device).cpu()
    except Exception as error:
        cause = first_line(str(error))[:200]
        raise BackendLoadError(f"the device {device!r} cannot be used: {cause}") from error


if __name__ == "__main__":
    main()
