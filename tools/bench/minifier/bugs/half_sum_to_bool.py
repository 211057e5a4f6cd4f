"""Summing float16 values with dtype=bool produces C++ that the compiler rejects.

Reported as pytorch#197106.
"""

import torch
from torch import Tensor, nn


class SetEncoder(nn.Module):
    """Pools sets of float16 readings that are padded with rows of zeros."""

    def __init__(self) -> None:
        super().__init__()
        self.item = nn.Sequential(nn.Linear(13, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 16))
        self.head = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3))

    def forward(self, readings: Tensor) -> Tensor:
        present = readings.sum(-1, keepdim=True, dtype=torch.bool)
        items = self.item(readings.float()) * present
        pooled = items.sum(1) / present.sum(1).clamp(min=1)
        return torch.log_softmax(self.head(pooled), dim=1)


def main() -> None:
    torch.manual_seed(0)
    model = torch.compile(SetEncoder().eval(), fullgraph=True)
    with torch.no_grad():
        for length in (3, 5, 4):
            readings = torch.randn(4, 6, 13).half()
            readings[:, length:] = 0
            print(f"length {length}: checksum {model(readings).sum():.5f}")


if __name__ == "__main__":
    main()
