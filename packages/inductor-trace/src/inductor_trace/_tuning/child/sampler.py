"""Keep one call of each shape and mode that a model gets, and write the job."""

from __future__ import annotations

import contextlib
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from ..._common.text import error_line
from ..._format.storage import TraceError
from ..result import Task, Workload
from . import job as jobs
from .job import Job, Mode, Sample
from .runner import GRADIENT, OUTPUT, Runner

_MOST_BYTES = 2**30


class Sampler:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model, self.device = model, jobs.device_of(model)
        self.calls = 0
        self._samples: dict[object, Sample] = {}
        self._bytes = 0
        self._versions = self._weight_versions()
        self._left_out: Counter[str] = Counter()

    def add(self, args: Any, kwargs: Any, mode: Mode) -> Sample | None:
        tensors = jobs.tensors_in((args, kwargs))
        flags = [x for x in (*args, *kwargs.values()) if x is None or isinstance(x, bool)]
        key = mode, tuple(kwargs), *flags, *((t.shape, t.dtype, t.requires_grad) for t in tensors)
        self.calls += 1
        if key not in self._samples:
            try:
                if self._samples and self._bytes > _MOST_BYTES:
                    raise MemoryError("over 1 GiB of inputs is already kept")
                with torch.inference_mode(False):
                    inputs = jobs.copied((args, kwargs), self.model)
            except Exception as error:
                self._left_out[error_line(error)] += 1
                return None
            self._bytes += sum(tensor.nbytes for tensor in tensors if not tensor.is_sparse)
            self._samples[key] = Sample(inputs, mode, sum(tensor.numel() for tensor in tensors))
        self._samples[key].weight += 1
        return self._samples[key]

    def write(self, path: Path) -> Workload:
        """Also keeps what the model computes in this process, for the others to compare."""
        name, seen = type(self.model).__name__, list(self._samples.values())
        notes = [
            f"{count} of the calls could not be kept: {why}"
            for why, count in self._left_out.items()
        ]
        if not seen:
            raise TraceError(f"no call of {name} could be kept: {next(iter(self._left_out))}")
        frozen = self._weight_versions() == self._versions and not any(s.mode.grad for s in seen)
        trained = {sample.mode: sample.backward for sample in seen if sample.backward}
        for sample in seen:  # The program may have been stopped before a call's backward.
            sample.backward = sample.backward or trained.get(sample.mode, set())
        chosen = jobs.choose(seen)
        try:
            jobs.save(Job(self.model, chosen, len(seen)), path)
            copy = jobs.load(path, importable=False)
        except Exception as error:
            reason = f"{name} and its inputs cannot be pickled for other processes"
            raise TraceError(f"{reason}: {error_line(error)}") from error
        with self.own_random_numbers():
            try:
                results = Runner(copy).results(copy.samples[0])
            except Exception as error:
                raise TraceError(f"{name} fails in eager mode: {error_line(error)}") from error
        if not any(name.startswith(OUTPUT) for name in results):
            raise TraceError(f"{name} returns no tensor, so no candidate could be checked")
        outputs = {n: value for n, value in results.items() if not n.startswith(GRADIENT)}
        torch.save(outputs, path.with_suffix(".outputs"))
        task: Task = "training" if trained else "inference"
        if all(sample.mode.method == "generate" for sample in seen):
            task = "generate"
        return Workload(
            model=name,
            task=task,
            device=self.device,
            calls=self.calls,
            shapes=len(seen),
            sampled=len(chosen),
            varied=len(seen) > len({sample.mode for sample in seen}),
            frozen=frozen,
            transformers=hasattr(self.model, "generation_config"),
            notes=tuple(notes),
        )

    def own_random_numbers(self) -> contextlib.AbstractContextManager[Any]:
        if self.device == "cpu":
            return torch.random.fork_rng(devices=[])
        return torch.random.fork_rng(device_type=self.device)

    def _weight_versions(self) -> list[int]:
        return [weight._version for weight in self.model.parameters() if not weight.is_inference()]


def differentiated(ranks: list[int], reached: set[int]) -> set[int]:
    """Where a model returns its loss, the gradient of its other outputs comes from that."""
    return {index for index in reached if not ranks[index]} or reached
