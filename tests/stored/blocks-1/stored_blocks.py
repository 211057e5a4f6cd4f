"""The model whose compiled blocks are in `blocks.zip`."""

from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(8, 8), 0.5

    def forward(self, x):
        return x + self.linear(x).tanh() * self.scale


def make(depth):
    return nn.Sequential(*(Block() for _ in range(depth)))
