import torch


def step(x, w):
    print(end="")
    y = x @ w
    return y.tanh()


compiled = torch.compile(step)
for _ in range(3):
    compiled(torch.ones(8, 8), torch.ones(8, 8, requires_grad=True)).sum().backward()
