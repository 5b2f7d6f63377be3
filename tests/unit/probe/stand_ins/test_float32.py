"""The mode that raises 16-bit types."""

import pytest
import torch

from bench.probe.stand_ins.float32 import Float32

FINE = 1 + 2**-20  # float32 holds it, and 16 bits round it to 1


@pytest.mark.parametrize(
    "shorten",
    [
        lambda values: values.half(),
        lambda values: values.to(torch.bfloat16),
        lambda values: values.type(torch.HalfTensor),
        lambda values: values.type("torch.BFloat16Tensor"),
        lambda values: torch.tensor(values.tolist(), dtype=torch.float16),
    ],
)
def test_a_short_type_rounds_nothing(shorten):
    values = torch.tensor([FINE])
    assert shorten(values).item() == 1
    with Float32():
        assert shorten(values).item() == FINE


def test_stored_bytes_are_read_in_their_own_type():
    with Float32():
        values = torch.tensor([0x3C00, -0x4000], dtype=torch.int16).view(torch.float16)
    assert (values.dtype, values.tolist()) == (torch.float32, [1, -2])
