"""Inductor reuses the memory of an input that a nested_compile_region saved for the backward.

The first loss is right, and the gradients are not.
"""

import torch
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(16)
        self.gate, self.up, self.down = nn.Linear(16, 32), nn.Linear(16, 32), nn.Linear(32, 16)

    @torch.compiler.nested_compile_region
    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        update: Tensor = self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))
        return x + update


def main() -> None:
    torch.manual_seed(0)
    blocks = [Block() for _ in range(3)]
    model = nn.Sequential(nn.Embedding(40, 16), *blocks, nn.RMSNorm(16), nn.Linear(16, 40))
    compiled = torch.compile(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for step in range(3):
        tokens = torch.randint(40, (2, 9))
        optimizer.zero_grad()
        logits = compiled(tokens[:, :-1])
        loss = nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        print(f"step {step}: loss {loss.item():.5f}, gradient {norm:.5f}")


if __name__ == "__main__":
    main()
