"""Attention fusion takes any permutation of the key for a plain transpose and changes the result.

Reported as pytorch#195320.
"""

import torch
from torch import Tensor, nn

HEADS, HEAD_WIDTH = 4, 8
WIDTH = HEADS * HEAD_WIDTH


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        split = (*x.shape[:2], HEADS, HEAD_WIDTH)
        normed = self.first_norm(x)
        query = self.query(normed).view(split).transpose(1, 2)
        key = self.key(normed).view(split).permute(0, 2, 3, 1)
        value = self.value(normed).view(split).transpose(1, 2)
        weights = torch.softmax(query @ key * HEAD_WIDTH**-0.5, dim=-1)
        x = x + self.out((weights @ value).transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(self.second_norm(x)))


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, WIDTH), Block(), nn.Linear(WIDTH, 50)).eval()
    compiled = torch.compile(model)
    with torch.no_grad():
        for step in range(3):
            tokens = torch.randint(50, (2, 4))
            loss = nn.functional.cross_entropy(compiled(tokens).transpose(1, 2), tokens)
            print(f"batch {step}: loss {loss:.5f}")


if __name__ == "__main__":
    main()
