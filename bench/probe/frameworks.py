"""What Accelerate, the Trainer, Lightning and DeepSpeed need to run as the ranks that Lockstep has launched.

Each adapter waits until the script imports its framework, so Lockstep itself imports none of them.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import Tensor
from wrapt import register_post_import_hook

from bench.probe.hooks import Hook
from bench.system.patching import around, change_arguments

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_FABRIC = ("lightning.fabric", "lightning_fabric")
# Accelerate sets one of these as soon as it is asked for the strategy, whichever way it is asked.
_ACCELERATE_STRATEGIES = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron_LM",
}


@dataclass(frozen=True)
class FrameworkAdapters:
    """Fits a framework's settings to the launch's ranks and GPUs, and switches its trackers off."""

    ranks: int
    has_gpus: bool
    on_cpu: Callable[[], None]  # told that the CPU takes the place of a GPU that the script asked for
    on_other_strategy: Callable[[str], None]  # told which strategy the script asked for, and will not get

    def install(self) -> None:
        register_post_import_hook(self._deepspeed_transport, "deepspeed.comm.torch")
        register_post_import_hook(self._trainer, "transformers.training_args")
        register_post_import_hook(self._accelerate, "accelerate.accelerator")
        for package in _LIGHTNING:
            connector = f"{package}.trainer.connectors.accelerator_connector"
            register_post_import_hook(lambda module: self._lightning(module._AcceleratorConnector), connector)
        for package in _FABRIC:
            register_post_import_hook(
                lambda module: self._lightning(module._Connector), f"{package}.connector"
            )

    def _deepspeed_transport(self, module: ModuleType) -> None:
        # It would spend minutes on compiling an all-reduce in shared memory, which a twin would share.
        around(module, "build_shm_op")(lambda _: None)

    def _trainer(self, module: ModuleType) -> None:
        @around(module.TrainingArguments, "__post_init__")
        def _(original: Callable[[Any], None], arguments: Any) -> None:
            arguments.report_to = "none"
            arguments.push_to_hub = False
            if not (self.has_gpus or arguments.use_cpu):
                self.on_cpu()
                arguments.use_cpu = True
                arguments.tf32 = arguments.ddp_backend = None
                arguments.fp16 = arguments.bf16 = False
            original(arguments)

    def _accelerate(self, module: ModuleType) -> None:
        def precision(asked: str | None) -> str | None:
            if asked != "fp16" or self.has_gpus:
                return asked
            self.on_cpu()
            return "no"

        around(module.Accelerator, "init_trackers")(lambda *_, **__: None)
        change_arguments(module.Accelerator, "__init__", mixed_precision=precision)

        @around(module.Accelerator, "__init__")
        def _(original: Callable[..., None], accelerator: Any, *args: Any, **kwargs: Any) -> None:
            original(accelerator, *args, **kwargs)
            asked = [
                name for key, name in _ACCELERATE_STRATEGIES.items() if os.getenv(key, "").lower() == "true"
            ]
            if asked and accelerator.distributed_type.value not in map(str.upper, asked):
                self.on_other_strategy(f"{asked[0]}, but here Accelerate would train it under DDP instead")

    def _lightning(self, connector: type) -> None:
        def accelerator(asked: Any) -> Any:
            if self.has_gpus or asked not in ("gpu", "cuda"):
                return asked
            self.on_cpu()
            return "cpu"

        def strategy(asked: Any) -> Any:
            name = asked if isinstance(asked, str) else type(asked).__name__
            for sharded in ("FSDP", "DeepSpeed"):
                if name.lower().startswith(sharded.lower()) and not self.has_gpus:
                    self.on_other_strategy(
                        f"{sharded}, but here there is no GPU, which Lightning needs for that"
                    )
            return asked

        sizes = {"devices": lambda _: self.ranks, "num_nodes": lambda _: 1}
        change_arguments(connector, "__init__", accelerator=accelerator, strategy=strategy, **sizes)


def validate_when_cut_short(is_cut: Callable[[], bool]) -> None:
    """Make Lightning validate once, when its epoch is cut short.

    It validates after a set number of batches, which such an epoch never reaches. Its callbacks and schedules
    would then fail for want of their metric.
    """
    has_validated = False

    def should_validate(original: Callable[..., bool], loop: Any, *args: Any, **kwargs: Any) -> bool:
        nonlocal has_validated
        if has_validated or not is_cut():
            return original(loop, *args, **kwargs)
        has_validated = True
        return bool(loop.trainer.enable_validation)

    for package in _LIGHTNING:
        register_post_import_hook(
            lambda module: around(module._TrainingEpochLoop, "_should_check_val_fx")(should_validate),
            f"{package}.loops.training_epoch_loop",
        )


def around_deepspeed_step(wrapper: Hook) -> None:
    """Wrap the method in which DeepSpeed's engine clips and steps, on flat partitions of its own."""
    register_post_import_hook(
        lambda module: around(module.DeepSpeedEngine, "_take_model_step")(wrapper), "deepspeed.runtime.engine"
    )


def deepspeed_gradient(engine: Any, parameter: Tensor) -> Tensor | None:
    """Return a parameter's whole and unscaled gradient, if it has one. All ranks must ask together."""
    from deepspeed.utils import safe_get_full_grad

    gradient: Tensor | None = safe_get_full_grad(parameter) if parameter.requires_grad else None
    scale = engine.optimizer.cur_scale if engine.fp16_enabled() else 1
    return None if gradient is None else gradient / scale
