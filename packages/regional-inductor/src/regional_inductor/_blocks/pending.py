"""A group's compiles in the background: which calls wait for one, and when its code may start."""

from __future__ import annotations

import os
import weakref
from collections.abc import Hashable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._common.text import error_line
from .._guards.check import Call
from .._portable import background, pickling
from .._portable.background import Reply
from .._portable.template import Template
from .._torch import blanks, context
from .._warning import warn
from .group import CompileReport, Group, Job

WAITING = "its code is being compiled in the background"


@dataclass(frozen=True)
class _Submitted:
    future: Future[Reply]
    cause: str
    process: int


class Pending:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._jobs: dict[Hashable, _Submitted] = {}
        self._failed: dict[Hashable, str] = {}
        # Autograd holds a checkpoint's hook for as long as it may recompute that forward.
        self._eager_checkpoints: weakref.WeakSet[Any] = weakref.WeakSet()
        weakref.finalize(self, _cancel, self._jobs)

    @property
    def jobs(self) -> list[tuple[Future[Reply], str]]:
        """With their causes. Those of a process that this one was forked from will never end."""
        return [(j.future, j.cause) for j in list(self._jobs.values()) if j.process == os.getpid()]

    def collect(self) -> None:
        """Take in the compiles that have ended."""
        for kind, job in list(self._jobs.items()):
            if job.process != os.getpid():
                self._jobs.pop(kind, None)
            elif job.future.done() and self._jobs.pop(kind, None) is job:
                self._take(kind, job.future.result(), job.cause)

    def _take(self, kind: Hashable, reply: Reply, cause: str) -> None:
        for message in reply.warnings:
            warn(message)
        if reply.variant is None:
            return self._fail(kind, reply.failure)
        template = Template.from_data(**reply.variant)
        if any(template.guards == other.guards for other in self._group.templates):
            return self._fail(kind, f"the other process sees another block: {cause}")
        self._group.templates.append(template)
        return self._group.compilations.append(CompileReport(reply.seconds, cause))

    def _fail(self, kind: Hashable, failure: str) -> None:
        self._failed[kind] = reason = f"it could not be compiled in the background: {failure}"
        self._group.note_gap(f"runs eager, as {reason}")

    def why_eager(self, kind: Hashable) -> str:
        """Why a call of this kind cannot get a new variant now, if there is a reason."""
        self.collect()
        if kind in self._jobs:
            return WAITING
        # A checkpoint must recompute a forward with the code that ran it.
        if self._eager_checkpoints and torch.is_grad_enabled():
            return self._failed.get(kind, WAITING)
        return self._failed.get(kind, "")

    def note_eager_call(self) -> None:
        if hook := context.checkpoint_hook():
            self._eager_checkpoints.add(hook)

    def submit(self, kind: Hashable, call: Call, subgroup: str, cause: str, *, on_cpu: bool) -> str:
        """Returns why the call runs eager."""
        group, block = self._group, call["block"]
        settings = {**group.settings, "fullgraph": True}
        state = blanks.current_state()
        job = Job(group.id, group.name, settings, group.indices, subgroup, on_cpu, state, call)
        classes = set(map(type, block.modules() if isinstance(block, nn.Module) else ()))
        try:
            data = pickling.dumps(job, classes)
        except Exception as error:  # Pickling runs the user's code.
            self._fail(kind, f"it cannot be pickled ({error_line(error)})")
            return self._failed[kind]
        self._jobs[kind] = _Submitted(background.compiler().submit(data), cause, os.getpid())
        return WAITING


def rough_shapes(values: Iterable[Any]) -> Hashable:
    """Calls that differ in this cannot share code, so one need not wait for the other's compile."""
    return tuple(
        (value.dtype, value.requires_grad, tuple(min(size, 2) for size in value.shape))
        for value in values
        if type(value) is torch.Tensor and not value.is_nested
    )


def _cancel(jobs: dict[Hashable, _Submitted]) -> None:
    for job in list(jobs.values()):
        job.future.cancel()
