"""Holds what the ranks' loaders give in an epoch against what one process's gives.

Where the listings are whole and name the same samples, they are compared sample by sample. Otherwise only
what chance cannot explain is a finding, and the outcome says what stays unknown.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bench.errors import listed
from bench.records import Cause
from bench.verify.causes import sharing
from bench.verify.evidence.twin import Epoch, Numbers
from bench.verify.ledger import Note, Observation, Stage, Violation

_NATURAL_REPEATS = 0.05  # the share of a corpus that may be copies, as of empty lines
_LEAST_REPEATS = 10  # fewer may fall to the ranks and not to one process, if both draw with replacement
_PLAIN_SHARE = 1 / 8  # of an epoch. Less may be lost to filtering or packing
_DEVIATIONS = 5  # chance goes further less than once in a million times
_RESUMES = "it begins in the middle of an epoch, as a run does that resumes"


@dataclass(frozen=True)
class Coverage:
    """What the epochs of one series of loaders have shown."""

    observations: Sequence[Observation] = ()
    unknown: str | None = None  # why it is not known that the ranks see what one process does
    is_random: bool = False  # so that only frequencies could be compared
    uneven: str | None = None  # a proviso, if the ranks will run out of batches at different steps

    @property
    def is_wrong(self) -> bool:
        return any(isinstance(observation, Violation) for observation in self.observations)


def judge(ranks: Sequence[Epoch], twin: Epoch | None, step: int, world_size: int) -> Coverage:
    """Compare the ranks' epochs with the twin's. A finding is dated to `step`."""
    if not (twin and twin.read):
        return Coverage(unknown="one process could not list an epoch")
    if not all(epoch.read for epoch in ranks):
        return Coverage(unknown="the ranks could not list an epoch")
    if any(epoch.by_content != twin.by_content for epoch in ranks):
        return Coverage(unknown="the ranks and one process listed their epochs in different ways")
    both = _Epochs(ranks, twin, step, world_size)
    found = _compare(both, ranks)
    is_short = any(getattr(seen, "cause", None) == Cause.SAMPLES_DROPPED for seen in found.observations)
    return Coverage(unknown=_RESUMES, uneven=found.uneven) if is_short and both.begin_midway() else found


def _compare(both: "_Epochs", ranks: Sequence[Epoch]) -> Coverage:
    if both.have_the_same_samples():
        return Coverage(list(both.sample_by_sample()), uneven=_uneven(ranks))
    found = both.overlap() or both.shortfall() or both.never_read() or both.other_frequencies()
    if found:
        return Coverage([found], is_random=found.cause == Cause.SAMPLING_DIFFERS)
    return Coverage(unknown=both.why_unknown(), is_random=True, uneven=_uneven(ranks))


def _uneven(ranks: Sequence[Epoch]) -> str | None:
    """Return a proviso if the ranks have unequal numbers of batches.

    The script may well deal with that, by `join()` or by agreeing to stop, but it was not seen to.
    """
    batches = [epoch.batches for epoch in ranks]
    if len(set(batches)) == 1 or any(epoch.was_finished or not epoch.is_whole for epoch in ranks):
        return None
    counts = listed(f"{count:,}" for count in batches)
    return f"it may hang at the end of its epoch, in which the ranks have {counts} batches"


class _Epochs:
    """The ranks' epochs and the twin's, thinned alike."""

    def __init__(self, ranks: Sequence[Epoch], twin: Epoch, step: int, world_size: int) -> None:
        self._ranks, self._twin = ranks, twin
        self._step = step
        self._world_size = world_size
        self._modulus = max(epoch.modulus for epoch in (*ranks, twin))
        self._shares = [self._thinned(epoch.samples) for epoch in ranks]
        self._drawn = np.concatenate(self._shares)  # by all ranks
        self._own = self._thinned(twin.samples)  # drawn by one process
        self._is_whole = all(epoch.is_whole for epoch in (*ranks, twin))
        sizes = [epoch.size for epoch in ranks]
        self._total = None if None in sizes else sum(filter(None, sizes))
        # A sampler may pad, and a loader may drop a last batch.
        self._slack = world_size * max(epoch.batch_size * epoch.workers for epoch in ranks)
        values, counts = np.unique(self._drawn, return_counts=True)
        due = _occurrences(values, self._own)
        self._repeats = int(np.maximum(counts - np.maximum(due, 1), 0).sum())  # beyond one process's own
        self._foreign = int(counts[due == 0].sum())  # samples that one process does not have
        self._own_repeats = len(self._own) - len(np.unique(self._own))
        self._read_before = sum(epoch.read_before for epoch in ranks)
        self._is_fixed = twin.further_draws is None  # every epoch of one process has the same samples
        further = [] if twin.further_draws is None else [self._thinned(twin.further_draws)]
        self._pool = np.concatenate([self._own, *further])  # all the epochs that one process has listed

    def _thinned(self, samples: Numbers) -> Numbers:
        return np.compress(samples % self._modulus == 0, samples)

    def have_the_same_samples(self) -> bool:
        """Return whether the ranks' samples are among one process's, which has no others in any epoch."""
        are_among = self._foreign < min(self._slack, len(self._drawn) / 2)
        has_few_repeats = self._own_repeats <= _NATURAL_REPEATS * len(self._own)
        is_plain = has_few_repeats or self._repeats < self._world_size
        return self._is_whole and self._is_fixed and are_among and is_plain

    def sample_by_sample(self) -> Iterator[Observation]:
        """Count the repeated and the missing samples. A few of each are padding and a dropped batch."""
        total, due = self._total or 0, self._twin.read
        repeats = self._repeats * self._modulus
        is_thinned = self._modulus > 1  # so that the repeats are only an estimate
        given = total if is_thinned else total - repeats
        lacking = due - given - self._read_before
        # Padding begins only once every sample is covered. A loader may then drop its last batch.
        if self._repeats >= (self._world_size if lacking > 0 or total <= due else self._slack):
            about = "about " if is_thinned and repeats else ""
            seen = (
                f"the ranks' epoch has {total:,} samples, of which {about}{repeats:,} are repeats. One "
                f"process's has {due:,}, without those."
            )
            yield self._violation(Cause.DUPLICATE_SAMPLES, seen, repeats=repeats)
        elif lacking >= self._slack:
            yield self._dropped(given, due)
        else:
            padding = max(0, total - due) if is_thinned else repeats
            if padding:
                yield Note(f"To even out the ranks, each epoch repeats {padding} of its {due:,} samples.")
            if lacking > 0:
                lost = f"{lacking} of the {due:,} samples that one process would see"
                yield Note(f"Each epoch drops a last batch: {lost}.")
            if is_thinned:
                traced = f"one in {self._modulus:,} was traced to its rank"
                yield Note(f"The epoch's {due:,} samples were counted, and {traced}.")

    def overlap(self) -> Violation | None:
        """Find samples that ranks have in common, among no more than one process reads without a repeat."""
        natural = _NATURAL_REPEATS * len(self._own) if self._twin.by_content else 0
        if not self._is_fixed or self._own_repeats > natural:
            return None
        most = None if self._is_whole else len(self._own) // len(self._shares)
        shares = [np.unique(share[:most]) for share in self._shares]
        read = sum(map(len, shares))
        repeats = read - len(np.unique(np.concatenate(shares)))
        # Repeats by chance grow as the square of the draws.
        least = max(self._slack, _LEAST_REPEATS * max(1, read / max(1, len(self._own))) ** 2)
        if self._twin.by_content:  # a stream may draw whole shards at random, and so meet one twice
            least = max(self._slack, _LEAST_REPEATS, read / len(shares) * (0.9 if self._is_whole else 0.5))
        if repeats < least:
            return None
        seen = (
            f"the ranks' epoch has {repeats:,} repeats among {read:,} samples, which another rank has too. "
            "One process's has no such repeats."
        )
        return self._violation(Cause.DUPLICATE_SAMPLES, seen, repeats=repeats)

    def shortfall(self) -> Violation | None:
        """Find that the ranks' epoch is shorter than one process's, whichever samples it has."""
        due = self._twin.size or self._twin.read
        least = float(self._slack)
        if self._twin.by_content or not self._is_fixed:
            least = max(least, _PLAIN_SHARE * due, 4 * math.sqrt(due))
        if self._total is None or due - self._total - self._read_before < least:
            return None
        return self._dropped(self._total, due, "" if self._twin.size else " or more")

    def never_read(self) -> Violation | None:
        """Find samples that one process reads and all ranks pass over, in a loader with no end in sight."""
        if self._is_whole:
            return None
        goes_round = all(epoch.goes_round for epoch in (*self._ranks, self._twin))
        due = np.unique(self._own) if goes_round and not self._foreign else self._passed_by_all()
        if goes_round:
            due = due[_occurrences(due, self._own) >= _LEAST_REPEATS]  # a rare one may be yet to come
        lacking = len(np.setdiff1d(due, self._drawn))
        if lacking < max(self._slack, _PLAIN_SHARE * len(due)):
            return None
        seen = f"the ranks pass over {lacking:,} of {len(due):,} samples with which one process begins."
        return self._violation(Cause.SAMPLES_DROPPED, seen, dropped=lacking)

    def _passed_by_all(self) -> Numbers:
        """Return one process's first samples, if every rank follows its order and is well past them."""
        values, places = np.unique(self._own, return_index=True)
        reached = []
        for share in self._shares:
            # Even if the data is shared out twice, these are within what one process has read.
            opening = share[: min(len(share) // 2, len(self._own) // (2 * self._world_size**2))]
            if len(opening) < 10 * self._slack or not np.isin(opening, values).all():
                return self._own[:0]
            found = places[np.searchsorted(values, opening)]
            if np.ptp(found) == 0 or np.corrcoef(found, np.arange(len(found)))[0, 1] < 0.99:
                return self._own[:0]
            reached.append(int(np.median(found)))
        return np.unique(self._own[2 * self._read_before : min(reached)])

    def other_frequencies(self) -> Violation | None:
        """Find that one side prefers some samples, which the other does not draw as often."""
        if not self._is_whole or self._twin.by_content:
            return None
        halves = [np.array_split(share, 2) for share in self._shares]
        of_ranks = [np.concatenate(half) for half in zip(*halves, strict=True)]
        first, second = np.array_split(self._pool, 2)
        if self._only_ranks_are_even() or _prefers(first, second, self._drawn, self._twin.batch_size):
            who = "One process prefers some samples, which the ranks draw less often"
        elif _prefers(of_ranks[0], of_ranks[1], self._pool, self._ranks[0].batch_size):
            who = "The ranks prefer some samples, which one process draws less often"
        else:
            return None
        seen = (
            f"the ranks' epoch has {len(np.unique(self._drawn)):,} distinct samples in {len(self._drawn):,}, "
            f"and one process's has {len(np.unique(self._own)):,} in {len(self._own):,}. {who}."
        )
        return self._violation(Cause.SAMPLING_DIFFERS, seen)

    def _only_ranks_are_even(self) -> bool:
        """Return whether the ranks give each sample once, while one process repeats more than by chance."""
        distinct = np.unique(self._drawn)
        is_once_each = len(self._drawn) - len(distinct) < self._slack
        if not is_once_each or len(np.setdiff1d(self._own, distinct)) >= self._slack or not len(distinct):
            return False
        counts = np.unique(self._own, return_counts=True)[1]
        pairs = (counts * (counts - 1)).sum() / 2
        by_chance = len(self._own) ** 2 / 2 / len(distinct)
        return bool(pairs > 1.1 * by_chance + _DEVIATIONS * math.sqrt(by_chance) + _LEAST_REPEATS)

    def begin_midway(self) -> bool:
        """Return whether the samples that the ranks lack are those before the point at which they resume.

        Each rank skips as many batches as one process would, and so together they skip more samples.
        """
        twin, total = self._twin, self._total
        is_drawn = np.isin(self._own, self._drawn)
        begins = int(is_drawn.argmax())
        if begins >= self._slack and (~is_drawn[begins:]).sum() < self._slack:
            return True
        skipped = (twin.dataset_size or 0) - (twin.size or 0)  # by one process
        if total is None or not (twin.size and twin.dataset_size):
            return self._ranks[0].is_resumed
        if skipped > 0 and abs(twin.dataset_size - self._world_size * skipped - total) < self._slack:
            return True
        is_shared_twice = not skipped and abs(total * self._world_size - twin.size) < self._slack
        return self._ranks[0].is_resumed and not is_shared_twice

    def why_unknown(self) -> str | None:
        """Say why the coverage is unknown, unless the frequencies of random draws have been compared."""
        due = self._twin.size
        if self._total is None or due is None:
            read = max(epoch.read for epoch in (*self._ranks, self._twin) if epoch.size is None)
            return f"no end of its epoch came within {read:,} samples"
        if abs(self._total - due) >= self._slack:
            return f"the ranks' loaders give {self._total:,} samples, where one process's gives {due:,}"
        if not self._is_whole:
            read = sum(epoch.read for epoch in self._ranks)
            return f"its epoch has the right size, but only {read:,} samples could be looked at"
        if self._twin.by_content or len(self._pool) - len(np.unique(self._pool)) < 10 * _LEAST_REPEATS:
            return "the ranks' loaders give as many samples as one process's, but other ones"
        return None

    def _dropped(self, given: int, due: int, or_more: str = "") -> Violation:
        seen = f"the ranks' epoch has only {given:,} of the {due:,}{or_more} samples that one process's has."
        return self._violation(Cause.SAMPLES_DROPPED, seen, dropped=due - given)

    def _violation(self, cause: Cause, seen: str, **figures: float) -> Violation:
        remedy = sharing.remedy(cause, self._ranks, self._twin)
        return Violation(Stage.DATA, cause, self._step, 0, None, seen, remedy, figures, is_of_an_epoch=True)


def _occurrences(values: Numbers, among: Numbers) -> Numbers:
    """Return how often each of the values occurs."""
    ordered = np.sort(among)
    return np.searchsorted(ordered, values, "right") - np.searchsorted(ordered, values, "left")


def _prefers(first: Numbers, second: Numbers, others: Numbers, block: int) -> bool:
    """Return whether `first` is richer than `others` in what `second`, which has the same source, drew often.

    A sample scores how often it occurs in `second`. With the same frequencies, the mean scores differ only by
    chance. The spread is taken between blocks of samples, since those of a batch may be drawn together.
    """
    blocks = len(first) // block
    if blocks < _DEVIATIONS or not len(others):
        return False
    scores = _occurrences(first[: blocks * block], second).reshape(blocks, block).mean(axis=1)
    error = scores.std(ddof=1) * math.sqrt(1 / blocks + block / len(others))
    gap = scores.mean() - _occurrences(others, second).mean()
    return bool(gap > max(_DEVIATIONS * error, 0.1 * scores.mean()))
