"""What the ranks' epochs show against one process's, without any launch."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils import data

from bench.verify.evidence.twin import Epoch, Sharing
from bench.verify.rules import coverage
from bench.verify.twin import listing

BILLION = 10**9


def rarely(*cases):
    return [pytest.param(*case, marks=pytest.mark.exhaustive) for case in cases]


def whole(samples, **fields):
    return Epoch(np.array(samples, np.int64), 4, len(samples), len(samples), **fields)


def endless(samples):
    return Epoch(np.array(samples, np.int64), 4, None, len(samples), by_content=True)


def outcome(ranks, twin):
    """Return the cause of the finding, or whether the coverage is known."""
    found = coverage.judge(ranks, twin, 0, len(ranks))
    causes = [observation.cause for observation in found.observations if hasattr(observation, "cause")]
    return causes[0] if causes else "unknown" if found.unknown else "known"


def listed(sampler, dataset=range(BILLION), seconds=60):
    loader = data.DataLoader(dataset, 4, sampler=sampler)
    epoch = listing.Listing(loader, loader.batch_sampler, by_index=True).read(seconds)
    return listing.with_further_draws(loader, epoch, seconds)


@pytest.mark.parametrize(
    ("shares", "cause", "notes"),
    [
        ([range(0, 100, 2), range(1, 100, 2)], "known", 0),
        ([range(0, 100, 2), [*range(1, 100, 2), 0]], "known", 1),
        ([range(0, 96, 2), range(1, 96, 2)], "known", 1),
        ([range(0, 96, 2), [*range(1, 94, 2), 0]], "known", 2),
        ([range(0, 100, 4), range(1, 100, 4)], "samples_dropped", 1),
        ([range(50), range(45, 95)], "duplicate_samples", 1),
        ([range(100), range(99, -1, -1)], "duplicate_samples", 1),
        ([range(100, 150), range(150, 200)], "unknown", 0),
        ([range(100, 200), range(200, 300)], "unknown", 0),
        ([range(100, 125), range(150, 175)], "samples_dropped", 1),
        ([range(80, 130), range(100, 150)], "duplicate_samples", 1),
    ],
)
def test_an_epoch_is_held_against_one_processs(shares, cause, notes):
    ranks, twin = list(map(whole, shares)), whole(range(100))
    assert (outcome(ranks, twin), len(coverage.judge(ranks, twin, 0, 2).observations)) == (cause, notes)


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ([range(rank, BILLION, 2) for rank in range(2)], "known"),
        *rarely(([range(rank, BILLION, 11) for rank in range(11)], "known")),
        ([range(BILLION // 2), range(BILLION - 1, BILLION // 2 - 1, -1)], "known"),
        ([range(0, BILLION, 4), range(3, BILLION, 4)], "samples_dropped"),
        ([range(BILLION // 2), range(BILLION // 2 - 10**4, BILLION - 10**4)], "duplicate_samples"),
    ],
)
def test_a_billion_samples_are_judged_in_little_memory(shares, expected):
    ranks, twin = list(map(listed, shares)), listed(None)
    assert (outcome(ranks, twin), twin.size) == (expected, BILLION)
    assert max(epoch.samples.nbytes for epoch in (*ranks, twin)) <= 32e6


@pytest.mark.parametrize("numbers", [range(5, 3000, 3), range(2999, 7, -22), range(11, 9000, 11)])
def test_a_range_is_thinned_as_its_list_is(numbers, monkeypatch):
    monkeypatch.setattr(listing, "_MOST_KEPT", 100)
    subset = data.Subset(range(BILLION), range(7, BILLION, 2))
    for epoch in (listed(numbers, subset), listed(list(numbers), subset)):
        due = [7 + 2 * number for number in numbers if (7 + 2 * number) % epoch.modulus == 0]
        assert (epoch.size, epoch.modulus > 1, epoch.samples.tolist()) == (len(numbers), True, due)


def test_a_sampler_too_long_to_list_is_judged_by_its_length():
    def begun(start, step):
        return Epoch(np.arange(start, 1000 * step, step), 4, BILLION // step, 1000)

    assert outcome([begun(0, 2), begun(1, 2)], begun(0, 1)) == "unknown"
    assert outcome([begun(0, 4), begun(3, 4)], begun(0, 1)) == "samples_dropped"
    assert outcome([begun(0, 2), begun(0, 2)], begun(0, 1)) == "duplicate_samples"


def test_a_listing_that_fails_or_goes_round_has_no_end():
    def failing():
        yield from range(100)
        raise OSError

    assert listed(failing()).size is None
    assert listed(itertools.cycle(range(100))).goes_round


def buffered(samples, size, rng):
    """Shuffle as a stream does."""
    buffer, samples = list(samples[:size]), samples[size:]
    for sample, place in zip(samples, rng.integers(size, size=len(samples)), strict=True):
        yield buffer[place]
        buffer[place] = sample


@pytest.mark.parametrize("buffer", [1, 100, 10_000])
@pytest.mark.parametrize("ranks", [2, 3])
def test_an_endless_stream_is_wrong_only_where_its_beginning_shows_it(buffer, ranks):
    rng = np.random.default_rng(0)

    def read(start, step):
        return endless(list(buffered(range(start, 10**7, step)[: 20_000 + buffer], buffer, rng)))

    twin = read(0, 1)
    assert outcome([read(rank, ranks) for rank in range(ranks)], twin) == "unknown"
    assert outcome([read(rank * 10**6, 1) for rank in range(ranks)], twin) == "unknown"
    if buffer <= 100:
        assert outcome([read(0, 1) for _ in range(ranks)], twin) == "duplicate_samples"
    if buffer == 1:
        assert (
            outcome([read(rank * (1 + ranks), ranks**2) for rank in range(ranks)], twin) == "samples_dropped"
        )


def test_a_stream_that_goes_round_is_judged_by_the_samples_that_it_ever_gives():
    def read(start, step):
        return endless(np.resize(np.arange(start, 400, step), 20_000))

    assert outcome([read(0, 2), read(1, 2)], read(0, 1)) == "unknown"
    assert outcome([read(0, 4), read(3, 4)], read(0, 1)) == "samples_dropped"


def test_copies_in_a_corpus_are_no_repeats():
    corpus = np.arange(1000) * (np.arange(1000) % 25 > 0)
    twin = whole(corpus, by_content=True)
    for second, expected in [(corpus[500:], "known"), (corpus[400:900], "duplicate_samples")]:
        assert outcome([whole(share, by_content=True) for share in (corpus[:500], second)], twin) == expected


@pytest.mark.parametrize("size", [48, 192, 3000])
def test_random_draws_are_judged_by_their_frequencies(size):
    torch.manual_seed(0)
    weights = torch.where(torch.arange(size) % 12 == 0, 11.0, 1.0)

    def draws(weights, count, seed):
        generator = torch.Generator().manual_seed(seed)
        return list(data.WeightedRandomSampler(weights, count, generator=generator))

    def shares(weights, seed):
        return [whole(draws(weights, size // 2, 2 * seed + rank)) for rank in range(2)]

    even = torch.ones(size)
    once_each = [whole(range(rank, size, 2)) for rank in range(2)]
    twin, plain = (listed(data.WeightedRandomSampler(w, size), range(size)) for w in (weights, even))
    for seed in range(20):
        assert outcome(shares(weights, seed), twin) == outcome(shares(even, seed), plain) == "known"
    assert outcome(once_each, plain) == "known"
    assert outcome(once_each, twin) == "sampling_differs"
    if size >= 192:
        assert outcome(once_each, whole(draws(weights, size, 0))) == "sampling_differs"
        assert outcome(shares(weights.roll(1), 0), twin) == "sampling_differs"
    if size == 3000:
        assert outcome(shares(weights, 0), plain) == "sampling_differs"


@pytest.mark.parametrize(
    ("shares", "own", "is_resumed", "expected"),
    [
        ([range(40, 100, 2), range(41, 100, 2)], range(100), False, "unknown"),
        ([range(20, 50), range(70, 100)], range(20, 100), False, "unknown"),
        ([range(15, 50), range(65, 100)], range(100), True, "unknown"),
        ([range(15, 50), range(65, 100)], range(100), False, "samples_dropped"),
        ([range(0, 100, 4), range(3, 100, 4)], range(100), True, "samples_dropped"),
    ],
)
def test_what_comes_before_the_point_of_resuming_is_not_dropped(shares, own, is_resumed, expected):
    ranks = [whole(share, is_resumed=is_resumed) for share in shares]
    assert outcome(ranks, whole(own, dataset_size=100)) == expected


@pytest.mark.parametrize(
    ("second", "remedy"),
    [
        ({"subset": 1}, "Give the split one seed"),
        ({"seed": 1}, "has the seeds 0 and 1"),
        ({"rank": 0}, "Give it the global rank"),
        ({}, "does not single out a cause"),
    ],
)
def test_the_remedy_for_repeats_goes_by_the_sampler_that_the_script_has(second, remedy):
    first = Sharing(sampler="DistributedSampler", rank=0, world_size=2, seed=0)
    setups = first, first._replace(**{"rank": 1} | second)
    ranks = [
        whole(range(start, start + 50), sharing=setup) for start, setup in zip((0, 20), setups, strict=True)
    ]
    (found,) = coverage.judge(ranks, whole(range(100)), 0, 2).observations
    assert remedy in found.remedy
