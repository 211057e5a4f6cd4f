"""Run a model's sampled calls: for their time, or for their results."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import torch

from .job import Job, Sample, copied, device_of, tensors_in

Results = dict[str, torch.Tensor]
# How the names of these kinds of result start.
FED, OUTPUT, GRADIENT = "the tokens of step", "output", "the gradient of"


class Runner:
    def __init__(self, job: Job, code: str = "") -> None:
        self.samples, self._device = job.samples, device_of(job.model)
        self._original = job.model
        self._weights = dict(job.model.named_parameters())
        self._buffers = dict(job.model.named_buffers())
        self._first_buffers = {name: b.detach().clone() for name, b in self._buffers.items()}
        self._cotangents: dict[tuple[Any, ...], torch.Tensor] = {}
        scope = {"model": job.model, "torch": torch}
        exec(compile(code, "<candidate>", "exec"), scope)
        self.model: Any = scope["model"]

    def time(self, sample: Sample) -> float:
        """In seconds. Each call starts from the same seed, so that it generates the same tokens."""
        with self._prepared(sample) as inputs:
            self._wait()
            start = perf_counter()
            self._call(sample, inputs)
            self._wait()
            return perf_counter() - start

    def results(self, sample: Sample, seed: int = 0) -> Results:
        found: Results = {}

        def keep(name: str, tensor: torch.Tensor | None) -> None:
            if tensor is not None:
                found[name] = tensor.detach().clone()

        with torch.no_grad():
            for name, buffer in self._buffers.items():
                if not buffer.is_inference() and buffer.shape == self._first_buffers[name].shape:
                    buffer.copy_(self._first_buffers[name])
        with self._prepared(sample, seed) as inputs, self._watching_steps(sample, keep):
            given = tensors_in(inputs)
            for number, output in enumerate(self._call(sample, inputs)):
                keep(f"{OUTPUT} {number}", output)
            for number, tensor in enumerate(given):
                keep(f"input {number} after the call", tensor)
                keep(f"{GRADIENT} input {number}", tensor.grad)
            for name, weight in self._weights.items():
                keep(f"{GRADIENT} {name}", weight.grad)
            for name, buffer in self._buffers.items():
                keep(f"the buffer {name}", buffer)
        return found

    @contextlib.contextmanager
    def _prepared(self, sample: Sample, seed: int = 0) -> Iterator[Any]:
        for weight in self._weights.values():
            weight.grad = None
        if self._device == "cpu":
            torch.default_generator.manual_seed(seed)  # Far quicker than for all devices.
        else:
            torch.manual_seed(seed)
        with sample.mode.applied(self._original):
            yield copied(sample.inputs, self._original)

    def _call(self, sample: Sample, inputs: Any) -> list[torch.Tensor]:
        (args, kwargs), mode = inputs, sample.mode
        call = self.model if mode.method == "__call__" else getattr(self.model, mode.method)
        with torch.autocast(*mode.autocast[0]) if mode.autocast else contextlib.nullcontext():
            result = call(*args, **kwargs)
        outputs = tensors_in(result)
        if roots := [outputs[index] for index in sorted(sample.backward)]:
            torch.autograd.backward(roots, [self._cotangent(root) for root in roots])
        return outputs

    def _cotangent(self, output: torch.Tensor) -> torch.Tensor:
        key = output.shape, output.dtype, output.device
        if key not in self._cotangents:
            values = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
            self._cotangents[key] = values.to(output) if output.ndim else torch.ones_like(output)
        return self._cotangents[key]

    @contextlib.contextmanager
    def _watching_steps(
        self, sample: Sample, keep: Callable[[str, torch.Tensor | None], None]
    ) -> Iterator[None]:
        """Rounding can change one token and with it all later ones, so each step is kept."""
        if sample.mode.method != "generate":
            yield
            return
        model, before = self._original, self._original._compiled_call_impl
        inner, steps = before or model._call_impl, iter(range(10**9))

        def watched(*args: Any, **kwargs: Any) -> Any:
            step, tokens = next(steps), kwargs.get("decoder_input_ids", kwargs.get("input_ids"))
            given = tokens if torch.is_tensor(tokens) else next(iter(tensors_in((args, kwargs))))
            keep(f"{FED} {step}", given)
            result = inner(*args, **kwargs)
            scores = next((t for t in tensors_in(result) if t.is_floating_point()), None)
            is_sequence = scores is not None and scores.ndim == 3
            keep(f"the logits of step {step}", scores[:, -1] if is_sequence else scores)  # type: ignore[index]
            return result

        # A hook would be compiled with the model.
        model._compiled_call_impl = watched
        try:
            yield
        finally:
            model._compiled_call_impl = before

    def _wait(self) -> None:
        if self._device != "cpu":
            torch.accelerator.synchronize()
