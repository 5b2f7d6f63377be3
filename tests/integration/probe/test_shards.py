"""Shards, local gradients and torch's private names for them, on two real ranks."""

import pytest
import torch
import torch.distributed as dist
from support import on_every_rank
from torch import nn
from torch.distributed import fsdp as torch_fsdp
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

from bench.probe.hooks import listening
from bench.probe.models import Model
from bench.probe.private import data, distributed, fsdp
from bench.probe.private.optimizers import is_zero_redundancy
from bench.probe.shards import GradientHooks, Piece, assemble, shards_of

KINDS = ["first", "first with its own parameters", "second"]
WEIGHT = torch.arange(6.0).view(3, 2)


def sharded(kind):
    model = nn.Sequential(nn.Linear(2, 3, bias=False))
    model[0].weight.data.copy_(WEIGHT)
    if kind == "second":
        policy = torch_fsdp.MixedPrecisionPolicy(reduce_dtype=torch.float64)
        return torch_fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    return torch_fsdp.FullyShardedDataParallel(
        model,
        device_id=torch.device("cpu"),
        use_orig_params=kind != "first",
        mixed_precision=torch_fsdp.MixedPrecision(reduce_dtype=torch.float64),
    )


def read(kind, rank):
    """Each rank's gradient is `1 + rank` everywhere."""
    model, local = Model("net", sharded(kind)), []

    def piece(of):
        ((name, shard),) = shards_of(model).items()
        assert (name, shard.is_sharded) == ("net:0.weight", True)
        found = getattr(shard, of)
        return found.shape, found.start, found.values.flatten().tolist()

    found = {"at first": piece("weights")}
    hooks = GradientHooks(lambda name, gradient: local.append((name, gradient.tolist())))
    hooks.add(shards_of(model), model.modules())
    with listening(hooks):
        model.outermost(torch.full([1, 2], 1.0 + rank)).sum().backward()
    return found | {
        "weights": piece("weights"),
        "gradient": piece("gradient_piece"),
        "local": local,
        "types": fsdp.mixed_precision(model.outermost),
        "gathered": [tuple(whole.shape) for whole in fsdp.gathered_parameters(model.outermost).values()],
        "managed": [fsdp.is_managed(module) for module in (list(model.modules())[-1][1], nn.Linear(1, 1))],
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    def body(job, rank):
        before = sum(distributed.collectives_begun().values())
        dist.all_reduce(torch.ones(1))
        found = {"collectives": sum(distributed.collectives_begun().values()) - before}
        distributed.default_store().set(f"from {rank}", str(rank))
        found["stored"] = distributed.default_store().get(f"from {1 - rank}")
        layers = [replicate(nn.Linear(1, 1)), nn.Linear(1, 1)]
        found["replicated"] = list(map(distributed.is_replicated, layers))
        found["zero"] = is_zero_redundancy(ZeroRedundancyOptimizer(layers[1].parameters(), torch.optim.SGD))
        return found | {kind: read(kind, rank) for kind in KINDS}

    return on_every_rank("nodes=2", body, tmp_path_factory.mktemp("logs"))


@pytest.mark.quick
@pytest.mark.parametrize("kind", KINDS)
def test_the_ranks_shards_make_up_the_weights_and_the_mean_gradient(ranks, kind):
    def whole(what):
        pieces = (found[kind][what] for found in ranks)
        return assemble(Piece(shape, start, torch.tensor(values)) for shape, start, values in pieces).tolist()

    assert whole("at first") == whole("weights") == WEIGHT.tolist()
    assert whole("gradient") == [[1.5] * 2] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_ranks_whole_gradient_is_seen_before_the_exchange(ranks, kind):
    for rank, found in enumerate(ranks):
        assert found[kind]["local"] == [("net:0.weight", [[1 + rank] * 2] * 3)]


@pytest.mark.parametrize("kind", KINDS)
def test_fsdps_private_state_is_read(ranks, kind):
    found = ranks[0][kind]
    assert (found["types"], found["managed"]) == ({torch.float64}, [True, False])
    assert found["gathered"] == ([(3, 2)] if kind == "second" else [])


def test_the_private_state_of_a_process_group_and_its_wrappers_is_read(ranks):
    for rank, found in enumerate(ranks):
        assert (found["collectives"], int(found["stored"])) == (1, 1 - rank)
        assert (found["replicated"], found["zero"]) == ([True, False], True)


def test_persistent_workers_keep_their_iterator_and_their_dataset_until_they_are_dropped():
    samples = [1]
    loader = DataLoader(samples, batch_size=None, num_workers=1, persistent_workers=True)
    first = data.remaining_indices(iter(loader))
    samples[0] = 2
    assert (list(loader), data.remaining_indices(iter(loader)) is first) == ([1], False)
    data.drop_persistent_workers(loader)
    assert list(loader) == [2]
