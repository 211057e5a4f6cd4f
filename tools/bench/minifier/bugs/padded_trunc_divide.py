"""An integer division that is fused into a pad dies with SIGFPE although no divisor is zero.

The unguarded division is described in pytorch#186021.
"""

import torch
from torch import Tensor, nn


class Pacer(nn.Module):
    """Predicts a length for each token, and conditions the decoder on the resulting rate."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(40, 16), nn.Linear(16, 16), nn.ReLU())
        self.length = nn.Linear(16, 1)
        self.decode = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))

    def forward(self, tokens: Tensor) -> Tensor:
        frames = (self.length(self.embed(tokens)).squeeze(2).exp() * 3 + 1).int()
        ends = frames.cumsum(1, dtype=torch.int32)
        rates = torch.div(1000, ends, rounding_mode="trunc")
        return torch.sigmoid(self.decode(nn.functional.pad(rates, (2, 2)) / 1000))


def main() -> None:
    torch.manual_seed(0)
    model = torch.compile(Pacer().eval())
    with torch.no_grad():
        for step in range(3):
            print(f"batch {step}: checksum {model(torch.randint(40, (4, 12))).sum():.5f}")


if __name__ == "__main__":
    main()
