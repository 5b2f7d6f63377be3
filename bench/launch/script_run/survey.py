"""Finds out what a script trains and how: its models, its loader and its strategy, and their memory."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from bench.harness.memory import bytes_behind
from bench.probe.frames import calling_frameworks, script_line
from bench.probe.hooks import BackwardPass, Listener, Loader, Unwatchable, listening
from bench.probe.models import Model, Models, is_wrapper, parameters_of, unwrapped_optimizer
from bench.probe.parallelized import is_parallelized, strategies
from bench.probe.private import fsdp
from bench.probe.private.tensors import local_part
from bench.probe.shards import Shard, assemble, shards_of
from bench.records import Memory, ScriptLoop
from bench.system.tensors import host_bytes, stored_bytes, tensors_among

_FRAMEWORKS = {"transformers": "Trainer", "lightning": "Lightning", "accelerate": "Accelerate"}


class Survey(Listener):
    """Listens from the script's start. `settle` takes stock, once its first step has been made."""

    def __init__(self) -> None:
        self.models: list[Model] = []
        self.optimizers: list[Optimizer] = []
        self.strategy = "none"
        self.first_called: nn.Module | None = None
        self.wraps_at: str | None = None
        self.swapped: list[nn.Module] = []  # the script's DDP models, which have got the backend
        self._found = Models()
        self._until_settled = listening(self._found)
        self._members: set[nn.Module] = set()
        self._frameworks: set[str] | None = None
        self._made_at = WeakIdKeyDictionary()  # by loader
        self._begun = WeakIdKeyDictionary()  # likewise, how often
        self._loader: Loader | None = None  # the one that was last begun before the first pass
        self._exchanges = 0  # in the step that is under way

    def on_new_loader(self, loader: Loader) -> None:
        self._made_at[loader] = script_line()

    def on_iterate(self, loader: Loader, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        self._begun[loader] = self._begun.get(loader, 0) + 1
        if self._frameworks is None:
            self._loader = loader
        return begin()

    def before_backward(self, backward: BackwardPass) -> None:
        if self._frameworks is None:
            self._frameworks = calling_frameworks()
        self._exchanges += any(getattr(model, "require_backward_grad_sync", False) for model in self.swapped)

    def is_last_to_step(self, optimizer: Optimizer, stepped: Sequence[Optimizer]) -> bool:
        """Return whether no other optimizer has yet to apply its part of the last backward pass."""
        done = {id(p) for each in (optimizer, *stepped) for p in parameters_of(each)}
        held = self._found.held_parameters()
        return not any(key not in done and parameter.grad is not None for key, parameter in held.items())

    def settle(self) -> None:
        found = self._found
        self.optimizers = list(dict.fromkeys(map(unwrapped_optimizer, found.optimizers())))
        self.optimizers = [each for each in self.optimizers if "param_groups" in vars(each)]
        self.models = found.held_by(self.optimizers)
        if not self.models and self.first_called is not None:  # DeepSpeed's optimizer has copies of its own
            self.models = [found.model_of(self.first_called)]
        self._members = {module for model in self.models for _, module in model.modules()}
        self.strategy = self._strategy()
        self._until_settled.close()

    def holds(self, module: nn.Module) -> bool:
        return module in self._members

    @property
    def epoch(self) -> int:
        return 0 if self._loader is None else int(self._begun[self._loader]) - 1

    def _strategy(self) -> str:
        if self.swapped:
            return "DDP"
        if any(type(module).__name__ == "DeepSpeedEngine" for module in self._members):
            return "DeepSpeed"
        if any(map(fsdp.is_managed, self._members)):
            return "FSDP"
        if any(map(is_parallelized, self._members)) or any(each.is_method for each in strategies()):
            return "parallelize"
        return "by hand" if dist.is_initialized() and dist.get_world_size() > 1 else "none"

    def loop(self, passes: int) -> ScriptLoop:
        """Describe the loop by the step that has just ended, which had so many passes."""
        exchanges, self._exchanges = self._exchanges, 0
        loader, frameworks = self._loader, self._frameworks or ()
        return ScriptLoop(
            strategy=self.strategy,
            framework=next((name for package, name in _FRAMEWORKS.items() if package in frameworks), None),
            wraps_at=self.wraps_at,
            loader_at=None if loader is None else self._made_at.get(loader),
            loader_workers=None if loader is None else loader.num_workers,
            models=max(1, len(self.models)),
            passes=passes,
            exchanges=exchanges,
        )

    def as_one_module(self) -> nn.Module:
        """Return the models without their wrappers, and together if there are several."""
        cores = [next(m for _, m in model.modules() if not is_wrapper(m)) for model in self.models]
        return cores[0] if len(cores) == 1 else nn.ModuleList(cores)

    # Their tensors.

    def parameters(self) -> list[Shard]:
        """Return this rank's part of each, or none if some cannot be read."""
        try:
            return [shard for shard in shards_of(*self.models).values() if not shard.is_buffer]
        except Unwatchable:
            return []

    @property
    def is_sharded(self) -> bool:
        return self.strategy in ("FSDP", "DeepSpeed")

    def memory(self) -> tuple[Memory, Memory] | None:
        """Return what this rank holds just before an update, and what those tensors need at the least."""
        shards = self.parameters()
        if not shards or self.strategy == "DeepSpeed":  # which keeps gradients where they cannot be found
            return None
        states = (v for each in self.optimizers for state in each.state.values() for v in state.values())
        kinds: list[list[Tensor]] = [
            [shard.weights.values for shard in shards],
            tensors_among(shard.gradient for shard in shards),
            [local_part(tensor) for tensor in tensors_among(states)],
        ]
        needed = (sum(stored_bytes(tensor) for tensor in kind if tensor.dim()) for kind in kinds)
        return Memory(*map(bytes_behind, kinds)), Memory(*needed)

    def gradient_bytes(self) -> int:
        trained = (shard.weights for shard in self.parameters() if shard.held.requires_grad)
        return sum(torch.Size(piece.shape).numel() * piece.values.itemsize for piece in trained)

    def weights_sha256(self) -> str | None:
        """Return the hash of the whole parameters, in their order. If sharded, all ranks must call."""
        shards = self.parameters()
        if not shards or (any(shard.is_sharded for shard in shards) and not dist.is_initialized()):
            return None
        digest = hashlib.sha256()
        for shard in shards:
            whole = shard.weights.values
            if shard.is_sharded:
                # Each byte is zero on the ranks that lack it, and the same on all that have it.
                whole = assemble([shard.weights._replace(values=whole.detach().clone())])
                dist.all_reduce(whole.view(-1).view(torch.uint8), dist.ReduceOp.MAX)
            digest.update(host_bytes(whole).data)
        return digest.hexdigest()
