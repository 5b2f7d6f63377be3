"""Writes bench/predict/layers.json: each tensor's multiplications for one sample, and then its shape."""

import json

import torch

from bench.predict.profiles import KNOWN_MODELS
from bench.workloads.models import MODELS

IMAGENET = ((3, 224, 224), 1000)
INPUTS = {"convnet": ((1, 28, 28), 10), "resnet18": IMAGENET, "resnet50": IMAGENET, "vgg16": IMAGENET}


def layers_of(name):
    shape, classes = INPUTS[name]
    costs = {}

    def count(module, inputs, output):
        costs[module.weight] = output.numel() * module.weight[0].numel()

    with torch.device("meta"):
        model = MODELS[name].build(shape, classes).eval()
        for module in model.modules():
            if hasattr(module, "weight"):
                module.register_forward_hook(count)
        model(torch.empty(1, *shape))
    return {
        "buffer_bytes": sum(buffer.nbytes for buffer in model.buffers()),
        "layers": [[costs.get(parameter, 0), *parameter.shape] for parameter in model.parameters()],
    }


if __name__ == "__main__":
    lines = (f'"{name}": {json.dumps(layers_of(name), separators=(",", ":"))}' for name in INPUTS)
    KNOWN_MODELS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
