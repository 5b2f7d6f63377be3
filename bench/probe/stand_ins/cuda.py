"""Runs a script that names `cuda` and `nccl` on the CPU, or with all ranks on one GPU.

It serves only where the simulated GPUs cannot, or were declined. A function mode moves whatever is meant for
a GPU to the device that there is, and gloo takes NCCL's place. When the script itself asks about CUDA, it is
told of the GPUs that it expects. Libraries are told the truth, and so take their paths for the CPU.
"""

import sys
import time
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

from bench.probe.frames import caller, is_script
from bench.probe.private.tensors import PARSE_TO
from bench.probe.stand_ins import ON_CPU, STAND_IN
from bench.probe.stand_ins.shared_gpu import share_the_first_gpu
from bench.system.patching import around, change_arguments, once_imported

_SHARED = "The ranks shared one GPU."
_GLOO = "Gloo stood in for NCCL."


class StandIn(TorchFunctionMode):
    """Lets a script see `gpus_seen` GPUs where it has `gpus`. It says what it replaced in `notes`."""

    def __init__(self, gpus: int, gpus_seen: int, notes: dict[str, str]) -> None:
        super().__init__()
        self._gpus = gpus
        self._gpus_seen = gpus_seen
        self._notes = notes
        self.has_moved = False  # anything that was meant for a GPU
        self._device = torch.device("cuda", 0) if gpus else torch.device("cpu")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.device:  # a script may ask what type it is
            return function("cuda", *args) if args and type(args[0]) is int else function(*args, **kwargs)
        if function is Tensor.cuda:
            return args[0].to(self.mapped("cuda"))
        if "device" in kwargs:
            kwargs = kwargs | {"device": self.mapped(kwargs["device"])}
        elif function is Tensor.to and len(args) > 1:
            args = (args[0], self.mapped(args[1]), *args[2:])
        elif function is PARSE_TO and args:  # as Module.to calls it
            args = (self.mapped(args[0]), *args[1:])
        if not self._gpus:
            if function is Tensor.pin_memory:
                return args[0]
            if function is Tensor.record_stream:
                return None
            if kwargs.get("pin_memory"):
                kwargs = kwargs | {"pin_memory": False}
        return function(*args, **kwargs)

    def mapped(self, device: Any) -> Any:
        """Return the stand-in if `device` names a GPU, and otherwise `device` itself."""
        if type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda")):
            self._notes[f"{STAND_IN} device"] = _SHARED if self._gpus else ON_CPU
            self.has_moved = True
            return self._device
        return device

    def install(self) -> None:
        """Patch the functions that take a device or a backend out of a mode's sight."""
        replace_nccl(self._notes)
        self._pretend_to_the_script()
        change_arguments(torch, "set_default_device", device=self.mapped)
        change_arguments(torch, "load", map_location=self._map_location)
        change_arguments(
            DistributedDataParallel, "__init__", device_ids=self._device_ids, output_device=_none
        )
        once_imported("torch.distributed.fsdp", self._on_fsdp)
        if self._gpus:
            share_the_first_gpu()
        else:
            change_arguments(device_mesh.DeviceMesh, "__init__", device_type=lambda _: "cpu")
            for kind in (torch.cuda.Stream, torch.cuda.Event):
                around(kind, "__new__")(_new_queue)

    def _device_ids(self, given: Any) -> list[int] | None:
        """Keep DDP's `device_ids` where there is a GPU, since it then moves the inputs there."""
        return [0] if given and self._gpus else None

    def _on_fsdp(self, fsdp: ModuleType) -> None:
        change_arguments(
            fsdp.FullyShardedDataParallel, "__init__", device_id=lambda id: self.mapped(id) or self._device
        )

    def _map_location(self, given: Any) -> Any:
        if isinstance(given, dict):
            return self._device
        if given is None and not self._gpus:  # the file may be from a GPU
            return self._device
        return self.mapped(given)

    def _pretend_to_the_script(self) -> None:
        answers: dict[str, Any] = {"device_count": self._gpus_seen}
        if not self._gpus:
            answers |= _ANSWERS_WITHOUT_A_GPU
        for library in (torch.cuda, torch.accelerator):
            for name, answer in answers.items():
                if hasattr(library, name):
                    setattr(library, name, _for_the_script(getattr(library, name), answer))


def replace_nccl(notes: dict[str, str]) -> None:
    """Give gloo to a script that asks for NCCL, and then say so in `notes`."""

    def backend(name: str | None) -> str:
        if "nccl" in str(name).lower():
            notes[f"{STAND_IN} transport"] = _GLOO
        return "gloo"

    options = {"backend": backend, "pg_options": _none, "device_id": _none}
    change_arguments(distributed_c10d, "init_process_group", dist, device_mesh, **options)
    change_arguments(distributed_c10d, "new_group", dist, device_mesh, **options)
    change_arguments(distributed_c10d, "barrier", dist, device_ids=_none)


class _Done:
    """Stands for a stream or an event. The CPU does all work at once, and leaves nothing to wait for."""

    def __init__(self) -> None:
        self._recorded_at = time.perf_counter()

    def record(self, *_: object, **__: object) -> None:
        self._recorded_at = time.perf_counter()

    def record_event(self, event: "_Done | None" = None) -> "_Done":
        event = event or _Done()
        event.record()
        return event

    def elapsed_time(self, end: "_Done") -> float:
        return 1000 * (end._recorded_at - self._recorded_at)

    def query(self) -> bool:
        return True

    def synchronize(self, *_: object, **__: object) -> None:
        pass

    wait = wait_event = wait_stream = synchronize


def _new_queue(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    return _Done() if is_script(caller().f_code.co_filename) else original(*arguments, **named)


_MEMORY = psutil.virtual_memory().total
_ANSWERS_WITHOUT_A_GPU = {
    **dict.fromkeys(["is_available", "is_bf16_supported"], True),
    **dict.fromkeys(["set_device", "set_device_index", "set_device_idx", "synchronize", "empty_cache"]),
    **dict.fromkeys(["reset_peak_memory_stats", "reset_max_memory_allocated", "set_rng_state"]),
    **dict.fromkeys(["current_device", "current_device_index", "current_device_idx"], 0),
    **dict.fromkeys(
        ["memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"], 0
    ),
    **dict.fromkeys(["current_stream", "default_stream"], _Done()),
    "stream": nullcontext(),
    "current_accelerator": torch.device("cuda"),
    "get_device_name": "CPU",
    "get_device_capability": (8, 0),
    "get_device_properties": SimpleNamespace(name="CPU", total_memory=_MEMORY, major=8, minor=0),
    "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    "mem_get_info": (_MEMORY, _MEMORY),
}


def _for_the_script(original: Callable[..., Any], answer: Any) -> Any:
    """Wrap a function so that a call from the script's own code gets `answer`."""

    @wraps(original)
    def ask(*arguments: Any, **named: Any) -> Any:
        return answer if is_script(sys._getframe(1).f_code.co_filename) else original(*arguments, **named)

    return ask


def _none(given: object) -> None:
    return None
