"""One contract for every backend, on gradients whose mean can be worked out by hand."""

import pytest
import torch
from support import LOSSLESS, on_every_rank
from torch import nn

RANKS = 3
# For each step, each rank's micro-batches: the input, and whether the optional parameter is used.
STEPS = [
    [[(3, True)], [(6, True)], [(9, True)]],
    [[(3, False), (6, False)], [(12, True), (3, False)], [(-6, False)]],
    [[(24, False)], [(3, False)], []],
    [[(6, True)], [], []],
]
MEANS = [(6, 6), (6, 4), (9, None), (2, 2)]


class Probe(nn.Module):
    """Each used parameter's gradient is the input. The buffer adds up the inputs."""

    def __init__(self, rank):
        super().__init__()
        self.always = nn.Parameter(torch.full((2, 3), 1.0 + rank))
        self.optional = nn.Parameter(torch.ones(5))
        self.frozen = nn.Parameter(torch.full((1,), 7.0 + rank), requires_grad=False)
        self.register_buffer("total", torch.tensor(100 * rank))
        self.seen = []

    def forward(self, value, use_optional):
        self.seen.append(int(self.total))
        self.total += value
        return value * (self.always.sum() + (self.optional.sum() if use_optional else 0))


def exercise(job, process):
    model, parts = Probe(process), job.parts(process)
    means, first_seen = [], []
    with parts.attach(model, torch.optim.SGD(model.parameters(), 0.5), parts.wiring) as replica:
        for step in STEPS:
            replica.optimizer.zero_grad()
            model.seen.clear()
            for batches in (step[rank] for rank in parts.wiring.ranks):
                for number, batch in enumerate(batches, 1):
                    with replica.accumulating(last=number == len(batches)):
                        replica.model(*batch).backward()
            replica.finish_gradients()
            gradients = (model.always.grad, model.optional.grad)
            means.append(tuple(None if g is None else g.unique().item() for g in gradients))
            first_seen.append(model.seen[:1])
            replica.optimizer.step()
    return means, first_seen, model.always.unique().item(), model.frozen.item()


@pytest.mark.parametrize(
    "choice",
    [
        *(f"backend={name}" for name in ["serial", *LOSSLESS, "ddp_fp16"]),
        *(f"backend={name} backend.compression=fp16" for name in LOSSLESS if name != "ddp"),
        *(f"backend={name} reduction=exact" for name in ("serial", "allreduce", "bucketed", "ddp", "byteps")),
        "backend=byteps nproc_per_node=[2,1] nodes=2 backend.bucket_mb=1e-6",
        *(f"backend={name} backend.bucket_mb=1e-6" for name in ("bucketed", "ddp", "byteps")),
    ],
)
def test_every_gradient_is_the_mean_over_the_ranks(choice, tmp_path):
    results = on_every_rank(f"model=branchnet nodes={RANKS} {choice}", exercise, tmp_path)
    # Rank 0's running total, which an exact run moves in a step's first micro-batch only.
    totals = [0, 3, 6, 30] if "exact" in choice else [0, 3, 12, 36]
    for rank, (means, first_seen, weight, frozen) in enumerate(results):
        assert means == MEANS
        assert first_seen == [
            [total] if step[rank] else [] for total, step in zip(totals, STEPS, strict=True)
        ]
        assert weight == 1 - 0.5 * (6 + 6 + 9 + 2)
        assert frozen == 7
