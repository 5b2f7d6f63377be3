"""A stream that is shared out among ranks and loader workers, into a packed LSTM."""

import torch
import torch.distributed as dist
import toy
from torch import nn
from torch.nn.utils.rnn import pack_sequence

toy.start()
rank, world = dist.get_rank(), dist.get_world_size()


class Sequences(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for number in range(rank * worker.num_workers + worker.id, 144, world * worker.num_workers):
            yield torch.randn(3 + number % 7, 6, generator=torch.Generator().manual_seed(number))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 12, 2, dropout=0.2), nn.Linear(12, 1)

    def forward(self, packed):
        return self.head(self.lstm(packed)[1][0][-1]).flatten()


def collate(sequences):
    return pack_sequence(sequences, enforce_sorted=False), torch.stack([s.mean() for s in sequences])


model = nn.parallel.DistributedDataParallel(Reader())
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for packed, means in torch.utils.data.DataLoader(Sequences(), 4, num_workers=2, collate_fn=collate):
    nn.functional.l1_loss(model(packed), means).backward()
    optimizer.step()
    optimizer.zero_grad()
