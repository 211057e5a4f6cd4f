"""An adaptive pool does not compile once a second image size makes its output size symbolic.

Reported as pytorch#185369.
"""

import torch
from torch import Tensor, nn


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.SiLU())
        self.fine = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
        self.coarse = nn.Sequential(nn.Conv2d(4, 4, 3, stride=3), nn.BatchNorm2d(4), nn.ReLU())
        self.head = nn.Sequential(nn.Conv2d(4, 8, 1), nn.ReLU(), nn.Conv2d(8, 2, 1))

    def forward(self, images: Tensor) -> Tensor:
        features = self.stem(images)
        coarse = self.coarse(features)
        fine = nn.functional.adaptive_avg_pool2d(self.fine(features), coarse.shape[-2:])
        return torch.softmax(self.head(fine + coarse), dim=1)


def main() -> None:
    torch.manual_seed(0)
    model = torch.compile(Segmenter().eval())
    with torch.no_grad():
        for side in (13, 17, 20):
            masks = model(torch.randn(2, 3, side, side))
            print(f"side {side}: foreground {masks[:, 1].sum():.5f}")


if __name__ == "__main__":
    main()
