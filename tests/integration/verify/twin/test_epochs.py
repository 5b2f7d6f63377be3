"""`check` judges a script's data although the epoch outlasts the steps, or says what it cannot know."""

import itertools
import shutil

import numpy as np
import pytest
import torch
from support import ROOT, run_command
from torch.utils import data

from bench.records import read_record
from bench.verify.twin import listing
from bench.verify.twin.messages import Batch, Epoch
from bench.verify.twin.rules import coverage
from bench.verify.twin.rules.data import RepeatedOrder
from bench.verify.twin.verifier import EPOCH, FREQUENCIES, ORDER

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
    epoch = listing.of_sampler(loader, loader.batch_sampler, by_content=False).read(seconds)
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
    ("first", "second", "is_after_cut", "expected"),
    [
        ({}, {}, True, "repeats"),
        ({}, {"indices": [9] * 8}, True, "compared"),
        ({}, {"is_training": False}, True, None),
        ({"set_epoch": "0"}, {"set_epoch": "0"}, False, "repeats"),
        ({"set_epoch": "0"}, {"set_epoch": "0"}, True, "undecided"),
        ({"set_epoch": "0"}, {"set_epoch": "1"}, True, "repeats"),
        ({}, {"dataset": 2}, True, "repeats"),
        ({}, {"dataset": 2, "digest": 5}, True, "undecided"),
    ],
)
def test_a_repeated_order_counts_unless_the_cut_or_another_dataset_explains_it(
    first, second, is_after_cut, expected
):
    order, batch = RepeatedOrder(), Batch(0, 1, 0, list(range(8)), {}, is_shuffled=True, is_training=True)
    assert not list(order([batch._replace(**first)], 0))
    found = list(order([batch._replace(iterator=1, **second)], 1, is_after_cut))
    states = {"repeats": found, "compared": order.compared, "undecided": order.undecided}
    assert next((name for name, holds in states.items() if holds), None) == expected


@pytest.fixture
def check(tmp_path):
    def check(line):
        shutil.copy(ROOT / "tests/fixtures/epoch_loops.py", tmp_path)
        line = f"check out=out steps=4 -- epoch_loops.py {line}"
        status, printed = run_command(*line.split(), cwd=tmp_path)
        return status, read_record(tmp_path / "out"), " ".join(printed.split())

    return check


@pytest.mark.parametrize(
    ("name", "cause", "figures"),
    [
        ("evaluated", "order_repeats", {}),
        ("stream", "samples_dropped", {"dropped": 1000}),
        *rarely(
            ("billion", "samples_dropped", {"dropped": BILLION / 2}),
            ("overlapping_billion", "duplicate_samples", {"repeats": pytest.approx(BILLION / 4, rel=1e-3)}),
            ("shuffled_millions", "duplicate_samples", None),
            ("augmented_stream", "samples_dropped", {"dropped": 1000}),
            ("endless_stream", "samples_dropped", None),
            ("cycled_stream", "samples_dropped", {"dropped": 1000}),
            ("shuffled_stream", "duplicate_samples", {"repeats": pytest.approx(500, rel=0.1)}),
            ("datasets_of_their_own", "duplicate_samples", {"repeats": pytest.approx(500, rel=0.1)}),
            ("two_loaders", "duplicate_samples", {"repeats": pytest.approx(250, rel=0.1)}),
            ("weighted", "sampling_differs", {}),
            ("stream_without_set_epoch", "order_repeats", {}),
            ("rebuilt", "order_repeats", {}),
            ("constant_epoch", "order_repeats", {}),
            ("unshuffled_on_ranks", "order_repeats", {}),
        ),
    ],
)
def test_a_mistake_beyond_the_steps_is_found(check, name, cause, figures):
    status, record, _ = check(f"{name} --bug")
    assert (status, record.finding and record.finding.cause, record.script.provisos) == (3, cause, [])
    assert figures is None or record.finding.figures == figures


@pytest.mark.parametrize(
    ("name", "checked"),
    [
        *rarely(
            ("shuffled_stream", {EPOCH, ORDER}),
            ("evaluated", {EPOCH, ORDER}),
            ("rebuilt", {EPOCH, ORDER}),
            ("billion", {EPOCH}),
            ("datasets_of_their_own", {EPOCH}),
            ("two_loaders", {EPOCH}),
            ("tested_now_and_then", {EPOCH}),
            ("stream_in_parts", {EPOCH}),
            ("weighted", {FREQUENCIES}),
        ),
    ],
)
def test_a_correct_script_earns_its_verdict(check, name, checked):
    status, record, _ = check(name)
    assert (status, record.verdict, record.script.provisos) == (0, "equivalent", [])
    assert {EPOCH, FREQUENCIES, ORDER}.intersection(record.script.checked) == checked


@pytest.mark.parametrize(
    ("name", "proviso"),
    [
        ("seed_from_steps", "the order of its second epoch is unknown, since the script computes"),
        *rarely(
            ("counts_its_batches", "the order of its second epoch is unknown, since the script failed"),
            ("endless_stream", "its coverage of the data is unknown, since no end"),
            ("cycled_stream", "its coverage of the data is unknown, since no end"),
            ("stream_that_runs_dry", "its coverage of the data is unknown, since no end"),
            (
                "augmented_stream",
                "its coverage of the data is unknown, since the ranks' loaders give as many",
            ),
            ("no_loader", "its coverage of the data is unknown, since no DataLoader"),
            ("uneven_stream", "it may hang at the end of its epoch, in which the ranks have 300 and 200"),
            ("leaves_an_endless_stream", "its coverage of the data is unknown, since no end"),
            ("picks_its_batches", "its coverage of the data is unknown, since its loop takes more"),
            ("cycled", "the order of its second epoch is unknown, since the script trains on"),
            ("epoch_from_steps", "the order of its second epoch is unknown, since set_epoch"),
            ("attribute_from_steps", "the order of its second epoch is unknown, since the script computes"),
            ("stalls_between_epochs", "the order of its second epoch is unknown, since it had not begun"),
        ),
    ],
)
def test_what_cannot_be_known_stands_in_the_verdicts_own_line(check, name, proviso):
    status, record, printed = check(name)
    assert (status, record.status, len(record.script.provisos)) == (0, "ok", 1)
    assert f"verdict equivalent to one process, but {proviso}" in printed


LIGHTNING = """
import lightning, torch
from torch.utils.data import DataLoader

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(6, 1)

    def training_step(self, x):
        return self.layer(x).square().mean()

    def validation_step(self, x):
        self.log("loss", self.layer(x).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

lightning.seed_everything(0)
rows = torch.randn(2000, 6)
trainer = lightning.Trainer(max_epochs=2, callbacks=lightning.pytorch.callbacks.EarlyStopping("loss"))
trainer.fit(Model(), DataLoader(rows, 8, shuffle=True), DataLoader(rows[:64], 8))
"""


@pytest.mark.exhaustive
def test_lightning_validates_when_its_epoch_is_cut_short(tmp_path):
    (tmp_path / "train.py").write_text(LIGHTNING)
    status, printed = run_command("check", "steps=3", "out=out", "--", "train.py", cwd=tmp_path)
    script = read_record(tmp_path / "out").script
    assert (status, script.provisos, ORDER in script.checked) == (0, [], True), printed
