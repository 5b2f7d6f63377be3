"""Writes bench/predict/layers.json: each tensor's FLOPs for one sample, its turn, and then its shape."""

import json

import torch

from bench.config.schema import ModelConfig
from bench.harness.workloads.layers import build, counted_timeline
from bench.predict.profiles import KNOWN_MODELS

NAMES = ("convnet", "resnet18", "resnet50", "vgg16")


def layers_of(name):
    with torch.device("meta"):
        timeline = counted_timeline(*build(ModelConfig(name), None))
    return {
        "buffer_bytes": timeline.buffer_bytes,
        "layers": [[layer.forward, layer.turn, *layer.shape] for layer in timeline.layers],
    }


if __name__ == "__main__":
    lines = (f'"{name}": {json.dumps(layers_of(name), separators=(",", ":"))}' for name in NAMES)
    KNOWN_MODELS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
