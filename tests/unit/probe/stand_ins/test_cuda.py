"""The mode that moves what is meant for a GPU to the CPU."""

import pytest
import torch

from bench.probe.stand_ins import ON_CPU
from bench.probe.stand_ins.cuda import StandIn


@pytest.mark.parametrize(
    ("make", "names_a_gpu"),
    [
        (lambda: torch.ones(2).cuda(), True),
        (lambda: torch.ones(2).to(1), True),
        (lambda: torch.ones(2, device="cuda:1"), True),
        (lambda: torch.nn.LayerNorm(2).to(torch.device("cuda")).weight, True),
        (lambda: torch.ones(2).to(torch.float64).pin_memory(), False),
    ],
)
def test_a_tensor_for_a_gpu_lands_on_the_cpu_with_a_note(make, names_a_gpu):
    notes = {}
    with StandIn(0, 2, notes):
        made = make()
    assert (made.device.type, made.tolist()) == ("cpu", [1, 1])
    assert list(notes.values()) == ([ON_CPU] if names_a_gpu else [])
