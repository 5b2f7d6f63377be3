"""Runs a script that names `cuda` and `nccl` with too few GPUs: on the CPU, or all on the first."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from types import ModuleType, SimpleNamespace
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import device_mesh, distributed_c10d
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from wrapt import register_post_import_hook

from bench.launch.script import sync_batch_norm
from bench.probe.stand_ins import shared_gpu
from bench.system.patching import change_arguments
from bench.verify.twin.frames import is_script
from bench.verify.twin.messages import STAND_IN, ProbeSpec

ON_CPU = "The CPU stood in for the GPUs, with CUDA's autocast and gradient scaler off."
_SHARED = "The ranks shared one GPU."
_GLOO = "Gloo stood in for NCCL."
_TAKE_A_DEVICE_FIRST = (Tensor.to, torch._C._nn._parse_to)


class StandIn(TorchFunctionMode):
    def __init__(self, spec: ProbeSpec, notes: dict[str, str]) -> None:
        super().__init__()
        self._spec, self._notes = spec, notes
        self._device = torch.device("cuda", 0) if spec.gpus else torch.device("cpu")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.device:  # a script may ask what type it is
            return function("cuda", *args) if args and type(args[0]) is int else function(*args, **kwargs)
        if function is Tensor.cuda:
            return args[0].to(self.mapped("cuda"))
        if "device" in kwargs:
            kwargs = kwargs | {"device": self.mapped(kwargs["device"])}
        elif function in _TAKE_A_DEVICE_FIRST and len(args) > (place := int(function is Tensor.to)):
            args = (*args[:place], self.mapped(args[place]), *args[place + 1 :])
        if not self._spec.gpus:
            if function in (Tensor.pin_memory, Tensor.record_stream):
                return args[0]
            if kwargs.get("pin_memory"):
                kwargs = kwargs | {"pin_memory": False}
        return function(*args, **kwargs)

    def mapped(self, device: Any) -> Any:
        if type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda")):
            self._notes[f"{STAND_IN} device"] = _SHARED if self._spec.gpus else ON_CPU
            return self._device
        return device

    def install(self) -> None:
        self._replace_nccl()
        self._pretend_to_the_script()
        change_arguments(torch, "set_default_device", device=self.mapped)
        change_arguments(torch, "load", map_location=self._map_location)
        change_arguments(
            DistributedDataParallel, "__init__", device_ids=self._device_ids, output_device=_none
        )
        register_post_import_hook(self._on_fsdp, "torch.distributed.fsdp")
        if self._spec.gpus:
            shared_gpu.install()
        else:
            sync_batch_norm.install()
            change_arguments(device_mesh.DeviceMesh, "__init__", device_type=lambda _: "cpu")

    def _device_ids(self, given: Any) -> list[int] | None:
        """With them, DDP moves the inputs to the GPU."""
        return [0] if given and self._spec.gpus else None

    def _on_fsdp(self, fsdp: ModuleType) -> None:
        change_arguments(
            fsdp.FullyShardedDataParallel, "__init__", device_id=lambda id: self.mapped(id) or self._device
        )

    def _map_location(self, given: Any) -> Any:
        if isinstance(given, dict):
            return self._device
        if given is None and not self._spec.gpus:  # the file may be from a GPU
            return self._device
        return self.mapped(given)

    def _replace_nccl(self) -> None:
        def backend(name: str | None) -> str:
            if "nccl" in str(name).lower():
                self._notes[f"{STAND_IN} transport"] = _GLOO
            return "gloo"

        options = {"backend": backend, "pg_options": _none, "device_id": _none}
        change_arguments(distributed_c10d, "init_process_group", dist, device_mesh, **options)
        change_arguments(distributed_c10d, "new_group", dist, device_mesh, **options)
        change_arguments(distributed_c10d, "barrier", dist, device_ids=_none)

    def _pretend_to_the_script(self) -> None:
        """Libraries are told the truth, and so take their paths for the CPU."""
        answers: dict[str, Any] = {"device_count": self._spec.gpus_seen}
        if not self._spec.gpus:
            answers |= _ANSWERS_WITHOUT_A_GPU
            for kind in (torch.cuda.Stream, torch.cuda.Event, torch.cuda.device):
                kind.__new__ = _for_the_script(kind.__new__, _Idle())  # type: ignore[method-assign]
        for library in (torch.cuda, torch.accelerator):
            for name, answer in answers.items():
                if hasattr(library, name):
                    setattr(library, name, _for_the_script(getattr(library, name), answer))


class _Idle(nullcontext[None]):
    """A stream, an event or a device's context."""

    def __getattr__(self, name: str) -> Callable[..., float]:
        return lambda *_, **__: 1.0  # such as an elapsed time, by which a script may divide


_MEMORY = psutil.virtual_memory().total
_ANSWERS_WITHOUT_A_GPU = {
    **dict.fromkeys(["is_available", "is_bf16_supported"], True),
    **dict.fromkeys(["set_device", "set_device_index", "set_device_idx", "synchronize", "empty_cache"]),
    **dict.fromkeys(["reset_peak_memory_stats", "reset_max_memory_allocated", "set_rng_state"]),
    **dict.fromkeys(["current_device", "current_device_index", "current_device_idx"], 0),
    **dict.fromkeys(
        ["memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"], 0
    ),
    **dict.fromkeys(["stream", "current_stream", "default_stream"], _Idle()),
    "current_accelerator": torch.device("cuda"),
    "get_device_name": "CPU",
    "get_device_capability": (8, 0),
    "get_device_properties": SimpleNamespace(name="CPU", total_memory=_MEMORY, major=8, minor=0),
    "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    "mem_get_info": (_MEMORY, _MEMORY),
}


def _for_the_script(original: Callable[..., Any], answer: Any) -> Any:
    @wraps(original)
    def ask(*arguments: Any, **named: Any) -> Any:
        if is_script(sys._getframe(1).f_code.co_filename):
            return answer
        return original(arguments[0]) if original is object.__new__ else original(*arguments, **named)

    return ask


def _none(given: object) -> None:
    return None
