"""What Accelerate, the Trainer, Lightning and DeepSpeed need to run as the ranks that Lockstep has launched.

Each patch waits until the script imports its framework, so Lockstep itself imports none of them.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from torch import Tensor

from bench.probe.hooks import Hook
from bench.system.patching import around, once_imported

# The method in which DeepSpeed's engine clips and steps, on flat partitions of its own.
DEEPSPEED_STEP = ("deepspeed.runtime.engine:DeepSpeedEngine", "_take_model_step")


def patch_once_imported(owner: str, name: str, wrapper: Hook) -> None:
    """Wrap a function of a module, or of a class that is given as "module:Class"."""
    once_imported(owner.partition(":")[0], lambda _: around(resolve_name(owner), name)(wrapper))


@dataclass
class FrameworkAdapters:
    """Fits a framework's settings to the launch's ranks and GPUs, and switches its trackers off."""

    ranks: int
    has_gpus: bool
    on_cpu: Callable[[], None]  # told that the CPU takes the place of a GPU that the script asked for
    on_other_strategy: Callable[[str], None]  # told which strategy the script asked for, and will not get
    is_cut_short: Callable[[], bool]  # says whether the epoch is being ended early
    nodes: int = 1  # each of which has `ranks`
    _has_validated: bool = False

    def install(self) -> None:
        # DeepSpeed would spend minutes on compiling an all-reduce in shared memory, which a twin would share.
        patch_once_imported("deepspeed.comm.torch", "build_shm_op", lambda _: None)
        patch_once_imported("transformers.training_args:TrainingArguments", "__post_init__", self._trainer)
        patch_once_imported("accelerate.accelerator:Accelerator", "__init__", self._accelerate)
        patch_once_imported("accelerate.accelerator:Accelerator", "init_trackers", lambda *_, **__: None)
        for package in ("lightning.fabric", "lightning_fabric"):
            patch_once_imported(f"{package}.connector:_Connector", "__init__", self._lightning)
        for package in ("lightning.pytorch", "pytorch_lightning"):
            connector = f"{package}.trainer.connectors.accelerator_connector:_AcceleratorConnector"
            patch_once_imported(connector, "__init__", self._lightning)
            loop = f"{package}.loops.training_epoch_loop:_TrainingEpochLoop"
            patch_once_imported(loop, "_should_check_val_fx", self._should_validate)

    def _trainer(self, original: Hook, arguments: Any) -> None:
        arguments.report_to = "none"
        arguments.push_to_hub = False
        if not (self.has_gpus or arguments.use_cpu):
            self.on_cpu()
            arguments.use_cpu = True
            arguments.tf32 = arguments.ddp_backend = None
            arguments.fp16 = arguments.bf16 = False
        original(arguments)

    def _accelerate(self, original: Hook, accelerator: Any, *args: Any, **settings: Any) -> None:
        if settings.get("mixed_precision") == "fp16" and not self.has_gpus:
            self.on_cpu()
            settings["mixed_precision"] = "no"
        original(accelerator, *args, **settings)
        # Accelerate sets a variable as soon as it is asked for a strategy, whichever way it is asked.
        strategies = ("DeepSpeed", "FSDP", "Megatron_LM")
        asked = [s for s in strategies if os.getenv(f"ACCELERATE_USE_{s.upper()}", "").lower() == "true"]
        if asked and accelerator.distributed_type.value not in map(str.upper, asked):
            self.on_other_strategy(f"{asked[0]}, but here Accelerate would train it under DDP instead")

    def _lightning(self, original: Hook, connector: Any, **settings: Any) -> None:
        if settings["accelerator"] in ("gpu", "cuda") and not self.has_gpus:
            self.on_cpu()
            settings["accelerator"] = "cpu"
        strategy = settings["strategy"]
        name = strategy if isinstance(strategy, str) else type(strategy).__name__
        for sharded in ("FSDP", "DeepSpeed"):
            if name.lower().startswith(sharded.lower()) and not self.has_gpus:
                self.on_other_strategy(f"{sharded}, but here there is no GPU, which Lightning needs for that")
        original(connector, **settings | {"devices": self.ranks, "num_nodes": self.nodes})

    def _should_validate(self, original: Hook, loop: Any, *args: Any, **kwargs: Any) -> Any:
        """Make Lightning validate once, when its epoch is cut short.

        It validates after a set number of batches, which such an epoch never reaches. Its callbacks and
        schedules would then fail for want of their metric.
        """
        if self._has_validated or not self.is_cut_short():
            return original(loop, *args, **kwargs)
        self._has_validated = True
        return loop.trainer.enable_validation


def deepspeed_gradient(engine: Any, parameter: Tensor) -> Tensor | None:
    """Return a parameter's whole and unscaled gradient, if it has one. All ranks must ask together."""
    from deepspeed.utils import safe_get_full_grad

    gradient: Tensor | None = safe_get_full_grad(parameter) if parameter.requires_grad else None
    scale = engine.optimizer.cur_scale if engine.fp16_enabled() else 1
    return None if gradient is None else gradient / scale
