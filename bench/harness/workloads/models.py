"""The models by name: ours, torchvision's classifiers, and the user's.

Each is an `Architecture`, which builds the model for a set of data and says what the harness must know of it.
A model's blocks are the parts that a sharding backend gathers, and `compile=true` compiles, one at a time.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor, jit, nn
from torch.nn import functional as F

from bench.config.factories import Factory, factory_of
from bench.config.schema import ModelConfig
from bench.errors import not_one_of
from bench.probe.private.compiler import set_up_reproducibly
from bench.system.tensors import is_dense

Shape = tuple[int, ...]
# The transformer's size.
_WIDTH = 128
_HEADS = 4
_DEPTH = 4
_PATCHES_A_SIDE = 4
# The smallest side of an image that a family of torchvision's can take, or the only one.
_USUAL_LEAST_SIDE = 32
_LEAST_SIDE = {"alexnet": 63, "inception": 75}
_ONLY_SIDE = {"vit": 224, "maxvit": 224}
# This is torch's own limit, once for the model and once for the verifier's copy.
_COMPILATIONS_FOR_A_BLOCK = 2 * 8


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
    """A small network with all that makes data parallelism hard: buffers, dropout and unused parameters."""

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


class _ResidualBlock(nn.Module):
    """Two convolutions and a shortcut without parameters, which is the paper's option A."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride=outputs // inputs, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(outputs)
        self._added_channels = outputs - inputs

    def forward(self, x: Tensor) -> Tensor:
        residual: Tensor = self.norm2(self.conv2(self.norm1(self.conv1(x)).relu_()))
        if self._added_channels:  # Take every other pixel, and fill the new channels with zeros.
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self._added_channels))
        return residual.add_(x).relu_()


