"""The ranks' loaders must keep one pace, take a new order each epoch, and make their own random draws."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from bench.errors import listed, plural
from bench.probe.generators import TORCH, TORCH_ON_GPU
from bench.records import Cause
from bench.verify.evidence.twin import Batch, RankUpdate, TwinUpdate
from bench.verify.ledger import Stage, Violation

LEAST_ORDERED = 8  # fewer samples may come in the same order by chance
_SKIP_TOGETHER = (
    "Every rank must make the same collective calls in the same order. Agree by an all_reduce before "
    "skipping a batch or stopping, and give all ranks as many batches, or train within model.join()."
)


def skipped_batch(ranks: Sequence[RankUpdate]) -> Iterator[Violation]:
    """Find a rank that took more batches through the model than another, for as many backward passes."""
    counts = [(update.calls, len(update.batches)) for update in ranks]
    if len({update.passes for update in ranks}) > 1 or not all(batches for _, batches in counts):
        return
    fast, slow = counts.index(max(counts)), counts.index(min(counts))
    ahead, behind = ranks[fast], ranks[slow]
    has_same_loaders = {b.iterator for b in ahead.batches} == {b.iterator for b in behind.batches}
    if has_same_loaders and ahead.calls > behind.calls and len(ahead.batches) > len(behind.batches):
        seen = (
            f"rank {fast} took {plural(len(ahead.batches), 'batch')} through the model and rank {slow} took "
            f"{len(behind.batches)}, so one has skipped a batch by itself."
        )
        step = ranks[0].evidence.step
        yield Violation(Stage.EXCHANGE, Cause.OUT_OF_STEP, step, fast, None, seen, _SKIP_TOGETHER)


def out_of_step(step: int, rank: int, whereabouts: str, unequal_calls: Sequence[RankUpdate]) -> Violation:
    """Return the violation for ranks that wait for each other at different places.

    A rank that skips a batch by itself hangs only when it has run out of them. So the message points back to
    `unequal_calls`, the first step in which the ranks made different numbers of forward passes.
    """
    seen = f"the ranks are out of step: {whereabouts}."
    if unequal_calls:
        counts = listed(update.calls for update in unequal_calls)
        seen += (
            f" It may have begun at step {unequal_calls[0].evidence.step}, for which they made {counts} "
            "forward passes."
        )
    return Violation(Stage.EXCHANGE, Cause.OUT_OF_STEP, step, rank, None, seen, _SKIP_TOGETHER)


@dataclass
class _Opening:
    """How one pass over a loader began."""

    first: Batch
    samples: list[int] = field(default_factory=list)


class RepeatedOrder:
    """Holds the beginning of each of rank 0's epochs against that of the one before.

    It keeps each series of loaders apart. An epoch is cut short if the script would not reach its end within
    the checked steps.
    """

    def __init__(self) -> None:
        self.shuffled: set[int] = set()  # by the look of the sampler
        self.reshuffled: set[int] = set()  # those to which one process gives a new order each epoch
        self.compared: set[int] = set()  # those of which two epochs have been seen
        self.undecided: dict[int, str] = {}  # with the reason
        self._latest: dict[int, _Opening] = {}
        self._earlier: dict[int, _Opening] = {}
        # Where the sampler does not look shuffled: the step, and the second epoch's first batch.
        self._repeated_at: dict[int, tuple[int, Batch]] = {}

    def __call__(self, batches: list[Batch], step: int, is_after_cut: bool = False) -> Iterator[Violation]:
        for batch in batches:
            if batch.is_shuffled and batch.is_training:
                self.shuffled.add(batch.series)
            if batch.is_repeating and batch.series not in self.compared:
                self.undecided[batch.series] = "one iterator gives all its epochs, and cannot be cut short"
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
                    remedy = _for_a_new_order(earlier.first, opening.first)
                    self._repeated_at.setdefault(batch.series, (step, opening.first))
                    if batch.is_shuffled:
                        yield _order_repeats(step, batch, remedy)

    @property
    def unconfirmed(self) -> set[int]:
        """The series that should change their order, and of which no two epochs have been compared."""
        return (self.shuffled | self.reshuffled) - self.compared

    def where_one_process_shuffles(self) -> Iterator[Violation]:
        """Blame a repeated order after all, where the twin has turned out to shuffle."""
        for series in self.reshuffled & self._repeated_at.keys():
            step, batch = self._repeated_at[series]
            remedy = (
                "One process takes a new order each epoch. Shuffle on the ranks too, by the epoch's number."
            )
            if batch.set_epoch_calls == 0:
                remedy = (
                    "Call set_epoch before each epoch, and shuffle on the ranks wherever one process does."
                )
            yield _order_repeats(step, batch, remedy)

    def _repeats(self, earlier: _Opening, later: _Opening, is_after_cut: bool) -> bool:
        is_alike = earlier.samples == later.samples
        excuse = _excuse_for_one_order(earlier.first, later.first, is_after_cut) if is_alike else None
        if excuse:
            self.undecided[later.first.series] = excuse
            return False
        self.compared.add(later.first.series)
        return is_alike


def _excuse_for_one_order(before: Batch, now: Batch, is_after_cut: bool) -> str | None:
    """Say why two epochs of a correct script may have begun alike, given their first batches."""
    if before.dataset != now.dataset and before.digest != now.digest:
        return "it has the same indices, but in another dataset"
    # The script may compute the epoch from its count of steps, which the cut has left too low.
    if is_after_cut and now.set_epoch == (before.set_epoch or "0"):
        return f"set_epoch had still only been given {now.set_epoch} after the first was cut short"
    if is_after_cut and now.other_choices != before.other_choices:
        return "the script computes the order itself, and chose the same one after the first was cut short"
    return None


def _for_a_new_order(before: Batch, now: Batch) -> str:
    """Return the remedy for a shuffle that repeats, given the first batches of two epochs."""
    if now.set_epoch_calls is None:
        return "The sampler has no set_epoch. Put the epoch's number into the seed of its shuffle."
    if not now.set_epoch_calls:
        return "Call sampler.set_epoch(epoch) before each epoch."
    if now.is_repeating:
        return (
            "The loader's one iterator reads ahead, and so draws an epoch's order before set_epoch is called "
            "for it. Advance the epoch inside the sampler that repeats."
        )
    if now.set_epoch == before.set_epoch:
        return (
            "The script calls set_epoch, but with no new number before this epoch began. Give it the epoch's."
        )
    return (
        "The script calls set_epoch, but that does not change this loader's order. It may be called on "
        "another sampler, or the shuffle may not use the number."
    )


def _order_repeats(step: int, batch: Batch, remedy: str) -> Violation:
    where = f", in the loader at {batch.line}" if batch.line else ""
    seen = f"an epoch begins with the same samples in the same order as the one before{where}."
    return Violation(Stage.DATA, Cause.ORDER_REPEATS, step, 0, None, seen, remedy, is_of_an_epoch=True)


def shared_draws(ranks: Sequence[RankUpdate], twin: TwinUpdate | None) -> tuple[Violation, Hashable] | None:
    """Find ranks that drew the same random numbers. Return the violation, and its occasion for a streak."""
    step = ranks[0].evidence.step
    if twin and twin.shared_draw:
        seen = f"all ranks drew the same numbers for their different samples, by {twin.shared_draw}."
        remedy = (
            "Once the model is built and the data is split, seed each rank differently, as with "
            "torch.manual_seed(seed + rank). If the draw has its own generator, put the rank into that seed."
        )
        if ranks[0].frameworks & {"accelerate", "transformers"} == {"accelerate"}:
            remedy = "Once the data is split, use set_seed(seed, device_specific=True)."
        return Violation(Stage.DATA, Cause.SHARED_RANDOMNESS, step, 1, None, seen, remedy), step
    if not all(update.batches for update in ranks):
        return None
    first, *others = (update.batches[-1] for update in ranks)
    for generator, state in first.drawn_from.items():
        for rank, batch in enumerate(others, 1):
            if batch.drawn_from.get(generator) == state and batch.indices != first.indices:
                name = "torch's generator" if generator in (TORCH, TORCH_ON_GPU) else generator
                seen = (
                    f"the datasets of ranks 0 and {rank} drew the same numbers from {name}, so their "
                    "augmentations repeat."
                )
                remedy = (
                    "Seed that generator by the rank, once the data is split, or in a worker_init_fn if the "
                    "loader has workers."
                )
                if "lightning" in ranks[0].frameworks:
                    remedy = "Use seed_everything(seed, workers=True), with num_workers of 1 or more."
                return Violation(Stage.DATA, Cause.SHARED_RANDOMNESS, step, rank, None, seen, remedy), state
    return None
