"""Tensors of odd types and layouts, and a model's buffers."""

import struct

import torch
from torch import nn

from bench.system.tensors import assign, flatten, host_bytes, narrowed
from bench.system.tensors.buffers import Buffers, lay_out, layout_of


def test_a_tensors_bytes_are_those_of_its_elements_in_row_major_order():
    assert host_bytes(torch.tensor([[1.0, 2.0], [3.0, 4.0]]).T).tobytes() == struct.pack("4f", 1, 3, 2, 4)
    assert host_bytes(torch.tensor([1 + 2j]).conj()).tobytes() == struct.pack("2f", 1, -2)


def test_tensors_of_mixed_types_come_back_from_one_run_of_bytes():
    sent = [torch.tensor([True]), torch.tensor([2**60 + 1]), torch.zeros(0), torch.tensor([0.5, 2.0])]
    received = [torch.zeros_like(tensor) for tensor in sent]
    flatten(received)[1](flatten(sent)[0])
    assert all(map(torch.equal, sent, received))


def test_an_expanded_tensor_is_assigned_in_place():
    memory = torch.zeros(1)
    assign(memory.expand(3), torch.full((3,), 7.0))
    assert memory.item() == 7


def test_a_span_of_a_shard_is_counted_in_the_whole_tensors_elements():
    assert narrowed(torch.arange(10, 20), range(10, 20), range(13, 15)).tolist() == [13, 14]


def test_a_snapshot_undoes_a_buffer_that_was_changed_reassigned_or_created():
    model = nn.BatchNorm1d(2)
    mean, layout, snapshot = model.running_mean, layout_of(model), Buffers.of(model)
    mean += 1
    model.running_var = torch.zeros(5)
    model.register_buffer("late", torch.ones(1))
    other = nn.BatchNorm1d(2)
    lay_out(other, layout_of(model))
    snapshot.restore(model)
    assert (layout_of(model), model.running_mean is mean) == (layout, True)
    assert (mean.tolist(), model.running_var.tolist()) == ([0, 0], [1, 1])
    assert (other.running_var.shape, other.late.shape) == ((5,), (1,))
