"""The partitioner saves a buffer for the backward in place of its clone.

The buffer is then written to, so the gradient is computed from its new value.
"""

import torch
from torch import Tensor, nn


class Fading(nn.Module):
    """Adds a learned share of a hint that fades with every step."""

    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(
            nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 16), nn.Tanh()
        )
        self.decode = nn.Sequential(
            nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 1)
        )
        self.share, self.hint = nn.Parameter(torch.ones(16)), nn.Buffer(torch.randn(16))

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.encode(x) + self.hint.clone() * self.share
        self.hint.mul_(0.5)
        prediction: Tensor = self.decode(hidden)
        return prediction.squeeze(1)


def main() -> None:
    torch.manual_seed(0)
    model = Fading()
    compiled = torch.compile(model, backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        x = torch.randn(12, 8)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(compiled(x), x.sum(1))
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.5f}, share {model.share.sum().item():.5f}")


if __name__ == "__main__":
    main()
