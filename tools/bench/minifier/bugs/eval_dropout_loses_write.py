"""Dropout returns its input in eval mode, but compiled, a write to the result misses the input.

Reported as pytorch#195422.
"""

import torch
from torch import Tensor, nn


class Listener(nn.Module):
    """Classifies a stream chunk by chunk, and adds each chunk to the caller's memory."""

    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(
            nn.Conv1d(4, 16, 3), nn.BatchNorm1d(16), nn.ReLU(), nn.Conv1d(16, 16, 3), nn.Tanh()
        )
        self.forget, self.gate = nn.Dropout(0.2), nn.Linear(16, 16)
        self.head = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 3))

    def forward(self, chunk: Tensor, memory: Tensor) -> Tensor:
        heard = self.encode(chunk).mean(2)
        memory = self.forget(memory)
        memory += heard * torch.sigmoid(self.gate(heard))
        return torch.softmax(self.head(memory), dim=1)


def main() -> None:
    torch.manual_seed(0)
    model = torch.compile(Listener().eval())
    memory = torch.randn(2, 16) * 0.1
    with torch.no_grad():
        for step in range(3):
            chances = model(torch.randn(2, 4, 12), memory)
            print(f"chunk {step}: first class {chances[:, 0].sum():.5f}")


if __name__ == "__main__":
    main()
