"""No guard notices an instance attribute that shadows a submodule, so the old one keeps running.

Reported as pytorch#197859.
"""

import torch
from torch import Tensor, nn


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(30, 16)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
            for _ in range(3)
        )
        self.head = nn.Linear(16, 5)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + block(x)
        return torch.log_softmax(self.head(x), dim=-1)


def main() -> None:
    torch.manual_seed(0)
    model = Tagger().eval()
    customer_head = nn.Linear(16, 5)
    compiled = torch.compile(model)
    with torch.no_grad():
        for step in range(4):
            if step == 2:
                # Bypasses registration, so that the state dict stays that of the base model.
                vars(model)["head"] = customer_head
            scores = compiled(torch.randint(30, (2, 7)))
            print(f"request {step}: checksum {scores[..., 0].sum():.5f}")


if __name__ == "__main__":
    main()
