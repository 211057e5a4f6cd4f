"""A training step in which every operator can only have come from one line."""

import hashlib

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(128, 512, bias=False)
        self.down = nn.Linear(512, 128, bias=False)

    def forward(self, x):
        wide = self.up(x)  # @up
        gated = wide.erf()  # @gate </script><img src=x onerror="window.hacked=1"> [/bold] \N "
        narrow = self.down(gated)  # @down
        return narrow.tanh()  # @squash


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)  # @block
        scaled = x * 3  # @scale
        return scaled.logsumexp(1).sum()  # @loss


torch.manual_seed(0)
model = Model()
compiled = torch.compile(model)
for _ in range(4):
    loss = compiled(torch.randn(256, 128))
    loss.backward()
values = [loss.detach(), torch.rand(1), *(parameter.grad for parameter in model.parameters())]
print(hashlib.sha256(repr([value.tolist() for value in values]).encode()).hexdigest())
