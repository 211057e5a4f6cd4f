"""Inductor copies one input into another only after the source has been updated in place.

Reported as pytorch#198131.
"""

import torch
from torch import Tensor, nn


def main() -> None:
    torch.manual_seed(0)
    encode = nn.Sequential(nn.Linear(3, 16), nn.SiLU(), nn.Linear(16, 16), nn.LayerNorm(16))
    decode = nn.Sequential(nn.Linear(16, 16), nn.SiLU(), nn.Linear(16, 3), nn.Tanh())

    @torch.compile
    def advance(previous: Tensor, current: Tensor, wind: Tensor) -> Tensor:
        features = encode(current)
        push: Tensor = decode(features + features.mean(0)) + wind
        previous[0:, :] = current[0:, :]
        current.add_(push, alpha=0.1)
        return push.square().sum()

    previous, current = torch.zeros(10, 3), torch.randn(10, 3)
    with torch.no_grad():
        for step in range(3):
            effort = advance(previous, current, torch.randn(3))
            moved = (current - previous).norm()
            print(f"step {step}: effort {effort:.5f}, moved {moved:.5f}")


if __name__ == "__main__":
    main()
