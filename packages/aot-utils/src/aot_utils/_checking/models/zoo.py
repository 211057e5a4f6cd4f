"""The models. Each is printed into a script, so it may use nothing but `torch`.

None has dropout, since a backend's random numbers need not be eager's.
"""

from __future__ import annotations

import torch


class Decoder(torch.nn.Module):
    """As in Llama: RMS norm, rotary positions, causal attention, a gate, and a tied embedding."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(50, 16)
        self.norm1, self.norm2 = torch.nn.RMSNorm(16, 1e-6), torch.nn.RMSNorm(16, 1e-6)
        self.qkv, self.out = torch.nn.Linear(16, 48, False), torch.nn.Linear(16, 16, False)
        self.up, self.down = torch.nn.Linear(16, 64, False), torch.nn.Linear(32, 16, False)

    def example(self) -> list[torch.Tensor]:
        return [torch.randint(50, (2, 6))]

    def rotated(self, x: torch.Tensor) -> torch.Tensor:
        places, speeds = torch.arange(6, device=x.device), 0.1 ** torch.arange(4, device=x.device)
        angles = torch.outer(places, speeds).repeat(1, 2)
        return x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        q, k, v = self.qkv(self.norm1(x)).view(2, 6, 3, 2, 8).permute(2, 0, 3, 1, 4)
        heads = torch.nn.functional.scaled_dot_product_attention(
            self.rotated(q), self.rotated(k), v, is_causal=True
        )
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        gate, values = self.up(self.norm2(x)).chunk(2, -1)
        x = x + self.down(torch.nn.functional.silu(gate) * values)
        logits = x[:, :-1] @ self.embedding.weight.T
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class Encoder(torch.nn.Module):
    """As in BERT: learned positions, attention under a padding mask, layer norm and GELU."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = torch.nn.Embedding(50, 16, 0), torch.nn.Embedding(6, 16)
        self.norm1, self.norm2 = torch.nn.LayerNorm(16), torch.nn.LayerNorm(16)
        self.qkv, self.out = torch.nn.Linear(16, 48), torch.nn.Linear(16, 16)
        self.mlp = torch.nn.Sequential(
            torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 16)
        )

    def example(self) -> list[torch.Tensor]:
        return [torch.randint(1, 50, (2, 6)) * (torch.arange(6) < torch.tensor([[6], [4]]))]

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.words(tokens) + self.places(torch.arange(6, device=tokens.device))
        q, k, v = self.qkv(x).view(2, 6, 3, 2, 8).permute(2, 0, 3, 1, 4)
        scores = (q @ k.mT / 8**0.5).masked_fill((tokens == 0)[:, None, None], -torch.inf)
        x = self.norm1(x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2)))
        return torch.tanh(self.norm2(x + self.mlp(x))[:, 0])


class ConvNet(torch.nn.Module):
    """As in ResNet and MobileNet: batch norm, pooling, and a depthwise residual block."""

    def __init__(self) -> None:
        super().__init__()
        nn = torch.nn
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
        )
        self.block = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Hardswish(), nn.Conv2d(8, 8, 1), nn.ReLU6()
        )
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))

    def example(self) -> list[torch.Tensor]:
        return [torch.randn(2, 3, 16, 16)]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.stem(images)
        return torch.log_softmax(self.head(x + self.block(x)), -1)


class UNet(torch.nn.Module):
    """As in diffusion: group norm, a time embedding, upsampling and a skip connection."""

    def __init__(self) -> None:
        super().__init__()
        nn = torch.nn
        self.time = nn.Linear(4, 8)
        self.first, self.last = nn.Conv2d(2, 8, 3, padding=1), nn.Conv2d(16, 2, 3, padding=1)
        self.middle = nn.Sequential(
            *(nn.AvgPool2d(2), nn.GroupNorm(2, 8), nn.SiLU()),
            *(nn.Conv2d(8, 8, 3, padding=1), nn.Upsample(scale_factor=2)),
        )

    def example(self) -> list[torch.Tensor]:
        return [torch.randn(2, 2, 8, 8), torch.rand(2)]

    def forward(self, images: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        waves = (time[:, None] * torch.arange(4, device=time.device).exp()).sin()
        x = self.first(images) + self.time(waves)[:, :, None, None]
        return self.last(torch.cat([x, self.middle(x)], 1))  # type: ignore[no-any-return]


class Recurrent(torch.nn.Module):
    """As in speech: a convolution over time, and an LSTM cell."""

    def __init__(self) -> None:
        super().__init__()
        self.conv, self.cell = torch.nn.Conv1d(4, 8, 3), torch.nn.LSTMCell(8, 8)

    def example(self) -> list[torch.Tensor]:
        return [torch.randn(2, 4, 3)]

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        state, results = None, []
        for x in self.conv(torch.nn.functional.pad(frames, (2, 0))).unbind(-1):
            state = self.cell(x, state)
            results.append(state[0])
        return torch.stack(results)


class Experts(torch.nn.Module):
    """As in a recommender: bags of embeddings, and experts that a top-k router weighs."""

    def __init__(self) -> None:
        super().__init__()
        self.bags, self.router = torch.nn.EmbeddingBag(30, 8), torch.nn.Linear(8, 4)
        self.experts = torch.nn.Parameter(torch.randn(4, 8, 8) / 3)

    def example(self) -> list[torch.Tensor]:
        return [torch.randint(30, (5, 3)), torch.rand(5)]

    def forward(self, items: torch.Tensor, clicks: torch.Tensor) -> torch.Tensor:
        x = self.bags(items)
        scores, chosen = self.router(x).topk(2)
        mixed = torch.einsum("bk,bi,bkio->bo", scores.softmax(-1), x, self.experts[chosen])
        logits = torch.nn.functional.leaky_relu(mixed).sum(-1)
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, clicks)


MODELS = Decoder, Encoder, ConvNet, UNet, Recurrent, Experts
