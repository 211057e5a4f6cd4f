"""The backward of a block that turns autocast off runs in bfloat16 once it is compiled.

Reported as pytorch#179804.
"""

import torch
from torch import Tensor, nn


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.router = nn.LayerNorm(64), nn.Linear(64, 4, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8)) for _ in range(4)
        )

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            shares: Tensor = self.router(self.norm(x.float())).softmax(-1)
        answers = torch.stack([expert(x) for expert in self.experts], dim=1)
        return (answers.float() * shares.unsqueeze(-1)).sum(1)


def main() -> None:
    torch.manual_seed(0)
    model = Mixture()
    model.compile(backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        x, labels = torch.randn(32, 64), torch.randint(8, (32,))
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.router.parameters(), 1.0)
        optimizer.step()
        print(f"step {step}: loss {loss.item():.5f}, router gradient {norm:.7f}")


if __name__ == "__main__":
    main()
