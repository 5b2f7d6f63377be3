"""What a sparse tensor stores."""

import torch
from torch import nn

from bench.probe.private.sparse import stored_parts


def test_an_embeddings_gradient_lists_a_row_for_each_use_in_its_own_memory():
    table = nn.Embedding(9, 1, sparse=True)
    (table(torch.tensor([5, 2, 5])).flatten() * torch.tensor([1.0, 2.0, 4.0])).sum().backward()
    indices, values = stored_parts(table.weight.grad)
    assert (indices.tolist(), values.tolist()) == ([[5, 2, 5]], [[1], [2], [4]])
    values.mul_(2)
    assert table.weight.grad.to_dense()[5] == 10
