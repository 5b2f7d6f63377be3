"""A batch's tensors are found and replaced in any container, and the script's own stays as it is."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from bench.probe.batches import tensors_by_place, with_values


@dataclass(frozen=True, slots=True)
class Padded:
    values: torch.Tensor


def test_tensors_are_found_and_replaced_in_objects_too():
    zero, one = torch.zeros(1), torch.ones(1)
    pair = namedtuple("Pair", "left right")(Padded(zero), "name")
    batch = [UserDict(ids=zero), pair, SimpleNamespace(mask=zero, model=torch.nn.Linear(1, 1))]
    places = [(0, "ids"), (1, 0, "values"), (2, "mask")]
    replaced = with_values(batch, dict.fromkeys(places, one))
    assert tensors_by_place(replaced) == dict.fromkeys(places, one)
    assert tensors_by_place(batch) == dict.fromkeys(places, zero)
    assert list(map(type, replaced)) == list(map(type, batch))
