"""Runs a script that names `cuda` and `nccl` with too few GPUs: on the CPU, or all on the first.

A function mode moves whatever is meant for a GPU to the device that there is, and gloo takes NCCL's place.
When the script itself asks about CUDA, it is told of the GPUs that it expects. Libraries are told the truth,
and so take their paths for the CPU.
"""

import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from types import ModuleType, SimpleNamespace
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import device_mesh, distributed_c10d
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from bench.probe.frames import is_script
from bench.probe.private.cuda import DEVICE_INDEX, modules_that_index_devices
from bench.probe.private.distributed import FUNCTIONAL_COLLECTIVES, REFUSE_SYNC_BATCH_NORM
from bench.probe.private.modules import local_batch_norm
from bench.probe.private.tensors import PARSE_TO
from bench.probe.stand_ins import ON_CPU, STAND_IN
from bench.system.patching import around, change_arguments, mend_staged_reduce_scatter, once_imported

_SHARED = "The ranks shared one GPU."
_GLOO = "Gloo stood in for NCCL."
_GATHERS = ("all_gather_single", "all_gather_into_tensor")
_SCATTERS = ("reduce_scatter_single", "reduce_scatter_tensor")
# DTensor's collectives. Given a GPU's tensor, gloo takes its address for the host's and dies of SIGSEGV.
_FUNCTIONAL = (
    *("all_gather_into_tensor", "all_gather_into_tensor_coalesced"),
    *("reduce_scatter_tensor", "reduce_scatter_tensor_coalesced"),
    "all_reduce_coalesced",
)
_libraries: list[torch.library.Library] = []  # torch takes a library's kernels back when it is freed


class StandIn(TorchFunctionMode):
    """Lets a script see `gpus_seen` GPUs where it has `gpus`. It says what it replaced in `notes`."""

    def __init__(self, gpus: int, gpus_seen: int, notes: dict[str, str]) -> None:
        super().__init__()
        self._gpus = gpus
        self._gpus_seen = gpus_seen
        self._notes = notes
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
            if function in (Tensor.pin_memory, Tensor.record_stream):
                return args[0]
            if kwargs.get("pin_memory"):
                kwargs = kwargs | {"pin_memory": False}
        return function(*args, **kwargs)

    def mapped(self, device: Any) -> Any:
        """Return the stand-in if `device` names a GPU, and otherwise `device` itself."""
        if type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda")):
            self._notes[f"{STAND_IN} device"] = _SHARED if self._gpus else ON_CPU
            return self._device
        return device

    def install(self) -> None:
        """Patch the functions that take a device or a backend out of a mode's sight."""
        self._replace_nccl()
        self._pretend_to_the_script()
        change_arguments(torch, "set_default_device", device=self.mapped)
        change_arguments(torch, "load", map_location=self._map_location)
        change_arguments(
            DistributedDataParallel, "__init__", device_ids=self._device_ids, output_device=_none
        )
        once_imported("torch.distributed.fsdp", self._on_fsdp)
        if self._gpus:
            _share_the_first_gpu()
        else:
            around(*REFUSE_SYNC_BATCH_NORM)(lambda *_: None)
            around(nn.SyncBatchNorm, "forward")(_sync_batch_norm)
            change_arguments(device_mesh.DeviceMesh, "__init__", device_type=lambda _: "cpu")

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
        answers: dict[str, Any] = {"device_count": self._gpus_seen}
        if not self._gpus:
            answers |= _ANSWERS_WITHOUT_A_GPU
            for kind in (torch.cuda.Stream, torch.cuda.Event, torch.cuda.device):
                kind.__new__ = _for_the_script(kind.__new__, _Idle())  # type: ignore[method-assign]
        for library in (torch.cuda, torch.accelerator):
            for name, answer in answers.items():
                if hasattr(library, name):
                    setattr(library, name, _for_the_script(getattr(library, name), answer))


class _Idle(nullcontext[None]):
    """Stands in for a stream, an event or a device's context, and does nothing."""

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
    """Wrap a function so that a call from the script's own code gets `answer`."""

    @wraps(original)
    def ask(*arguments: Any, **named: Any) -> Any:
        if is_script(sys._getframe(1).f_code.co_filename):
            return answer
        return original(arguments[0]) if original is object.__new__ else original(*arguments, **named)

    return ask


def _none(given: object) -> None:
    return None


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce through which gradients flow."""

    @staticmethod
    def forward(context: Any, values: Tensor, group: Any) -> Tensor:
        context.group = group
        total = values.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradients[0].contiguous(), context.group), None


def _sync_batch_norm(_: Callable[..., Tensor], layer: Any, batch: Tensor) -> Tensor:
    """Do the forward pass of SyncBatchNorm in plain operations, since torch's own refuses the CPU."""
    if not (layer.training and dist.is_initialized() and dist.get_world_size(layer.process_group) > 1):
        return local_batch_norm(layer, batch)  # the original refuses a group of one rank too
    rows = batch.movedim(1, -1).double()
    flat = rows.flatten(0, -2)
    own = torch.stack([flat.sum(0), flat.square().sum(0), flat.new_full(flat.shape[1:], len(flat))])
    total, squares, count = _SumOverRanks.apply(own, layer.process_group)
    mean = total / count
    variance = squares / count - mean.square()
    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked += 1
            momentum = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean.to(layer.running_mean), momentum)
            layer.running_var.lerp_((variance * count / (count - 1)).to(layer.running_var), momentum)
    result = (rows - mean) * (variance + layer.eps).rsqrt()
    if layer.weight is not None:
        result = result * layer.weight
    if layer.bias is not None:
        result = result + layer.bias
    normalized: Tensor = result.to(batch.dtype).movedim(-1, 1).contiguous()
    return normalized


def _share_the_first_gpu() -> None:
    """Send every rank to the first GPU, and make gloo take the collectives that NCCL would have."""
    for module in modules_that_index_devices():
        # Every function of torch's that takes a GPU finds its index through this. A negative one is no GPU.
        around(module, DEVICE_INDEX)(lambda original, *args, **named: min(original(*args, **named), 0))
    for name in (name for name in (*_GATHERS, *_SCATTERS) if hasattr(dist, name)):
        around(distributed_c10d, name, dist)(_with_flat_tensors)
    library = torch.library.Library(FUNCTIONAL_COLLECTIVES, "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
        for name in _FUNCTIONAL:
            library.impl(name, _through_the_host(name), "CUDA")
    once_imported("deepspeed.runtime.engine", lambda _: mend_staged_reduce_scatter())


def _with_flat_tensors(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Flatten a collective's tensors. NCCL asks only for their sizes to fit, and gloo also their shapes."""

    def flat(value: Any) -> Any:
        return value.view(-1) if isinstance(value, Tensor) else value

    tensors = [value for value in (*arguments, *named.values()) if isinstance(value, Tensor)]
    if not all(tensor.is_contiguous() for tensor in tensors):
        return original(*arguments, **named)
    return original(*map(flat, arguments), **{key: flat(value) for key, value in named.items()})


def _through_the_host(name: str) -> Callable[..., Any]:
    """Return a CUDA kernel for a functional collective, which runs it on copies in host memory."""

    def kernel(given: Tensor | list[Tensor], *arguments: Any) -> Any:
        operations = getattr(torch.ops, FUNCTIONAL_COLLECTIVES)
        collective = getattr(operations, name)
        if isinstance(given, Tensor):
            return operations.wait_tensor(collective(given.cpu(), *arguments)).to(given.device)
        results = collective([tensor.cpu() for tensor in given], *arguments)
        return [operations.wait_tensor(result).to(given[0].device) for result in results]

    return kernel
