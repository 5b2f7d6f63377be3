"""The checkpoint file."""

import pytest
import torch

from bench.harness.checkpoint import Checkpoint


def test_shared_and_unusual_tensors_come_back_as_they_were():
    weight = torch.arange(6.0).view(2, 3)
    tensors = {"weight": weight, "tied": weight, "turned": weight.T, "complex": torch.tensor([1 + 2j])}
    back = Checkpoint.from_bytes(Checkpoint(7, tensors, {"count": [1]}).to_bytes())
    assert (back.step, back.states, back.tensors.keys()) == (7, {"count": [1]}, tensors.keys())
    assert all(torch.equal(back.tensors[name], tensor) for name, tensor in tensors.items())


def test_one_changed_bit_of_a_tensor_is_noticed():
    weight = torch.full((4,), 1.5)
    content = bytearray(Checkpoint(1, {"weight": weight}, {}).to_bytes())
    content[content.index(weight.numpy().tobytes())] ^= 1
    with pytest.raises(ValueError, match="checksum"):
        Checkpoint.from_bytes(bytes(content))


def test_a_sparse_tensor_comes_back_with_its_repeated_rows():
    """To coalesce a momentum would change how it rounds from then on."""
    momentum = torch.sparse_coo_tensor([[5, 2, 5]], [[1.0], [2.0], [4.0]], (9, 1), check_invariants=True)
    stored = Checkpoint(3, {"optimizer/momentum_buffer/weight": momentum}, {}).to_bytes()
    (found,) = Checkpoint.from_bytes(stored).tensors.values()
    assert (found.shape, found.is_coalesced()) == ((9, 1), False)
    assert (found._indices().tolist(), found._values().tolist()) == ([[5, 2, 5]], [[1], [2], [4]])