class ResNet20(nn.Module):
    """The smallest CIFAR network of He et al. (2016), "Deep residual learning", section 4.2."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        widths = [16] * 4 + [32] * 3 + [64] * 3
        self.conv = nn.Conv2d(shape[0], widths[0], 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(widths[0])
        self.blocks = nn.Sequential(*itertools.starmap(_ResidualBlock, itertools.pairwise(widths)))
        self.head = nn.Linear(widths[-1], classes)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        nn.init.zeros_(self.head.bias)

    def forward(self, x: Tensor) -> Tensor:
        # A CPU's kernels are quicker with the channels last. The layers keep the layout of their input, so
        # the weights can keep the usual one, which every backend takes.
        x = self.norm(self.conv(x.to(memory_format=torch.channels_last))).relu()
        return self.head(self.blocks(x).mean((2, 3)))  # type: ignore[no-any-return]


class _TransformerBlock(nn.Module):
    def __init__(self, is_causal: bool) -> None:
        super().__init__()
        self._is_causal = is_causal
        self.norm1 = nn.LayerNorm(_WIDTH)
        self.norm2 = nn.LayerNorm(_WIDTH)
        self.qkv = nn.Linear(_WIDTH, 3 * _WIDTH, bias=False)
        self.mix = nn.Linear(_WIDTH, _WIDTH)
        self.up = nn.Linear(_WIDTH, 4 * _WIDTH)
        self.down = nn.Linear(4 * _WIDTH, _WIDTH)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm1(x)).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=self._is_causal)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(F.gelu(self.up(self.norm2(x)))))  # type: ignore[no-any-return]


class Transformer(nn.Module):
    """A small GPT. On images it reads patches in place of tokens, and gives one class for the whole."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self._reads_text = len(shape) == 1
        self.embedding: nn.Embedding | nn.Conv2d
        if self._reads_text:
            self.embedding = nn.Embedding(classes, _WIDTH)
            length = shape[0]
        else:
            patch = (shape[1] // _PATCHES_A_SIDE, shape[2] // _PATCHES_A_SIDE)
            self.embedding = nn.Conv2d(shape[0], _WIDTH, patch, stride=patch)
            length = (shape[1] // patch[0]) * (shape[2] // patch[1])
        self.positions = nn.Parameter(0.02 * torch.randn(length, _WIDTH))
        self.blocks = nn.Sequential(*(_TransformerBlock(is_causal=self._reads_text) for _ in range(_DEPTH)))
        self.norm = nn.LayerNorm(_WIDTH)
        self.head = nn.Linear(_WIDTH, classes)
        if self._reads_text:
            nn.init.normal_(self.embedding.weight, std=0.02)
            self.head.weight = self.embedding.weight

    def forward(self, x: Tensor) -> Tensor:
        x = self.embedding(x) if self._reads_text else self.embedding(x).flatten(2).transpose(1, 2)
        x = self.norm(self.blocks(x + self.positions[: x.shape[1]]))
        return self.head(x if self._reads_text else x.mean(1))  # type: ignore[no-any-return]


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
    """How to build a model from a sample's shape and the number of classes, and what it is like.

    For a model that `is_external`, the preflight finds out the traits by trying it.
    """

    build: Callable[[Shape, int], nn.Module]
    is_external: bool = False  # It is torchvision's or the user's.
    from_factory: bool = False  # It is the user's.
    smallest_side: int = 1
    takes_text: bool = False
    has_attention: bool = False
    batch_norm: bool = False
    dropout: bool = False  # It draws random numbers.
    sometimes_unused: bool = False  # A pass may leave parameters unused.
    has_scalars: bool = False  # It has parameters without an axis.
    sparse: Mapping[str, int] = field(default_factory=dict)  # each sparse gradient's sparse axes, by name
    builds_anew: bool = True  # Two calls of the factory share no layer.
    needs_one_dtype: bool = False  # It fails with the floating-point types that it was built with.
    writes_parameters: bool = False  # Its forward pass changes them.
    has_blocks: bool = True  # It trains when its blocks are gathered one at a time.
    blocks: tuple[str, ...] | None = None  # as a pass calls them; None for all that it has, in their order
    nondeterministic_op: str | None = None  # the first for which a GPU has no deterministic kernel


MODELS = {
    "convnet": Architecture(ConvNet, smallest_side=16, dropout=True),
    "branchnet": Architecture(
        BranchNet, smallest_side=4, batch_norm=True, dropout=True, sometimes_unused=True
    ),
    "resnet18": Architecture(partial(_resnet, "resnet18"), batch_norm=True),
    "resnet20": Architecture(ResNet20, batch_norm=True),
    "resnet50": Architecture(partial(_resnet, "resnet50"), batch_norm=True),
    "vgg16": Architecture(_vgg16, dropout=True),
    "transformer": Architecture(
        Transformer, smallest_side=4, dropout=True, takes_text=True, has_attention=True
    ),
}


def architecture_of(config: ModelConfig) -> Architecture:
    """Look up the model that the config names. The workload puts a paced stand-in in place of `payload`."""
    name = config.name
    is_ours = name in MODELS or name == "payload"
    factory = factory_of("model", config, built_in=is_ours)
    if factory:
        build = partial(_built_by, factory)
        return Architecture(build, is_external=True, from_factory=True, sometimes_unused=config.find_unused)
    if is_ours:
        return MODELS.get(name, MODELS["convnet"])
    theirs = torchvision.models.list_models(torchvision.models)
    if name not in theirs:
        raise not_one_of("model", name, dict.fromkeys([*MODELS, "payload", "custom", *theirs]))
    return Architecture(partial(_of_torchvision, name, config.args or {}), is_external=True)


def _built_by(factory: Factory, shape: Shape, classes: int) -> nn.Module:
    model = factory()
    if not isinstance(model, nn.Module):
        raise factory.wrong(model, "an nn.Module")
    for parameter in model.parameters():
        if not nn.parameter.is_lazy(parameter) and parameter.requires_grad and is_dense(parameter):
            parameter.data = parameter.data.contiguous()  # BytePS sends nothing else.
            parameter.requires_grad_(parameter.numel() > 0)  # An empty one has nothing to learn or to send.
    return model


def _of_torchvision(name: str, args: dict[str, Any], shape: Shape, classes: int) -> nn.Module:
    """Build a classifier without auxiliary heads, with a hook that fits any image to what it can take."""
    family = name.partition("_")[0]
    plain = {"aux_logits": False, "init_weights": True} if family in ("googlenet", "inception") else {}
    model: nn.Module = torchvision.models.get_model(name, **plain | {"num_classes": classes} | args)
    size = tuple(max(side, _LEAST_SIDE.get(family, _USUAL_LEAST_SIDE)) for side in shape[1:])
    if family in _ONLY_SIDE:
        size = (args.get("image_size", _ONLY_SIDE[family]),) * 2
    model.register_forward_pre_hook(partial(_fit_images, size))
    return model


def _fit_images(size: tuple[int, ...], model: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    (images,) = inputs
    if images.shape[2:] != size:
        images = F.interpolate(images, size, mode="bilinear")
    return images.expand(-1, 3, -1, -1)


def find_blocks(model: nn.Module) -> tuple[str, ...]:
    """Name the members of the outermost `ModuleList`s and `Sequential`s, unless they share a parameter."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def is_self_contained(block: nn.Module) -> bool:
        own = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
        return bool(own) and all(uses[parameter] == count for parameter, count in own.items())

    def within(module: nn.Module, prefix: str) -> Iterator[str]:
        is_listed = isinstance(module, nn.ModuleList | nn.Sequential)
        for name, child in module.named_children():
            # Neither TorchScript nor a container that is never called would run a backend's hooks.
            is_script = isinstance(child, jit.ScriptModule)
            takes_hooks = not is_script and type(child).forward is not nn.Module.forward
            if is_listed and takes_hooks and is_self_contained(child):
                yield prefix + name
            else:
                yield from within(child, f"{prefix}{name}.")

    return tuple(within(model, ""))


def compile_blocks(model: nn.Module, blocks: Sequence[str]) -> None:
    """Compile each block, or the whole model if it has none. A backend's hooks stay outside that code."""
    modules = [model.get_submodule(path) for path in dict.fromkeys(blocks)] or [model]
    kinds = {(type(module), *(p.shape for p in module.parameters())) for module in modules}
    set_up_reproducibly(_COMPILATIONS_FOR_A_BLOCK * len(kinds))
    for module in modules:
        module.forward = torch.compile(module.forward)
