"""What the ranks' loaders give: one pace, a new order each epoch, their own draws, and every sample once."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from bench.errors import listed, plural
from bench.records import Cause
from bench.verify.observations import Note, Observation, Stage, Violation
from bench.verify.twin.generators import TORCH
from bench.verify.twin.messages import Epoch, RankUpdate, TwinUpdate

_LEAST_INDICES = 8  # fewer may come in the same order by chance
_SKIP_TOGETHER = (
    "Every rank must make the same collective calls in the same order. Agree by an all_reduce before "
    "skipping a batch or stopping, and give all ranks as many batches, or train within model.join()."
)
_SET_EPOCH = "Call sampler.set_epoch(epoch) before each epoch."


def skipped_batch(ranks: Sequence[RankUpdate]) -> Iterator[Violation]:
    """A rank took more batches through the model than another, for as many backward passes."""
    counts = [(update.calls, len(update.batches)) for update in ranks]
    if len({update.passes for update in ranks}) > 1 or not all(batches for _, batches in counts):
        return
    ahead, behind = (counts.index(choose(counts)) for choose in (max, min))
    iterators = {batch.iterator for batch in ranks[ahead].batches}
    if np.greater(counts[ahead], counts[behind]).all() and iterators == {
        b.iterator for b in ranks[behind].batches
    }:
        seen = (
            f"rank {ahead} took {plural(counts[ahead][1], 'batch')} through the model and rank {behind} took "
            f"{counts[behind][1]}, so one has skipped a batch by itself."
        )
        yield Violation(
            Stage.EXCHANGE, Cause.OUT_OF_STEP, ranks[0].evidence.step, ahead, None, seen, _SKIP_TOGETHER
        )


def out_of_step(step: int, rank: int, whereabouts: str, unequal_calls: Sequence[RankUpdate]) -> Violation:
    """A rank that skips a batch by itself is noticed only when it has run out of them."""
    seen = f"the ranks are out of step: {whereabouts}."
    if unequal_calls:
        counts = listed(update.calls for update in unequal_calls)
        seen += (
            f" It may have begun at step {unequal_calls[0].evidence.step}, for which they made {counts} "
            "forward passes."
        )
    return Violation(Stage.EXCHANGE, Cause.OUT_OF_STEP, step, rank, None, seen, _SKIP_TOGETHER)


class RepeatedOrder:
    def __init__(self) -> None:
        self.has_compared = False
        # By dataset: the latest iterator, its first indices so far, and those of the one before.
        self._latest: dict[int, tuple[int, list[int]]] = {}
        self._earlier: dict[int, list[int]] = {}

    def __call__(self, ranks: Sequence[RankUpdate]) -> Iterator[Violation]:
        for batch in ranks[0].batches:
            if not (batch.is_shuffled and batch.indices):
                continue
            if not batch.number:
                self._latest[batch.dataset] = batch.iterator, []
            iterator, opening = self._latest.get(batch.dataset, (None, []))
            if iterator != batch.iterator:
                continue
            opening += batch.indices
            if batch.is_training and len(opening) >= _LEAST_INDICES:
                del self._latest[batch.dataset], opening[_LEAST_INDICES:]
                earlier, self._earlier[batch.dataset] = self._earlier.get(batch.dataset), opening
                self.has_compared |= earlier is not None
                if earlier == opening:
                    seen = "an epoch has begun with the same samples in the same order as the one before."
                    yield Violation(
                        Stage.DATA, Cause.ORDER_REPEATS, ranks[0].evidence.step, 0, None, seen, _SET_EPOCH
                    )


def shared_draws(ranks: Sequence[RankUpdate], twin: TwinUpdate | None) -> tuple[Violation, Hashable] | None:
    """With what tells this occasion from others."""
    step = ranks[0].evidence.step
    if twin and twin.shared_draw:
        seen = f"all ranks drew the same numbers for their different samples, by {twin.shared_draw}."
        remedy = (
            "Once the model is built, seed each rank differently, as with torch.manual_seed(seed + rank)."
        )
        if "accelerate" in ranks[0].frameworks:
            remedy = "Use set_seed(seed, device_specific=True)."
        return Violation(Stage.DATA, Cause.SHARED_RANDOMNESS, step, 1, None, seen, remedy), step
    if not all(update.batches for update in ranks):
        return None
    first, *others = (update.batches[-1] for update in ranks)
    for generator, state in first.drawn_from.items():
        for rank, batch in enumerate(others, 1):
            if batch.drawn_from.get(generator) == state and batch.indices != first.indices:
                name = "torch's generator" if generator == TORCH else generator
                seen = (
                    f"the datasets of ranks 0 and {rank} drew the same numbers from {name}, so their "
                    "augmentations repeat."
                )
                remedy = "Put the rank into the seed, also in a worker_init_fn."
                if "lightning" in ranks[0].frameworks:
                    remedy = "Use seed_everything(seed, workers=True), with num_workers of 1 or more."
                return Violation(Stage.DATA, Cause.SHARED_RANDOMNESS, step, rank, None, seen, remedy), state
    return None


def whole_epoch(ranks: Sequence[Epoch], twin: Epoch, step: int, world_size: int) -> Iterator[Observation]:
    drawn = np.concatenate([epoch.samples for epoch in ranks])
    due, slack = len(twin.samples), world_size * max(epoch.batch_size for epoch in ranks)
    # Indices name the same samples only in equal datasets. One process may itself draw some twice.
    are_known = len({epoch.dataset_digest for epoch in ranks}) == 1 and len(np.unique(twin.samples)) == due
    distinct = len(np.unique(drawn)) if are_known else len(drawn)
    repeats, lacking = len(drawn) - distinct, due - distinct
    # Padding begins only once every sample is covered. Then a loader may drop a last batch, and leave a few.
    if repeats >= (world_size if lacking > 0 else slack):
        seen = (
            f"the ranks' epoch has {len(drawn):,} samples, of which {repeats:,} are repeats. One process's "
            f"has {due:,}, and none."
        )
        remedy = "Share the data out with a DistributedSampler that has the same seed on every rank."
        yield Violation(
            Stage.DATA, Cause.DUPLICATE_SAMPLES, step, 0, None, seen, remedy, {"repeats": repeats}
        )
    elif lacking >= slack:
        seen = f"the ranks' epoch has only {distinct:,} of the {due:,} samples that one process's has."
        remedy = "The data is shared out twice. Let either the dataset or the sampler or framework do it."
        yield Violation(Stage.DATA, Cause.SAMPLES_DROPPED, step, 0, None, seen, remedy, {"dropped": lacking})
    else:
        if repeats:
            yield Note(f"To even out the ranks, each epoch repeats {repeats} of its {due:,} samples.")
        if lacking > 0:
            yield Note(
                f"Each epoch drops a last batch: {lacking} of the {due:,} samples that one process would see."
            )
        if -lacking >= slack:
            yield Note(f"The ranks' epoch has {distinct:,} samples, where one process's has {due:,}.")


def unset_epoch(epoch: Epoch) -> Iterator[Note]:
    """For when no second epoch was reached."""
    if epoch.lacks_set_epoch:
        yield Note(
            "The first epoch began without set_epoch. If later ones do too, they repeat its order. "
            f"{_SET_EPOCH}"
        )
