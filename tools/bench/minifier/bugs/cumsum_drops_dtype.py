"""A cumsum over a constant loses its dtype argument, so a later matmul is handed int64.

Reported as pytorch#189518.
"""

import torch
from torch import Tensor, nn


class PatchClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Sequential(nn.Conv2d(3, 16, 4, stride=4), nn.BatchNorm2d(16), nn.ReLU())
        self.position = nn.Linear(4, 16)
        self.mlp = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.head = nn.Linear(16, 5)

    def forward(self, images: Tensor) -> Tensor:
        grid = self.patches(images).permute(0, 2, 3, 1)
        valid = torch.ones(grid.shape[1:3], dtype=torch.bool)
        rows = valid.cumsum(0, dtype=grid.dtype)
        tokens = (grid + self.position(rows).unsqueeze(1)).flatten(1, 2)
        tokens = tokens + self.mlp(tokens)
        return torch.softmax(self.head(tokens.mean(1)), dim=1)


def main() -> None:
    torch.manual_seed(0)
    model = PatchClassifier().eval()
    model.compile()
    with torch.inference_mode():
        for step in range(3):
            chances = model(torch.randn(2, 3, 16, 16))
            print(f"batch {step}: confidence {chances.amax(1).mean():.5f}")


if __name__ == "__main__":
    main()
