"""Scripts whose epoch outlasts a check. Run as `epoch_loops.py NAME [--bug]`."""

import itertools
import sys
import time

import torch
import torch.distributed as dist
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler

BUG = "--bug" in sys.argv
X = torch.randn(2000, 6, generator=torch.Generator().manual_seed(0))


class Made(data.Dataset):
    """Samples that are made on demand."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.randn(6, generator=torch.Generator().manual_seed(index))


class Stream(data.IterableDataset):
    def __init__(self, source):
        self.source, self.epoch = source, 0

    def __iter__(self):
        return iter(self.source(self.epoch))

    def set_epoch(self, epoch):
        self.epoch = epoch


def order(seed, size=2000):
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed))


def share(items):
    """Return this rank's share. With the bug it is shared out twice."""
    for _ in range(1 + BUG):
        items = itertools.islice(items, rank, None, world)
    return items


def billion():
    mine = range(10**9)[rank::world]
    return DataLoader(Made(10**9), 32, sampler=mine[rank::world] if BUG else mine)


def overlapping_billion():
    size = 10**9 // world
    start = rank * (size // 2 if BUG else size)
    return DataLoader(data.Subset(Made(10**9), range(start, start + size)), 32)


def shuffled_millions():
    made = Made(5 * 10**6)
    return DataLoader(made, 64, sampler=DistributedSampler(made, seed=rank * BUG))


def stream():
    return DataLoader(Stream(lambda _: share(X)), 4)


def augmented_stream():
    return DataLoader(Stream(lambda _: (x + 0.1 * torch.randn(6) for x in share(X))), 4)


def endless_stream():
    return DataLoader(Stream(lambda _: map(Made(0).__getitem__, share(itertools.count()))), 16)


def cycled_stream():
    return DataLoader(Stream(lambda _: itertools.cycle(share(range(2000)))), 16, collate_fn=lambda i: X[i])


def stream_that_runs_dry():
    def source(_):
        yield from share(X)
        time.sleep(1000)

    return DataLoader(Stream(source), 4)


def leaves_an_endless_stream():
    return itertools.islice(endless_stream(), 3)


def stream_in_parts():
    """Each pass goes on from where the one before was left."""
    rest = share(X)
    loader = DataLoader(Stream(lambda _: rest), 8)
    return (x for _ in range(20) for x in itertools.islice(loader, 2))


def uneven_stream():
    return DataLoader(Stream(lambda _: X.tensor_split([1200][: world - 1])[rank]), 4)


def shuffled_stream():
    """Each rank shuffles by a seed of its own, with the bug, and then shares its part out among workers."""

    def source(epoch):
        return X[order(epoch + rank * BUG)][rank::world][data.get_worker_info().id :: 2]

    loader = DataLoader(Stream(source), 4, num_workers=2)
    for epoch in range(2):
        loader.dataset.set_epoch(epoch)
        yield from loader


def stream_without_set_epoch():
    loader = DataLoader(Stream(lambda epoch: X[order(epoch)][rank::world]), 4)
    for epoch in range(2):
        if not BUG:
            loader.dataset.set_epoch(epoch)
        yield from loader


def datasets_of_their_own():
    return DataLoader(data.Subset(X, range(2000)) if world == 1 else X[order(rank * BUG)][rank::world], 4)


def two_loaders():
    def loader(rows, seed):
        return DataLoader(rows, 4, sampler=DistributedSampler(rows, seed=seed))

    return map(torch.cat, zip(loader(X[:1000], 0), loader(X[1000:], rank * BUG), strict=True))


def weighted():
    weights = torch.where(torch.arange(2000) % 12 == 0, 11.0, 1.0)
    sampler = data.WeightedRandomSampler(weights, 2000 // world)
    return DataLoader(X, 4, sampler=DistributedSampler(X) if BUG and world > 1 else sampler)


def evaluated():
    """It tests on its own training data between the epochs, in the order of the epoch before."""
    sampler = DistributedSampler(X)
    batches = data.BatchSampler(sampler, 4, drop_last=True)
    loader = DataLoader(X, batch_sampler=batches, num_workers=1, persistent_workers=True)
    for epoch in range(2):
        if not BUG:
            sampler.set_epoch(epoch)
        yield from loader
        with torch.no_grad():
            dist.all_reduce(sum(model(x).sum() for x in loader))


def tested_now_and_then():
    """All ranks take the same test batch every few steps, from a loader that is never reshuffled."""
    test = DataLoader(X[:400], 8, sampler=DistributedSampler(X[:400], 1, 0))
    tests = (x for _ in itertools.count() for x in test)
    for step, x in enumerate(DataLoader(X, 4, sampler=DistributedSampler(X))):
        yield x
        if step % 2:
            with torch.no_grad():
                model(next(tests))


def rebuilt():
    for epoch in range(2):
        rows = data.TensorDataset(X)
        sampler = DistributedSampler(rows) if BUG else DistributedSampler(rows, seed=epoch)
        yield from (x for (x,) in DataLoader(rows, 4, sampler=sampler))


def constant_epoch():
    loader = DataLoader(X, 4, sampler=DistributedSampler(X))
    for _ in range(2):
        loader.sampler.set_epoch(0)
        yield from loader


def unshuffled_on_ranks():
    sampler = DistributedSampler(X, shuffle=False) if world > 1 else None
    loader = DataLoader(X, 4, shuffle=sampler is None, sampler=sampler)
    return (x for _ in range(2) for x in loader)


def epoch_from_steps():
    loader, steps = DataLoader(X, 4, sampler=DistributedSampler(X)), 0
    while steps < 1000:
        loader.sampler.set_epoch(steps // len(loader))
        for x in loader:
            steps += 1
            yield x


def seed_from_steps():
    steps = 0
    while steps < 1000:
        for x in DataLoader(X, 4, sampler=DistributedSampler(X, seed=steps * 4 * world // len(X))):
            steps += 1
            yield x


def attribute_from_steps():
    loader, steps = DataLoader(X, 4, sampler=DistributedSampler(X)), 0
    while steps < 1000:
        loader.sampler.epoch = steps // len(loader)
        for x in loader:
            steps += 1
            yield x


def cycled():
    return itertools.cycle(DataLoader(X, 4, sampler=DistributedSampler(X)))


def counts_its_batches():
    loader = DataLoader(X, 4, sampler=DistributedSampler(X))
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        batches = iter(loader)
        for _ in range(len(loader)):
            yield next(batches)


def stalls_between_epochs():
    yield from DataLoader(X, 4, sampler=DistributedSampler(X))
    time.sleep(1000)


def picks_its_batches():
    return share(DataLoader(Stream(lambda _: X), 4))


def no_loader():
    return X[rank::world].split(4)


dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)
model = torch.nn.Linear(6, 1)
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in globals()[sys.argv[1]]():
    optimizer.zero_grad()
    parallel(batch).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
