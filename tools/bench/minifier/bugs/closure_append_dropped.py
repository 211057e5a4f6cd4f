"""Dynamo loses an append to a closure's list, made by a local class built in the compiled call.

Reported as pytorch#197896.
"""

import torch
from torch import Tensor, nn


def main() -> None:
    torch.manual_seed(0)
    layers = nn.ModuleList(
        nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1))
        for _ in range(3)
    )
    head = nn.Linear(16, 4)
    penalties: list[Tensor] = []

    class Sparsity:
        def __init__(self, weight: float) -> None:
            self.weight = weight

        def charge(self, activations: Tensor) -> None:
            penalties.append(self.weight * activations.abs().mean())

    @torch.compile
    def classify(x: Tensor) -> Tensor:
        sparsity = Sparsity(0.1)
        for layer in layers:
            x = x + layer(x)
            sparsity.charge(x)
        return torch.log_softmax(head(x), dim=1)

    optimizer = torch.optim.SGD([*layers.parameters(), *head.parameters()], lr=0.1)
    for step in range(3):
        x, labels = torch.randn(12, 16), torch.randint(4, (12,))
        penalties.clear()
        optimizer.zero_grad()
        loss = nn.functional.nll_loss(classify(x), labels) + sum(penalties)
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
