"""Reordering rows through index_put is done in place, so rows are read after being overwritten.

Described in pytorch#185450.
"""

import torch
from torch import Tensor, nn


class Ranker(nn.Module):
    """Scores items in order of their age, and returns the scores in the order given."""

    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.ReLU())
        self.mix = nn.Linear(16, 16)
        self.head = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 1))

    def forward(self, items: Tensor, ages: Tensor) -> Tensor:
        order = ages.argsort()
        encoded = self.encode(items[order])
        context = torch.tanh(self.mix(encoded + 0.1 * encoded.cumsum(0)))
        restored = context.index_put((order,), context)
        return torch.softmax(self.head(restored).squeeze(1), dim=0)


def main() -> None:
    torch.manual_seed(0)
    model = torch.compile(Ranker().eval())
    with torch.no_grad():
        for step in range(3):
            items, ages = torch.randn(6, 8), torch.rand(6)
            print(f"query {step}: expected age {model(items, ages) @ ages:.5f}")


if __name__ == "__main__":
    main()
