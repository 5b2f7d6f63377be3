"""What the ranks' loaders give: one pace, a new order each epoch, and their own draws."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from bench.errors import listed, plural
from bench.records import Cause
from bench.verify.observations import Stage, Violation
from bench.verify.twin.generators import TORCH
from bench.verify.twin.messages import LEAST_ORDERED, Batch, RankUpdate, TwinUpdate

_SKIP_TOGETHER = (
    "Every rank must make the same collective calls in the same order. Agree by an all_reduce before "
    "skipping a batch or stopping, and give all ranks as many batches, or train within model.join()."
)
_SET_EPOCH = "Call sampler.set_epoch(epoch) before each epoch."
_SHUFFLE_ANEW = "Call set_epoch before each epoch, and shuffle on the ranks wherever one process does."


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


class BatchUse:
    """Counts the batches that the ranks load in training, and the passes that they make."""

    def __init__(self) -> None:
        self._loaded: Counter[int] = Counter()  # by series
        self._passes = 0

    def add(self, ranks: Sequence[RankUpdate]) -> None:
        # The first step is left out, since it takes what a loader fetches ahead.
        for update in ranks if ranks[0].evidence.step else ():
            self._loaded.update(batch.series for batch in update.batches if batch.is_training)
            self._passes += max(update.calls, update.passes)

    def leaves_out_batches(self, series: int) -> bool:
        return self._loaded[series] > 1.5 * self._passes


@dataclass
class _Opening:
    """How one pass over a loader began."""

    first: Batch
    samples: list[int] = field(default_factory=list)


class RepeatedOrder:
    """Holds the beginning of each of rank 0's epochs against that of the one before. All is by series."""

    def __init__(self) -> None:
        self.shuffled: set[int] = set()  # by the look of the sampler
        self.compared: set[int] = set()
        self.undecided: dict[int, str] = {}  # with the reason
        self._latest: dict[int, _Opening] = {}
        self._earlier: dict[int, _Opening] = {}
        self._repeated_at: dict[int, int] = {}  # the step, where the sampler does not look shuffled

    def __call__(
        self, batches: Sequence[Batch], step: int, is_after_cut: bool = False
    ) -> Iterator[Violation]:
        for batch in batches:
            if batch.is_shuffled and batch.is_training:
                self.shuffled.add(batch.series)
            if not batch.number:
                self._latest[batch.series] = _Opening(batch)
            opening = self._latest.get(batch.series)
            if not opening or opening.first.iterator != batch.iterator:
                continue
            opening.samples += batch.indices or batch.hashes
            if batch.is_training and len(opening.samples) >= LEAST_ORDERED:
                del self._latest[batch.series], opening.samples[LEAST_ORDERED:]
                earlier, self._earlier[batch.series] = self._earlier.get(batch.series), opening
                if earlier and self._repeats(earlier, opening, is_after_cut):
                    self._repeated_at.setdefault(batch.series, step)
                    if batch.is_shuffled:
                        yield _order_repeats(step, _SET_EPOCH)

    def where_one_process_shuffles(self, series: int) -> Iterator[Violation]:
        if series in self._repeated_at:
            yield _order_repeats(self._repeated_at[series], _SHUFFLE_ANEW)

    def _repeats(self, earlier: _Opening, later: _Opening, is_after_cut: bool) -> bool:
        before, now = earlier.first, later.first
        is_alike = earlier.samples == later.samples
        if is_alike and before.dataset != now.dataset and before.digest != now.digest:
            self.undecided[now.series] = "it has the same indices, but in another dataset"
            return False
        # The script may compute the epoch from its count of steps, which the cut has left too low.
        if is_alike and is_after_cut and now.set_epoch == (before.set_epoch or "0"):
            self.undecided[now.series] = (
                f"set_epoch had still only been given {now.set_epoch} after the first was cut short"
            )
            return False
        if is_alike and is_after_cut and now.other_choices != before.other_choices:
            self.undecided[now.series] = (
                "the script computes the order itself, and chose the same one after the first was cut short"
            )
            return False
        self.compared.add(now.series)
        return is_alike


def _order_repeats(step: int, remedy: str) -> Violation:
    seen = "an epoch has begun with the same samples in the same order as the one before."
    return Violation(Stage.DATA, Cause.ORDER_REPEATS, step, 0, None, seen, remedy)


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
