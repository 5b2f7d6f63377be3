"""The exchange that one of a script's DDP wrappers has been given, and what a run may ask about it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState
from torch.nn.parallel import DistributedDataParallel

from bench.errors import BadInput
from bench.parallel.barrier import Barrier
from bench.parallel.wrapper.entry import flaws
from bench.probe.private.reducer import bound_to_reducer
from bench.records import CrossBarrier

SHORT_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Wording:
    """How messages name the user's choice, which is made by keys in a run and by keywords in a script."""

    backend: str  # such as backend=bucketed
    keep_ddp: str  # the way back to DDP's own exchange, as words that follow "or"

    def refusal(self, reason: str) -> BadInput:
        """Return the error for a `reason` whose last sentence is a fix without its full stop."""
        return BadInput(f"{self.backend} cannot take DDP's place: {reason}, or {self.keep_ddp}.")


class ScriptExchange:
    """An exchange by DDP's own reducer. It never refers to the wrapper, so that the script can free that."""

    def __init__(self, wording: Wording, keeps_hook: bool = False) -> None:
        self.wording = wording
        self.keeps_hook = keeps_hook  # a communication hook that the script registers
        self.barrier = Barrier()
        self.compressed_to: torch.dtype | None = None
        self.is_lossy = False
        self._notes: list[str] = []

    def notes(self) -> list[str]:
        return list(self._notes)

    def cross_barrier(self) -> CrossBarrier | None:
        return None

    def see_hook(self, name: str, state: object) -> None:
        """Note the script's own communication hook. Only of torch's hooks is it known what they lose."""
        if self.keeps_hook:
            self.compressed_to = next((dtype for word, dtype in SHORT_TYPES.items() if word in name), None)
            self.is_lossy = isinstance(state, PowerSGDState) or name.startswith("quantization")
        else:
            self.note(
                f"The script's communication hook {name} was left out, since {self.wording.backend} makes "
                "the exchange."
            )

    def note(self, text: str) -> None:
        self._notes.append(text)


class OwnExchange(ScriptExchange, ABC):
    """An exchange that takes the reducer's place. It is the reducer's `Successor`."""

    @abstractmethod
    def forward(self, wrapper: DistributedDataParallel, /, *inputs: Any, **named: Any) -> Any:
        """Call the wrapper's module. DDP has moved the inputs, and broadcast the buffers."""

    @abstractmethod
    def expect_backward(self, outputs: list[Tensor]) -> None:
        """Have the next backward pass that gives the model a gradient end with an exchange."""

    def refuse(self, name: str) -> BadInput:
        return self.wording.refusal(f"the script uses {name} of DDP's reducer. Leave that out")


@dataclass(frozen=True)
class Swapped:
    """One of the script's DDP wrappers, and what is known so far of its exchange."""

    model: DistributedDataParallel  # the object that the script holds
    _exchange: ScriptExchange

    @property
    def barrier(self) -> Barrier:
        return self._exchange.barrier

    @property
    def compressed_to(self) -> torch.dtype | None:
        """The type in which gradients travel, by our choice or by a hook that the script registers later."""
        return self._exchange.compressed_to

    @property
    def is_lossy(self) -> bool:
        """Whether the exchange loses more than that rounding, as PowerSGD does."""
        return self._exchange.is_lossy

    @property
    def notes(self) -> list[str]:
        """What went otherwise than under the script's own DDP, in whole sentences."""
        return self._exchange.notes()

    def cross_barrier(self) -> CrossBarrier | None:
        """Return how many steps have crossed the barrier, or None under a backend that cannot."""
        return self._exchange.cross_barrier()


def refuse_unfit(wrapper: DistributedDataParallel, wording: Wording, keeps_reducer: bool = False) -> None:
    """Refuse a wrapper that does more than to average all gradients over all ranks."""
    for reason in _obstacles(wrapper, keeps_reducer):
        raise wording.refusal(reason)


def _obstacles(wrapper: DistributedDataParallel, keeps_reducer: bool) -> Iterator[str]:
    ranks, world = wrapper.process_group.size(), dist.get_world_size()
    if ranks != world:
        yield f"it averages over {ranks} of the {world} ranks. Leave process_group and device_mesh out"
    for feature in bound_to_reducer(wrapper):
        yield f"it has {feature}. Leave that out"
    if not keeps_reducer:
        for name, parameter in wrapper.module.named_parameters():
            if parameter.requires_grad and name in wrapper.parameters_to_ignore:
                yield f"it is told to ignore {name}. Keep that outside the model"
        yield from flaws(wrapper.module)
