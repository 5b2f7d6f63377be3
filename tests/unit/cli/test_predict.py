"""What `predict` makes of the user's model, and of steps that come through a pipe."""

import os

import pytest
import torch
import torch.distributed as dist
from predicting import STEPS, csv_of
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from bench.cli.predict import read_measured, read_work
from bench.errors import BadInput
from bench.predict.settings import PredictConfig
from bench.records.predictions import read_measurements


class Mixed(nn.Module):
    """Has a tied, a frozen, an unused and a 16-bit parameter, and a sparse table that does not train."""

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(100, 8), nn.Linear(8, 100, bias=False)
        self.head.weight = self.tokens.weight
        self.fixed = nn.Embedding(100, 8, sparse=True).requires_grad_(False)
        self.narrow, self.unused = nn.Linear(8, 8, dtype=torch.bfloat16), nn.Linear(5, 3)

    def forward(self, ids):
        return self.head(self.narrow((self.tokens(ids) + self.fixed(ids)).bfloat16()).float())


class Odd(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.tokens, self.head = nn.Embedding(100, 8), nn.Linear(8, 1)
        match kind:
            case "sparse":
                self.mask = nn.Parameter(torch.eye(3).to_sparse())
            case "lazy":
                self.head = nn.LazyLinear(1)
            case "ignored":
                self._ddp_params_and_buffers_to_ignore = ["tokens.weight"]


def profile_of(*keys):
    return read_work(PredictConfig(speed=1), [], keys).profile


def test_the_gradients_bytes_are_those_that_ddp_sends(tmp_path):
    sent = []

    def counting(group, bucket):
        sent.append(bucket.buffer().nbytes)
        return allreduce_hook(group, bucket)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(Mixed(), find_unused_parameters=True)
        model.register_comm_hook(None, counting)
        model(torch.arange(4)).sum().backward()
    finally:
        dist.destroy_process_group()
    predicted = profile_of(f"model.factory={__name__}:Mixed").gradient_bytes
    assert sum(sent) == 4 * 800 + 2 * 72 + 4 * 18 == pytest.approx(predicted, abs=2)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("sparse", "mask is itself a sparse tensor"),
        ("lazy", "head.weight without a shape"),
        ("ignored", "tokens.weight out of DDP's exchange"),
    ],
)
def test_a_model_whose_bytes_cannot_be_known_is_refused(kind, reason):
    with pytest.raises(BadInput, match=reason):
        profile_of(f"model.factory={__name__}:Odd", f"model.args.kind={kind}")


def test_steps_may_come_through_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, csv_of(STEPS).encode())
    os.close(writing)
    found = read_measured(PredictConfig(measured=f"/dev/fd/{reading}"), [])
    os.close(reading)
    assert list(found.by_variant.values()) == [read_measurements(csv_of(STEPS), "it")]
