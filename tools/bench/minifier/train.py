"""A healthy training job to watch: `python -m ...train MODEL DTYPES STEPS [paced]`."""

from __future__ import annotations

import sys
import time

import torch

from .healthy import model_and_input

WARM_STEPS = 1  # the step that compiles


def train(name: str, dtype: torch.dtype, steps: int, paced: bool) -> None:
    torch.manual_seed(0)
    model, x = model_and_input(name, dropout=0.1)
    model = model.to(dtype).train()

    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        features = torch.nn.functional.dropout(model(batch, return_dict=False)[0], 0.1)
        return (features.float() - 0.5).square().mean()

    compiled, optimizer = torch.compile(loss_of), torch.optim.AdamW(model.parameters(), lr=1e-3)

    def step() -> torch.Tensor:
        batch = (
            torch.randn_like(x, dtype=dtype) if x.is_floating_point() else torch.randint_like(x, 99)
        )
        optimizer.zero_grad()
        (loss := compiled(batch)).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        return loss.detach()

    for count in (WARM_STEPS, steps):
        if paced:
            input()
        started = time.process_time()
        losses = [step() for _ in range(count)]
        print(time.process_time() - started)
    print(f"{dtype}: loss {float(losses[-1]).hex()}")


if __name__ == "__main__":
    for dtype_name in sys.argv[2].split(","):
        train(sys.argv[1], getattr(torch, dtype_name), int(sys.argv[3]), "paced" in sys.argv[4:])
