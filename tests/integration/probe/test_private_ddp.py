"""torch's private names in DDP do what we rely on, in a group of one rank."""

import multiprocessing
import os
from functools import wraps

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from bench.probe.private import distributed


def on_one_rank(test):
    """Run the test in a child, since later runs fork from this process, which must have no group."""

    def in_a_group():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        test()

    @wraps(test)
    def run():
        child = multiprocessing.get_context("fork").Process(target=in_a_group)
        child.start()
        child.join()
        assert child.exitcode == 0

    return pytest.mark.quick(run)


@on_one_rank
def test_ddp_leaves_the_listed_tensors_alone_and_keeps_its_hooks():
    model = nn.Linear(1, 1)
    setattr(model, distributed.IGNORED_BY_DDP, ["bias"])
    wrapper = DistributedDataParallel(model)
    wrapper.register_comm_hook(None, allreduce_hook)
    assert wrapper.parameters_to_ignore == {"bias"}
    assert distributed.communication_hooks(wrapper) == [(allreduce_hook, None)]


@on_one_rank
def test_the_functional_collectives_are_in_their_namespace():
    operations = getattr(torch.ops, distributed.FUNCTIONAL_COLLECTIVES)
    assert (
        operations.wait_tensor(operations.all_reduce(torch.ones(1), "sum", dist.group.WORLD.group_name)) == 1
    )
