"""The models that are not ours: the user's, and torchvision's other classifiers."""

from functools import partial
from typing import Any

import torchvision
from torch import Tensor, nn
from torch.nn import functional as F

from bench.config.factories import Factory, factory_of
from bench.config.schema import ModelConfig
from bench.errors import not_one_of
from bench.harness.workloads.models import MODELS, Architecture, Shape
from bench.system.tensors import is_dense

# By the start of a name: the smallest side that it can take, or the only one.
_LEAST_SIDE, _USUAL_LEAST_SIDE = {"alexnet": 63, "inception": 75}, 32
_ONLY_SIDE = {"vit": 224, "maxvit": 224}


def architecture_of(config: ModelConfig) -> Architecture:
    name = config.name
    if factory := factory_of("model", config, built_in=name in (*MODELS, "payload")):
        build = partial(_built_by, factory)
        return Architecture(
            build,
            sometimes_unused=config.find_unused,
            is_external=True,
            takes_images=False,
            from_factory=True,
        )
    if name in MODELS or name == "payload":
        return MODELS.get(name, MODELS["convnet"])
    if name not in (theirs := torchvision.models.list_models(torchvision.models)):
        raise not_one_of("model", name, dict.fromkeys([*MODELS, "payload", "custom", *theirs]))
    return Architecture(partial(_of_torchvision, name, config.args or {}), is_external=True)


def _built_by(factory: Factory, shape: Shape, classes: int) -> nn.Module:
    if not isinstance(model := factory(), nn.Module):
        raise factory.wrong(model, "an nn.Module")
    for parameter in model.parameters():
        if nn.parameter.is_lazy(parameter) or not parameter.requires_grad or not is_dense(parameter):
            continue
        parameter.data = parameter.data.contiguous()  # BytePS sends nothing else
        parameter.requires_grad_(parameter.numel() > 0)  # an empty one has nothing to learn or to send
    return model


def _of_torchvision(name: str, args: dict[str, Any], shape: Shape, classes: int) -> nn.Module:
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
