"""With bench/predict/layers.json, `predict` knows the usual models without importing torch."""

import json

import torch

from bench.config.schema import ModelConfig
from bench.harness.workloads.layers import build, counted_timeline
from bench.predict.profiles import KNOWN_MODELS

NAMES = ("convnet", "resnet18", "resnet50", "vgg16")


def layers_of(name: str) -> dict[str, object]:
    """Return a model's entry. A tensor's list has its FLOPs for one sample, its turn, and then its shape."""
    with torch.device("meta"):
        timeline = counted_timeline(*build(ModelConfig(name), None))
    layers = [[layer.forward, layer.turn, *layer.shape] for layer in timeline.layers]
    return {"buffer_bytes": timeline.buffer_bytes, "layers": layers}


def write_layers() -> None:
    """Write the table of known models that `predict` ships."""
    lines = (f'"{name}": {json.dumps(layers_of(name), separators=(",", ":"))}' for name in NAMES)
    KNOWN_MODELS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
