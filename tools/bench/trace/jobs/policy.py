"""A small policy learns to steer points to the origin: rollouts, then a policy-gradient step."""

import time

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

# PASTE
for _ in range(3):
    start = time.perf_counter()
    for _ in range(600):
        state, history = torch.randn(16, 8), []
        with torch.no_grad():
            for _ in range(32):
                action = model(state) + torch.randn(16, 8)
                history.append((state, action))
                state = 0.9 * state + 0.1 * action
        states, actions = (torch.stack(part) for part in zip(*history, strict=True))
        advantage = (reward := -state.square().sum(1)) - reward.mean()
        optimizer.zero_grad()
        ((model(states) - actions).square().sum(2) * advantage).mean().backward()
        optimizer.step()
    print(time.perf_counter() - start)
