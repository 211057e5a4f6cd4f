"""Lowering an adaptive pool fixes a dynamic size, so the package is wrong at any other size.

Reported as pytorch#150364.
"""

import tempfile

import torch
from torch import nn
from torch.export import Dim


def stage(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.GELU()
    )


def main() -> None:
    torch.manual_seed(0)
    body = nn.Sequential(stage(3, 8), stage(8, 8), stage(8, 8), nn.AdaptiveAvgPool2d(4))
    head = nn.Sequential(nn.Flatten(), nn.Linear(128, 32), nn.LayerNorm(32), nn.ReLU())
    model = nn.Sequential(body, head, nn.Linear(32, 5)).eval()
    sizes = ({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        program = torch.export.export(model, (torch.randn(2, 3, 8, 8),), dynamic_shapes=sizes)
        path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/net.pt2")
        classify = torch._inductor.aoti_load_package(path)
        for side in (8, 16, 12):
            logits = classify(torch.randn(2, 3, side, side))
            print(f"side {side}: checksum {logits.abs().sum():.5f}")


if __name__ == "__main__":
    main()
