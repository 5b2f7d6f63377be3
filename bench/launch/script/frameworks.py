"""What each framework needs to run as ranks, or as their twin. Only the script imports it."""

import os
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from wrapt import register_post_import_hook

from bench.launch.script.stand_in import ON_CPU
from bench.system.patching import around, change_arguments
from bench.verify.twin.frames import is_script
from bench.verify.twin.messages import STAND_IN, Side
from bench.verify.twin.probe import Probe

_EAGER = "torch.compile ran as eager code on both sides, so the compiler's own output was not checked."
# Accelerate sets one of these as soon as it is asked for the strategy, whichever way it is asked.
_ACCELERATE_STRATEGIES = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron_LM",
}


def install(probe: Probe) -> None:
    @around(torch, "compile")
    def _(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        torch.compiler.set_stance("force_eager")  # compiled code passes the probe's hooks by
        compiled = original(*arguments, **named)
        if is_script(sys._getframe(2).f_code.co_filename) or isinstance(compiled, torch.nn.Module):
            probe.notes[f"{STAND_IN} compiler"] = _EAGER
        return compiled

    # As with TF32 on a GPU, a lower setting lets some CPUs round float32's products to fewer bits.
    change_arguments(torch, "set_float32_matmul_precision", precision=lambda _: "highest")

    hooks = {
        "deepspeed.runtime.engine": _deepspeed_engine,
        "deepspeed.comm.torch": _deepspeed_transport,
        "transformers.training_args": _training_arguments,
        "accelerate.accelerator": _accelerator,
    }
    for package in ("lightning.pytorch", "pytorch_lightning"):
        hooks[f"{package}.trainer.connectors.accelerator_connector"] = _lightning
        hooks[f"{package}.loops.training_epoch_loop"] = _lightning_epoch
    for package in ("lightning.fabric", "lightning_fabric"):
        hooks[f"{package}.connector"] = _lightning
    for module, hook in hooks.items():
        register_post_import_hook(partial(hook, probe), module)


def _on_cpu(probe: Probe) -> None:
    probe.notes[f"{STAND_IN} device"] = ON_CPU


def _refuse_other_strategy(probe: Probe, asked: str, instead: str) -> None:
    """Much that is right under DDP is wrong when the model is sharded, so a verdict on that would mislead."""
    if probe.spec.side == Side.RANKS:
        remedy = "" if probe.spec.gpus else " Check it on a machine with a GPU for each rank."
        probe.give_up(f"it asks for {asked}, but here {instead}.{remedy}")


def _deepspeed_engine(probe: Probe, module: ModuleType) -> None:
    around(module.DeepSpeedEngine, "_take_model_step")(probe.engine_step)


def _deepspeed_transport(probe: Probe, module: ModuleType) -> None:
    """It would spend minutes on compiling an all-reduce in shared memory, which the twin would then share."""
    around(module, "build_shm_op")(lambda _: None)


def _training_arguments(probe: Probe, module: ModuleType) -> None:
    @around(module.TrainingArguments, "__post_init__")
    def _(original: Callable[[Any], None], arguments: Any) -> None:
        arguments.report_to, arguments.push_to_hub = "none", False
        if not (probe.spec.gpus or arguments.use_cpu):
            _on_cpu(probe)
            arguments.use_cpu, arguments.tf32, arguments.ddp_backend = True, None, None
            arguments.fp16 = arguments.bf16 = False
        original(arguments)


def _accelerator(probe: Probe, module: ModuleType) -> None:
    def precision(asked: str | None) -> str | None:
        if asked != "fp16" or probe.spec.gpus:
            return asked
        _on_cpu(probe)
        return "no"

    around(module.Accelerator, "init_trackers")(lambda *_, **__: None)
    change_arguments(module.Accelerator, "__init__", mixed_precision=precision)

    @around(module.Accelerator, "__init__")
    def _(original: Callable[..., None], accelerator: Any, *arguments: Any, **named: Any) -> None:
        original(accelerator, *arguments, **named)
        asked = [name for key, name in _ACCELERATE_STRATEGIES.items() if os.getenv(key, "").lower() == "true"]
        if asked and accelerator.distributed_type.value not in map(str.upper, asked):
            _refuse_other_strategy(probe, asked[0], "Accelerate would train it under DDP instead")


def _lightning_epoch(probe: Probe, module: ModuleType) -> None:
    """Lightning validates after a set number of batches, which an epoch that is cut short never reaches.

    Its callbacks and schedules would then fail for want of their metric, so it validates at the cut.
    """
    has_validated = False

    @around(module._TrainingEpochLoop, "_should_check_val_fx")
    def _(original: Callable[..., bool], loop: Any, *arguments: Any, **named: Any) -> bool:
        nonlocal has_validated
        if has_validated or probe.step < probe.spec.steps:
            return original(loop, *arguments, **named)
        has_validated = True
        return bool(loop.trainer.enable_validation)


def _lightning(probe: Probe, module: ModuleType) -> None:
    def accelerator(asked: Any) -> Any:
        if probe.spec.gpus or asked not in ("gpu", "cuda"):
            return asked
        _on_cpu(probe)
        return "cpu"

    def strategy(asked: Any) -> Any:
        name = (asked if isinstance(asked, str) else type(asked).__name__).lower()
        for word, sharded in (("fsdp", "FSDP"), ("deepspeed", "DeepSpeed")):
            if name.startswith(word) and not probe.spec.gpus:
                _refuse_other_strategy(probe, sharded, "there is no GPU, which Lightning needs for that")
        return asked

    connector = getattr(module, "_AcceleratorConnector", None) or module._Connector
    sizes = {"devices": lambda _: probe.spec.ranks, "num_nodes": lambda _: 1}
    change_arguments(connector, "__init__", accelerator=accelerator, strategy=strategy, **sizes)
