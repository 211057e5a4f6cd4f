"""Attention over the rows that a mask picks fails when its AOTInductor package runs.

Reported as pytorch#147672.
"""

import tempfile

import torch
from torch import Tensor, nn


class Tracker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 16))
        self.attend = nn.MultiheadAttention(16, 2, batch_first=True)
        self.age, self.norm = nn.Parameter(torch.randn(4, 16)), nn.LayerNorm(16)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.head = nn.Linear(16, 4)

    def forward(self, history: Tensor, live: Tensor, padding: Tensor) -> Tensor:
        tracks = self.embed(history)[live]
        mixed, _ = self.attend(
            tracks, tracks + self.age, tracks, key_padding_mask=padding[live], need_weights=False
        )
        tracks = self.norm(tracks + mixed)
        return torch.sigmoid(self.head(tracks + self.mlp(tracks)))


def frame(live: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    return torch.randn(5, 4, 6), torch.tensor(live).bool(), torch.zeros(5, 4).bool()


def main() -> None:
    torch.manual_seed(0)
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        program = torch.export.export(Tracker().eval(), frame([1, 0, 1, 1, 0]))
        path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/net.pt2")
        track = torch._inductor.aoti_load_package(path)
        for live in ([1, 0, 1, 1, 0], [1, 1, 1, 1, 0]):
            boxes = track(*frame(live))
            print(f"{len(boxes)} tracks: checksum {boxes.sum():.5f}")


if __name__ == "__main__":
    main()
