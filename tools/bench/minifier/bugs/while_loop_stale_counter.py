"""Updates that the condition of a while_loop makes to a buffer are lost.

Reported as pytorch#195327.
"""

import torch
from torch import Tensor, nn


class Simulator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 8), nn.LayerNorm(8))
        self.decode = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 2))
        self.clock = nn.Buffer(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        clock = self.clock
        clock.add_(2)

        def unfinished(turn: Tensor, state: Tensor) -> Tensor:
            clock.add_(1)
            return turn < 3

        def advance(turn: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
            return turn + 1, state + 0.1 * state.sin()

        _, state = torch.while_loop(unfinished, advance, (torch.tensor(0), self.encode(x)))
        return torch.exp(-0.05 * clock) * torch.tanh(self.decode(state))


def main() -> None:
    torch.manual_seed(0)
    model = Simulator().eval()
    model.compile(fullgraph=True)
    with torch.no_grad():
        for step in range(3):
            positions = model(torch.randn(5, 8))
            print(f"step {step}: time {model.clock.item():.0f}, spread {positions.std():.5f}")


if __name__ == "__main__":
    main()
