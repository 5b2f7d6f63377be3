"""Plans that draw samples as a training script would, whether the script is right or wrong.

Under `sampler=...` each rank has a real `DataLoader` over the samples' indices, seeded as the script would
seed it. Any process can run any rank's loader again, so these steps are replayed like all others.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, Sampler, TensorDataset

from bench.config.schema import Config
from bench.errors import BadInput
from bench.harness.workloads.plan import Indices, Plan, SeededSource, Slot

# A loader's order does not depend on its batch size.
_BATCH = 4096
# The verifier lags, so a few orders are kept. An older epoch is drawn again from the start.
_EPOCHS_KEPT = 4


def validate_sampler(config: Config) -> None:
    """Refuse the keys that a real DataLoader's sampler cannot honour."""
    if config.sampler == "seeded":
        return
    key = f"sampler={config.sampler}"
    unit = config.batch_size * config.world_size
    if config.samples_per_step % unit:
        raise BadInput(
            f"{key} gives all ranks equal shares. Use a global_batch that is a multiple of {unit}."
        )
    if not config.shuffle:
        raise BadInput("shuffle=false applies only to sampler=seeded. Leave it out, or use sampler=in_order.")
    if config.reduction == "exact":
        raise BadInput(f"{key} draws by rank, and so does not go with reduction=exact. Use sampler=seeded.")
    if config.adaptive_batch:
        raise BadInput(
            f"{key} has one batch size, and so does not go with adaptive_batch=true. Leave it out."
        )


class _RankLoader:
    """One rank's `DataLoader`, with a state of torch's global generator that it has to itself."""

    def __init__(self, config: Config, samples: int, rank: int) -> None:
        kind = config.sampler
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed + rank if kind == "rank_seed" else config.seed)
            if kind == "extra_call" and rank == 0:
                torch.rand(())
            self._random_state = torch.get_rng_state()
        data = TensorDataset(torch.arange(samples))
        if kind == "distributed":
            sampler: Sampler[int] = DistributedSampler(data, config.world_size, rank, seed=config.seed)
            self._loader = DataLoader(data, _BATCH, sampler=sampler)
        else:
            own = torch.Generator().manual_seed(config.seed + rank) if kind == "rank_generator" else None
            self._loader = DataLoader(data, _BATCH, shuffle=kind != "in_order", generator=own)
        self._orders: dict[int, Indices] = {}
        self._next_epoch = 0

    def has_forgotten(self, epoch: int) -> bool:
        return epoch < self._next_epoch - _EPOCHS_KEPT

    def order(self, epoch: int) -> Indices:
        """Run the loader up to this epoch, and return the indices that it gives in it."""
        while epoch not in self._orders:
            if isinstance(self._loader.sampler, DistributedSampler):
                self._loader.sampler.set_epoch(self._next_epoch)
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(self._random_state)
                self._orders[self._next_epoch] = np.concatenate([batch.numpy() for (batch,) in self._loader])
                self._random_state = torch.get_rng_state()
            self._orders.pop(self._next_epoch - _EPOCHS_KEPT, None)
            self._next_epoch += 1
        return self._orders[epoch]


@dataclass(frozen=True)
class _LoaderSource(SeededSource):
    """Takes each rank's samples from its own loader. The seeds are the usual ones."""

    _loaders: dict[int, _RankLoader] = field(default_factory=dict)

    def indices(self, slot: Slot) -> Indices:
        if slot.rank not in self._loaders or self._loaders[slot.rank].has_forgotten(slot.epoch):
            self._loaders[slot.rank] = _RankLoader(self.config, self.samples, slot.rank)
        start = (slot.start - slot.rank * self.config.batch_size) // self.config.world_size
        return self._loaders[slot.rank].order(slot.epoch)[start : start + slot.size]


class LoaderPlan(Plan):
    """A plan whose epoch is one pass of each rank's loader: all the data, unless it has a sampler."""

    @classmethod
    def of(cls, config: Config, samples: int) -> Self:
        world = config.world_size
        each = math.ceil(samples / world) if config.sampler == "distributed" else samples
        one_rank = Plan.of(replace(config, global_batch=config.samples_per_step // world), each)
        whole = replace(
            one_rank,
            source=_LoaderSource(config, samples),
            samples_per_epoch=one_rank.samples_per_epoch * world,
            samples_per_step=config.samples_per_step,
        )
        return cls(**vars(whole))

    def cut(self, samples: int) -> list[int]:
        return [size for size in super().cut(samples // self.world_size) for _ in range(self.world_size)]
