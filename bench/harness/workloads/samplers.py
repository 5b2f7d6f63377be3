"""Samples as a training script's own DataLoaders draw them: one for each rank, right or wrong."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from bench.config.schema import Config
from bench.errors import BadInput
from bench.harness.workloads.plan import Indices, Plan, SampleSource, SeededSource, Slot

# A loader's order does not depend on its batch size.
_BATCH = 4096
# For the verifier, which lags. An older epoch is drawn again from the start.
_EPOCHS_KEPT = 4


def validate_sampler(config: Config) -> None:
    """Refuse the keys that a real DataLoader's sampler cannot honour."""
    if config.sampler == "seeded":
        return
    key = f"sampler={config.sampler}"
    if config.samples_per_step % (unit := config.batch_size * config.world_size):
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


def with_same_masks(plan: Plan, config: Config) -> Plan:
    """Return a plan whose ranks draw the same dropout masks, as when all ranks of a script set one seed."""
    # An exact run is the same at any number of ranks, and so as if each micro-batch had one to itself.
    ranks = 2**32 if config.reduction == "exact" else config.world_size
    return replace(plan, source=_SharedSeeds(plan.source, ranks))


@dataclass(frozen=True)
class _SharedSeeds:
    source: SampleSource
    ranks: int

    def indices(self, slot: Slot) -> Indices:
        return self.source.indices(slot)

    def seed(self, slot: Slot) -> int:
        return self.source.seed(slot._replace(position=slot.position - slot.position % self.ranks))


@dataclass
class _Script:
    """What one rank's script does to get its samples. It has torch's global random state to itself."""

    loader: DataLoader[tuple[torch.Tensor, ...]]
    state: torch.Tensor
    orders: dict[int, Indices] = field(default_factory=dict)
    next_epoch: int = 0

    @classmethod
    def of(cls, kind: str, seed: int, samples: int, rank: int, world: int) -> Self:
        data = TensorDataset(torch.arange(samples))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed + rank if kind == "rank_seed" else seed)
            if kind == "extra_call" and rank == 0:
                torch.rand(())
            state = torch.get_rng_state()
        if kind == "distributed":
            return cls(
                DataLoader(data, _BATCH, sampler=DistributedSampler(data, world, rank, seed=seed)), state
            )
        generator = torch.Generator().manual_seed(seed + rank) if kind == "rank_generator" else None
        return cls(DataLoader(data, _BATCH, shuffle=kind != "in_order", generator=generator), state)

    def run_epoch(self) -> None:
        if isinstance(self.loader.sampler, DistributedSampler):
            self.loader.sampler.set_epoch(self.next_epoch)
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.state)
            self.orders[self.next_epoch] = np.concatenate([batch.numpy() for (batch,) in self.loader])
            self.state = torch.get_rng_state()
        self.orders.pop(self.next_epoch - _EPOCHS_KEPT, None)
        self.next_epoch += 1


@dataclass(frozen=True)
class LoaderSource:
    """Any process can run any rank's loader again, so its steps are replayed like any others."""

    config: Config
    seeds: SeededSource
    _scripts: dict[int, _Script] = field(default_factory=dict)

    def indices(self, slot: Slot) -> Indices:
        config, script = self.config, self._scripts.get(slot.rank)
        if script is None or slot.epoch < script.next_epoch - _EPOCHS_KEPT:
            script = _Script.of(config.sampler, config.seed, self.seeds.samples, slot.rank, config.world_size)
            self._scripts[slot.rank] = script
        while slot.epoch not in script.orders:
            script.run_epoch()
        start = (slot.start - slot.rank * config.batch_size) // config.world_size
        return script.orders[slot.epoch][start : start + slot.size]

    def seed(self, slot: Slot) -> int:
        return self.seeds.seed(slot)


class LoaderPlan(Plan):
    """An epoch is one pass of each rank's loader. Without a sampler, that is all the data for every rank."""

    @classmethod
    def of(cls, config: Config, samples: int) -> Self:
        world = config.world_size
        each = -(-samples // world) if config.sampler == "distributed" else samples
        one_rank = Plan.of(replace(config, global_batch=config.samples_per_step // world), each)
        source = LoaderSource(config, SeededSource(config.seed, samples, config.shuffle))
        whole = replace(
            one_rank,
            source=source,
            samples_per_epoch=one_rank.samples_per_epoch * world,
            samples_per_step=config.samples_per_step,
        )
        return cls(**vars(whole))

    def _cut(self, samples: int) -> list[int]:
        return [size for size in super()._cut(samples // self.world_size) for _ in range(self.world_size)]
