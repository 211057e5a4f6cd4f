"""Inductor's backward of an average pool in ceil mode divides the edge windows wrongly.

Reported as pytorch#198119.
"""

import torch
from torch import nn


def stage(inputs: int, outputs: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.GELU())


def main() -> None:
    torch.manual_seed(0)
    body = nn.Sequential(stage(3, 8), nn.AvgPool2d(3, 2, ceil_mode=True), stage(8, 8), stage(8, 8))
    model = nn.Sequential(body, nn.Flatten(), nn.Dropout(0.1), nn.Linear(128, 5))
    compiled = torch.compile(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(3):
        images, labels = torch.randn(4, 3, 8, 8), torch.randint(5, (4,))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(compiled(images), labels)
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
