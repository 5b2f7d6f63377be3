"""The inside of a DataLoader and of its iterators."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils.fetch import _IterableDatasetFetcher, _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

# It reads a batch of a map-style dataset, in a worker if there are any, and passes it to its `collate_fn`.
FETCH = (_MapDatasetFetcher, "fetch")
FETCHERS = (_MapDatasetFetcher, _IterableDatasetFetcher)  # the second does likewise for a stream
NEXT_BATCH = (_BaseDataLoaderIter, "__next__")  # of any loader, in the process that trains
# An iterator takes each batch's indices by it, in the main process, and for a stream too.
NEXT_INDICES = (_BaseDataLoaderIter, "_next_index")

# `__iter__` makes its iterator by this method. Some subclasses call it themselves, to keep one for good.
MAKE_ITERATOR = (DataLoader, "_get_iterator")


def index_sampler(loader: DataLoader[Any]) -> Any:
    """Return the loader's batch sampler, or its sampler if it makes no batches."""
    return loader._index_sampler


def remaining_indices(iterator: Any) -> Iterator[Any]:
    """Return the source of a loader's iterator's indices. It is a new object in each epoch."""
    remaining: Iterator[Any] = iterator._sampler_iter
    return remaining


def fetch_samples(loader: DataLoader[Any], indices: Any) -> list[Any]:
    """Read one batch of a map-style dataset in this process, without collating it."""
    is_batched = loader.batch_sampler is not None
    loaded = _MapDatasetFetcher(loader.dataset, is_batched, lambda samples: samples, False).fetch(indices)
    return list(loaded) if is_batched else [loaded]


def drop_persistent_workers(loader: DataLoader[Any]) -> None:
    """Make the loader's next epoch start new workers, which get the dataset as it is then."""
    if loader._iterator is not None:
        loader._iterator = None
