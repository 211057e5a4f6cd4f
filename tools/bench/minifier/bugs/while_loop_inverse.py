"""A matrix inverse in the body of a while_loop does not compile: its error check has an effect.

Reported as pytorch#190908.
"""

import torch
from torch import Tensor, nn


class Refiner(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8), nn.LayerNorm(8))
        self.decode = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 2))

    def forward(self, x: Tensor) -> Tensor:
        def unfinished(turn: Tensor, state: Tensor) -> Tensor:
            return turn < 3

        def whiten(turn: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
            covariance = state.T @ state + torch.eye(8)
            return turn + 1, state + torch.tanh(state @ torch.linalg.inv(covariance))

        _, state = torch.while_loop(unfinished, whiten, (torch.tensor(0), self.encode(x)))
        return torch.log_softmax(self.decode(state), dim=1)


def main() -> None:
    torch.manual_seed(0)
    model = torch.compile(Refiner().eval())
    with torch.no_grad():
        for step in range(3):
            print(f"batch {step}: checksum {model(torch.randn(5, 8)).sum():.5f}")


if __name__ == "__main__":
    main()
