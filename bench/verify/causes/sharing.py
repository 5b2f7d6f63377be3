"""Why the ranks' epoch is not one process's, as far as the set-up of their loaders shows it.

A remedy names a cause only where that set-up singles one out, and never proposes a sampler that is there.
"""

from collections.abc import Sequence

from bench.errors import listed
from bench.records import Cause
from bench.verify.evidence.twin import Epoch

_NOT_SINGLED_OUT = "The evidence does not single out a cause."
_SAME_SEED = "Any shuffle or split that comes before the sharing needs the same seed on every rank."


def remedy(cause: Cause, ranks: Sequence[Epoch], twin: Epoch) -> str:
    """Return what to do about samples that are repeated, dropped, or drawn with other frequencies."""
    if cause == Cause.DUPLICATE_SAMPLES:
        return _for_repeats(ranks, twin)
    if cause == Cause.SAMPLES_DROPPED:
        return _for_dropped(ranks, twin)
    sampler = ranks[0].sharing.sampler
    if sampler and twin.sharing.sampler != sampler:
        return (
            f"The ranks' {sampler} has replaced one process's sampler. Draw as that does, and share it out."
        )
    return f"{_NOT_SINGLED_OUT} Look for weights that belong to other samples, or differ between the ranks."


def _for_repeats(ranks: Sequence[Epoch], twin: Epoch) -> str:
    setups = [epoch.sharing for epoch in ranks]
    first = setups[0]
    if not first.sampler:
        if all(epoch.size and twin.size and epoch.size > 0.9 * twin.size for epoch in ranks):
            how = "by the rank, and then by the worker" if first.is_stream else "as a DistributedSampler does"
            return f"Every rank reads a whole epoch. Give each its own share of one order, {how}."
        return f"Each rank has a share, but the shares overlap. {_SAME_SEED}"
    if first.world_size not in (None, len(ranks)):
        return (
            f"The {first.sampler} shares the data out among {first.world_size}. Give it the number of ranks."
        )
    if first.rank is not None and len({setup.rank for setup in setups}) < len(setups):
        return f"Several ranks' {first.sampler} takes itself for the same rank. Give it the global rank."
    if len({setup.subset for setup in setups}) > 1:
        return (
            f"Each rank has split or shuffled the data in its own way, before its {first.sampler} takes a "
            "share. Give the split one seed on all ranks, as in "
            "random_split(..., generator=torch.Generator().manual_seed(0))."
        )
    if len({setup.seed for setup in setups}) > 1:
        seeds = listed(setup.seed for setup in setups)
        return (
            f"The ranks' {first.sampler} has the seeds {seeds}. Give it the same on all, so that they agree."
        )
    if twin.by_content:
        return f"The ranks' datasets differ before their {first.sampler} takes a share. {_SAME_SEED}"
    return f"{_NOT_SINGLED_OUT} Look at what the {first.sampler} draws its order from, or whether it repeats."


def _for_dropped(ranks: Sequence[Epoch], twin: Epoch) -> str:
    first = ranks[0].sharing
    if first.world_size is not None and first.world_size > len(ranks):
        return (
            f"The {first.sampler} shares the data out among {first.world_size}. Give it the number of ranks."
        )
    total = sum(epoch.size or 0 for epoch in ranks)
    if total and twin.size and abs(total * len(ranks) / twin.size - 1) > 0.2:
        return f"{_NOT_SINGLED_OUT} Look for shards that no rank is given, and for shares that are cut short."
    return "Usually the data is shared out twice. Let either the dataset or the sampler or framework do it."
