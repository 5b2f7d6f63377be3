"""The models by name: plain single-device code that knows nothing of ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional as F

from bench.harness.workloads.transformer import Transformer

Shape = tuple[int, ...]


class ConvNet(nn.Module):
    """The network of bytedance/byteps#356, which ends in a log-softmax although its loss has one too."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        channels, height, width = shape
        self.conv1 = nn.Conv2d(channels, 10, 5)
        self.conv2 = nn.Conv2d(10, 20, 5)
        self.fc1 = nn.Linear(20 * (height // 4 - 3) * (width // 4 - 3), 50)
        self.fc2 = nn.Linear(50, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.conv1(x), 2).relu()
        x = F.max_pool2d(F.dropout2d(self.conv2(x), training=self.training), 2).relu()
        x = F.dropout(self.fc1(x.flatten(1)).relu(), training=self.training)
        return self.fc2(x).log_softmax(1)  # type: ignore[no-any-return]


class BranchNet(nn.Module):
    """Has all that makes data parallelism hard, at little cost: buffers, dropout and unused parameters."""

    BRANCH_PROBABILITY = 0.3

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        channels, height, width = shape
        self.conv = nn.Conv2d(channels, 8, 4, stride=4, bias=False)
        self.norm = nn.BatchNorm2d(8)
        self.hidden = nn.Linear(8 * (height // 4) * (width // 4), 64)
        self.branch = nn.Linear(64, 64)
        self.head = nn.Linear(64, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.hidden(self.norm(self.conv(x)).relu().flatten(1)).relu()
        # Stochastic depth: each micro-batch takes the branch or not, and the test takes its expectation.
        if not self.training:
            x = x + self.BRANCH_PROBABILITY * self.branch(x)
        elif torch.rand(()) < self.BRANCH_PROBABILITY:
            x = x + self.branch(x)
        return self.head(F.dropout(x, 0.2, self.training))  # type: ignore[no-any-return]


def _resnet(name: str, shape: Shape, classes: int) -> nn.Module:
    model: nn.Module = torchvision.models.get_model(name, num_classes=classes)
    if shape[0] != 3:
        model.conv1 = _like_torchvision(nn.Conv2d(shape[0], 64, 7, stride=2, padding=3, bias=False))
    return model


def _vgg16(shape: Shape, classes: int) -> nn.Module:
    model = torchvision.models.vgg16(num_classes=classes)
    if shape[0] != 3:
        model.features[0] = _like_torchvision(nn.Conv2d(shape[0], 64, 3, padding=1))
    # Its five poolings need 32 pixels, so smaller images are padded.
    model.features[0].padding = tuple(1 + max(0, (33 - side) // 2) for side in shape[1:])
    return model  # type: ignore[no-any-return]


def _like_torchvision(layer: nn.Conv2d) -> nn.Conv2d:
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


@dataclass(frozen=True)
class Architecture:
    build: Callable[[Shape, int], nn.Module]
    smallest_side: int = 1
    batch_norm: bool = False
    dropout: bool = False
    sometimes_unused: bool = False
    has_scalars: bool = False  # parameters without an axis
    is_external: bool = False  # so that the above is known only after the preflight
    takes_images: bool = True
    takes_text: bool = False
    has_attention: bool = False
    from_factory: bool = False
    builds_anew: bool = True  # two calls of the factory share no layer
    needs_one_dtype: bool = False  # it fails with the floating-point types that it was built with
    writes_parameters: bool = False  # in the forward pass
    has_blocks: bool = True  # it trains when they are gathered one at a time
    blocks: tuple[str, ...] | None = None  # as a pass calls them; None for all that it has, in their order
    nondeterministic_op: str | None = None  # the first for which a GPU has no deterministic kernel


MODELS = {
    "convnet": Architecture(ConvNet, smallest_side=16, dropout=True),
    "branchnet": Architecture(BranchNet, 4, batch_norm=True, dropout=True, sometimes_unused=True),
    "resnet18": Architecture(partial(_resnet, "resnet18"), batch_norm=True),
    "resnet50": Architecture(partial(_resnet, "resnet50"), batch_norm=True),
    "vgg16": Architecture(_vgg16, dropout=True),
    "transformer": Architecture(
        Transformer, smallest_side=4, dropout=True, takes_text=True, has_attention=True
    ),
}
