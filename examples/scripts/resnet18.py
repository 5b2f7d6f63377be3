"""torchvision's ResNet-18, with augmentation in loader workers. --sync converts it to SyncBatchNorm."""

import sys

import torch
import torchvision
import toy
from torch import nn
from torchvision.transforms import v2

device = toy.start_on_gpus()
augment = v2.Compose(
    [v2.RandomCrop(32, 4), v2.RandomHorizontalFlip(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
)
data = torchvision.datasets.FakeData(192, (3, 32, 32), 10, augment)
model = torchvision.models.resnet18(num_classes=10)
if "--sync" in sys.argv:
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
model = nn.parallel.DistributedDataParallel(model.to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)
for images, labels in toy.batches(data, 8, epochs=1, num_workers=1):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images.to(device)), labels.to(device), label_smoothing=0.1).backward()
    optimizer.step()
