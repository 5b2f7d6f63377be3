"""What `check` says of ranks that wait for each other on simulated GPUs."""

import pytest

from bench.simulator import GAP

SCRIPT = """
    import os, sys
    import torch, torch.distributed as dist, toy

    habit, rank = sys.argv[1], int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    hosts, other = dist.new_group(backend="gloo"), dist.new_group()
    dist.barrier(other)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(toy.model().cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step, (x, y) in enumerate(toy.batches()):
        loss = torch.nn.functional.mse_loss(model(x.cuda()), y.cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total = loss.detach().clone()
        if habit == "reduces_alone" and step == 1 and rank == 0:
            dist.all_reduce(total, group=other)
            print(total.item())
        if habit.startswith("meets_in_two_orders") and step == 1:
            if rank == 1:
                dist.barrier(hosts)
            dist.all_reduce(total)
            if habit.endswith("with_a_kernel"):
                total /= 2
            if rank == 0:
                dist.barrier(hosts)
"""


@pytest.mark.exhaustive
def test_a_queued_collective_does_not_hold_the_script(check):
    status, record, printed = check("device=simulated steps=4 -- train.py meets_in_two_orders", SCRIPT)
    assert (status, record.verdict) == (0, "equivalent"), printed


def test_ranks_that_wait_in_two_groups_are_out_of_step(check):
    _, record, printed = check("device=simulated steps=4 -- train.py reduces_alone", SCRIPT)
    assert record.finding, printed
    assert record.finding.cause == "out_of_step"
    assert "rank 0 is in all_reduce at train.py:20" in record.finding.message


@pytest.mark.exhaustive
def test_a_deadlock_that_real_gpus_would_not_have_is_called_ours(check):
    line = "device=simulated steps=4 -- train.py meets_in_two_orders_with_a_kernel"
    _, record, printed = check(line, SCRIPT)
    assert (record.verdict, record.finding, GAP in printed) == ("unchecked", None, True), printed
