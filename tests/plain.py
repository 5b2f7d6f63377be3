"""Data-parallel training written out by hand, as docs/training.md defines it, with nothing from `bench`."""

import gzip
import hashlib
import random
from pathlib import Path

import numpy as np
import torch
import torchvision
import xxhash
from torch import nn
from torchvision.transforms import functional as transforms

DIGITS = Path(__file__).parent.parent / "bench/harness/workloads/mnist_sample"


def digits(split, count, dtype=torch.float32):
    pixels = np.frombuffer(gzip.decompress((DIGITS / f"{split}-images-idx3-ubyte.gz").read_bytes()), np.uint8)
    labels = np.frombuffer(gzip.decompress((DIGITS / f"{split}-labels-idx1-ubyte.gz").read_bytes()), np.uint8)
    images = transforms.convert_image_dtype(torch.tensor(pixels[16:]).view(-1, 1, 28, 28)[:count], dtype)
    return transforms.normalize(images, [0.1307], [0.3081]), torch.tensor(labels[8:][:count]).long()


def convnet():
    return nn.Sequential(
        *(nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(10, 20, 5), nn.Dropout2d(), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(320, 50), nn.ReLU(), nn.Dropout(), nn.Linear(50, 10), nn.LogSoftmax(1)),
    )


def resnet18():
    model = torchvision.models.resnet18(num_classes=10)
    model.conv1 = nn.Conv2d(1, 64, 7, stride=2, padding=3, bias=False)
    nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
    return model


def train(build, optimize, *, samples, batch, per_step, epochs, ranks=2, clip=None, schedule=None, seed=1234):
    """Returns the weights' hash, each step's loss, and the accuracy on 200 test digits."""
    images, labels = digits("train", samples)
    models = [seeded(seed, build) for _ in range(ranks)]
    optimizers = [optimize([p for p in model.parameters() if p.requires_grad]) for model in models]
    schedulers = [schedule(optimizer) for optimizer in optimizers] if schedule else []
    losses = []
    for epoch in range(epochs):
        for chosen in torch.from_numpy(np.random.RandomState([seed, epoch]).permutation(samples)).split(
            per_step
        ):
            step_seed = xxhash.xxh3_64_intdigest(f"{seed},{len(losses)}".encode())
            micro_batches, loss_sum = list(enumerate(chosen.split(batch))), 0.0
            for model in models[1:]:
                take_buffers(model, models[0])
            for rank, model in enumerate(models):
                model.zero_grad()
                for position, indices in micro_batches[rank::ranks]:
                    output = seeded((step_seed + position) % 2**32, model, images[indices])
                    loss = nn.functional.cross_entropy(output, labels[indices])
                    (loss * (len(indices) * ranks / len(chosen))).backward()
                    loss_sum += loss.item() * len(indices)
            for replicas in zip(*(model.parameters() for model in models), strict=True):
                if gradients := [parameter.grad for parameter in replicas if parameter.grad is not None]:
                    mean = sum(gradients[1:], gradients[0]) / ranks
                    for parameter in replicas:
                        parameter.grad = mean.clone()
            for model, optimizer in zip(models, optimizers, strict=True):
                if clip:
                    nn.utils.clip_grad_norm_(model.parameters(), clip)
                optimizer.step()
            for scheduler in schedulers:
                scheduler.step()
            losses.append(loss_sum / len(chosen))
    model = models[0]
    images, labels = digits("t10k", 200)
    with torch.no_grad():
        return sha256(model), losses, int((model.eval()(images).argmax(1) == labels).sum()) / 200


def sha256(model):
    return hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest()


def seeded(seed, function, *arguments):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    with torch.jit.optimized_execution(False):
        return function(*arguments)


def take_buffers(model, first):
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, source in first.named_modules():
        for name, value in source._buffers.items():
            if value is not None:
                modules[path]._buffers[name] = value.detach().clone()
