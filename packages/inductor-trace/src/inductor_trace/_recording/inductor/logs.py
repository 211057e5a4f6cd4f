"""Copy the compiler's log messages into the trace.

No level and no handler is changed. The user's console shows what it showed before, `set_logs` keeps
working, and the costly work that torch does only at debug level stays off.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any

from ..patches import Patches

_FILES = {
    "torch._dynamo.": "dynamo.log",
    "torch._functorch._aot_autograd.": "aot_autograd.log",
    "torch._functorch.aot_autograd.": "aot_autograd.log",
    "torch._functorch.partitioners.": "aot_autograd.log",
    "torch._inductor.": "inductor.log",
}
_MAX_MESSAGE = 4000


class LogTap:
    def __init__(
        self, patches: Patches, wanted: Callable[[], bool], write: Callable[[str, str], None]
    ) -> None:
        self._patches, self._wanted, self._write = patches, wanted, write
        self._seen: set[str] = set()

    def refresh(self) -> None:
        """Tap the loggers of modules that were imported since the last call."""
        loggers = logging.Logger.manager.loggerDict
        if len(loggers) == len(self._seen):
            return
        for name, logger in list(loggers.items()):
            if name in self._seen:
                continue
            self._seen.add(name)
            file = next((f for start, f in _FILES.items() if f"{name}.".startswith(start)), None)
            # Those named `module.__artifact` print whole graphs, which the trace has as files.
            if file and ".__" not in name and isinstance(logger, logging.Logger):
                for level in ("debug", "info", "warning", "error"):
                    hook = functools.partial(self._copy, file, f"[{name} {level.upper()}]")
                    self._patches.wrap_attribute(logger, level, hook)

    def _copy(
        self, file: str, label: str, log: Callable[..., None], msg: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._wanted():
            try:
                text = str(msg) % args if args else str(msg)
            except Exception as error:
                text = f"{msg!r} could not be formatted: {error}"
            self._write(file, f"{label} {text[:_MAX_MESSAGE]}")
        # Two more frames, this and the wrapper, now lie between the logger and its caller.
        log(msg, *args, **{**kwargs, "stacklevel": kwargs.get("stacklevel", 1) + 2})
