"""A diffusion transformer with random weights denoises one latent image."""

import time

import torch
from torch import nn

WIDTH, HEADS, PATCHES = 384, 6, 256


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(WIDTH, 6 * WIDTH))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor, condition: torch.Tensor) -> torch.Tensor:
        shift, scale, gate, shift2, scale2, gate2 = self.modulation(condition)[:, None].chunk(6, -1)
        qkv = self.qkv(self.norm(x) * (1 + scale) + shift).unflatten(-1, (3, HEADS, -1))
        mixed = nn.functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        x = x + gate * self.out(mixed.transpose(1, 2).flatten(2))
        hidden = nn.functional.gelu(
            self.up(self.norm(x) * (1 + scale2) + shift2), approximate="tanh"
        )
        result: torch.Tensor = x + gate2 * self.down(hidden)
        return result


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.time = nn.Linear(16, WIDTH), nn.Linear(1, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(6))
        self.head = nn.Linear(WIDTH, 16)

    def forward(self, latents: torch.Tensor, level: torch.Tensor) -> torch.Tensor:
        x, condition = self.embed(latents), self.time(level).sin()
        for block in self.blocks:
            x = block(x, condition)
        noise: torch.Tensor = self.head(x)
        return noise


torch.manual_seed(0)
model = Denoiser().eval()

# PASTE
for _ in range(3):
    start, latents = time.perf_counter(), torch.randn(1, PATCHES, 16)
    with torch.no_grad():
        for level in torch.linspace(1, 0, 25):
            latents = latents - 0.04 * model(latents, level.view(1, 1))
    print(time.perf_counter() - start)
