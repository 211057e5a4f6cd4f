"""ResNet-50 training, on small images."""

import time

import torch
import transformers

torch.manual_seed(0)
model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").train()  # type: ignore[no-untyped-call]
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
data = torch.utils.data.TensorDataset(torch.randn(24, 3, 96, 96), torch.randint(1000, (24,)))

# PASTE
for _ in range(3):
    start = time.perf_counter()
    for images, labels in torch.utils.data.DataLoader(data, batch_size=4):
        optimizer.zero_grad()
        model(images, labels=labels).loss.backward()
        optimizer.step()
    print(time.perf_counter() - start)
