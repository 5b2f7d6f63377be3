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
