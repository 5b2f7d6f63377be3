"""A plan that follows a sampler has the batches of a real DataLoader."""

import pytest
import torch

from bench.config.hydra_config import compose
from bench.launch.prepare import prepare


@pytest.mark.parametrize("sampler", ["none", "distributed"])
def test_a_samplers_batches_are_those_of_a_plain_script(sampler):
    spec = prepare(
        compose(f"sampler={sampler} nodes=3 batch_size=8 accumulate=2 dataset.samples=100 epochs=2".split())
    )
    for rank in range(3):
        torch.manual_seed(1234)
        shares = torch.utils.data.DistributedSampler(range(100), 3, rank, seed=1234)
        loader = torch.utils.data.DataLoader(
            range(100), 8, **{"shuffle": True} if sampler == "none" else {"sampler": shares}
        )
        script = [batch.tolist() for epoch in range(2) for batch in (shares.set_epoch(epoch), loader)[1]]
        assert [
            b.indices.tolist() for step in spec.plan.steps() for b in step.batches if b.rank == rank
        ] == script
