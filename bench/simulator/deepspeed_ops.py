"""Answers for the CUDA kernels that DeepSpeed compiles on first use, which no simulated GPU could run.

A config that names Adam or AdamW gets such a kernel, so most scripts need that one. It is replaced by torch's
operations, and DeepSpeed's own optimizer stays in place around it.
"""

import math
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from bench import simulator
from bench.system.patching import around, once_imported

_REPLACED = "DeepSpeed's fused Adam ran as torch's operations, and not as its CUDA kernel."


def install() -> None:
    once_imported("deepspeed.ops.op_builder.builder", _on_builders)


def _on_builders(module: ModuleType) -> None:
    @around(module.OpBuilder, "load")
    def _(original: Callable[..., Any], builder: Any, *args: Any, **kwargs: Any) -> Any:
        if builder.name == "fused_adam":
            simulator.replaced.add(_REPLACED)
            return SimpleNamespace(multi_tensor_adam=multi_tensor_adam)
        if builder.name == "cpu_adam":
            simulator.replaced.add("DeepSpeed's Adam for offloading ran as torch's operations.")
            return OffloadedAdam()
        if any(source.endswith(".cu") for source in builder.sources()):
            raise RuntimeError(f"{simulator.GAP} DeepSpeed's CUDA kernels named {builder.name}.")
        return original(builder, *args, **kwargs)


@torch.no_grad()
def multi_tensor_adam(
    chunk_size: int,
    overflow_flag: Tensor,
    tensors: Sequence[Sequence[Tensor]],
    rate: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    is_decay_decoupled: int,
    corrects_bias: int,
    weight_decay: float,
) -> None:
    """Make Adam's update in place, given the lists of gradients, weights, first and second moments.

    These are the arguments of DeepSpeed's kernel. Like that, it computes in float32 whatever their type.
    """
    first_correction = 1 - beta1**step if corrects_bias else 1
    second_correction = 1 - beta2**step if corrects_bias else 1
    for stored in zip(*tensors, strict=True):
        gradient, weight, first, second = (tensor.float() for tensor in stored)
        if is_decay_decoupled:
            weight = weight * (1 - rate * weight_decay)
        else:
            gradient = gradient + weight_decay * weight
        first = beta1 * first + (1 - beta1) * gradient
        second = beta2 * second + (1 - beta2) * gradient.square()
        deviation = second.sqrt() / math.sqrt(second_correction)
        weight = weight - rate / first_correction * first / (deviation + epsilon)
        for target, result in zip(stored[1:], (weight, first, second), strict=True):
            target.copy_(result)


class OffloadedAdam:
    """Stands for DeepSpeed's C++ module for Adam on the CPU, which every launch would compile anew."""

    def create_adam(self, _id: int, *settings: Any) -> None:
        """Note the one setting that is not given again with each update. Each optimizer loads its own."""
        self._is_decay_decoupled = settings[5]

    def destroy_adam(self, _id: int) -> None:
        """Free nothing, since the optimizer holds all the state."""

    def adam_update(self, _id: int, step: int, *arguments: Any) -> None:
        rate, beta1, beta2, epsilon, decay, corrects_bias, weight, gradient, first, second = arguments
        tensors = [[gradient], [weight], [first], [second]]
        settings = (rate, beta1, beta2, epsilon, step, self._is_decay_decoupled, corrects_bias, decay)
        multi_tensor_adam(0, weight.new_zeros(1), tensors, *settings)

    def adam_copy_supported(self) -> bool:
        return False

    def adam_grad_scale_supported(self) -> bool:
        return False
