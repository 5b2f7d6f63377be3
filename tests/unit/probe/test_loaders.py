"""What a loader gives is known before its collation, and so is how the script chooses its order."""

import pickle
import random
from contextlib import ExitStack

import pytest
from torch.utils.data import DataLoader, DistributedSampler

from bench.probe import loaders
from bench.probe.hooks import listening
from bench.system.patching import patched


@pytest.fixture(autouse=True)
def patches_that_end(monkeypatch):
    """A script keeps these patches for life, and the other tests must not."""
    with ExitStack() as stack:
        monkeypatch.setattr(
            loaders, "around", lambda *target: lambda f: stack.enter_context(patched(*target, f))
        )
        yield
    if "__setattr__" in vars(DistributedSampler):
        del DistributedSampler.__setattr__


def test_a_recorded_batch_brings_its_indices_its_samples_and_what_the_dataset_drew_from():
    class Augmented:
        def __getitem__(self, index):
            random.random()
            return 10 * index

    loaders.track_sampling()
    loader = DataLoader(Augmented(), batch_size=2, sampler=[3, 1, 2], collate_fn=sum)
    with loaders.recording_samples(loader):
        iterator = iter(loader)
    collated, sampled = next(iterator), loaders.sampled_by(iterator)
    assert (collated.batch, pickle.loads(collated.samples), loader.collate_fn) == (40, [30, 10], sum)
    assert (sampled.taken, list(sampled.rest)) == ([[3, 1]], [[2]])
    assert list(collated.drawn_from) == ["Python's random"]


def test_only_a_computed_epoch_or_seed_is_a_choice_of_order():
    order, number = loaders.OrderChoices(), 3
    sampler = DistributedSampler(range(4), 2, 0, seed=7)
    sampler.set_epoch(0)
    sampler.epoch = 1
    assert (order.last_set_epoch, order.other_choices) == (None, 0)
    sampler.set_epoch(number)
    sampler.epoch = number
    DistributedSampler(range(4), 2, 0, seed=number)
    assert (order.last_set_epoch, order.other_choices) == ("3", 2)


def test_loaders_of_one_dataset_have_one_number():
    class Samples(list):
        pass

    numbers, plain, other = loaders.DatasetNumbers(), [1], Samples([1])
    with listening(numbers):
        made = [DataLoader(dataset) for dataset in (plain, other, [1], other, plain)]
    assert [numbers.of(loader) for loader in reversed(made)] == [1, 2, 3, 2, 1]
