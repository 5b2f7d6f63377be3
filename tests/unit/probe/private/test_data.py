"""torch's private names in a DataLoader do what we rely on. Workers are tested in tests/integration/."""

from torch.utils.data import DataLoader

from bench.probe.private import data
from bench.system.patching import patched


def test_a_loader_takes_its_indices_and_fetches_its_batch_through_the_private_names():
    calls = []

    def log(original, *args):
        calls.append(original(*args))
        return calls[-1]

    iterator = iter(DataLoader("abcde", batch_size=2, collate_fn="".join))
    with patched(*data.NEXT_INDICES, log), patched(*data.FETCH, log):
        next(iterator)
    assert (calls, list(data.remaining_indices(iterator))) == ([[0, 1], "ab"], [[2, 3], [4]])


def test_samples_are_fetched_by_the_indices_of_the_loaders_sampler_with_or_without_batches():
    for batch_size, expected in ((2, [["a", "b"], ["c"]]), (None, [["a"], ["b"], ["c"]])):
        loader = DataLoader("abc", batch_size)
        assert [data.fetch_samples(loader, indices) for indices in data.index_sampler(loader)] == expected


def test_a_loader_makes_its_iterator_through_the_private_name():
    with patched(*data.MAKE_ITERATOR, lambda *_: iter("made")):
        assert list(DataLoader("abc")) == list("made")
