"""Write bench/predict/layers.json, with which `predict` knows the usual models without importing torch."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import torch

from bench.config.schema import ModelConfig
from bench.errors import Exit
from bench.harness.workloads.layers import build, counted_timeline
from bench.predict.profiles import KNOWN_MODELS

NAMES = ("convnet", "resnet18", "resnet50", "vgg16")


def layers_of(name: str) -> dict[str, object]:
    """Return a model's entry. A tensor's list has its FLOPs for one sample, its turn, and then its shape."""
    with torch.device("meta"):
        timeline = counted_timeline(*build(ModelConfig(name), None))
    layers = [[layer.forward, layer.turn, *layer.shape] for layer in timeline.layers]
    return {"buffer_bytes": timeline.buffer_bytes, "layers": layers}


def main(arguments: Sequence[str], root: Path) -> Exit:
    argparse.ArgumentParser(prog="python -m bench.studies layers", description=__doc__).parse_args(arguments)
    lines = (f'"{name}": {json.dumps(layers_of(name), separators=(",", ":"))}' for name in NAMES)
    KNOWN_MODELS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return Exit.DONE
