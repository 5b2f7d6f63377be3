"""Which GPU each rank gets, on made-up machines."""

import pytest
import torch

from bench.config.hydra_config import compose
from bench.errors import BadInput
from bench.launch.placement import Machine, place
from bench.system.gpus import Gpu


def machine(name, gpus):
    return Machine(name, "a CPU", [0, 1], [Gpu(f"{name}{n}", "a GPU") for n in gpus])


@pytest.mark.parametrize(
    ("line", "machines", "uuids", "transport"),
    [
        ("gpus=2", [machine("a", [0, 1, 2])] * 2, "a0 a1", "nccl"),
        ("nodes=2", [machine("a", [0])] * 2, "a0 a0", "gloo"),
        ("gpus=2 transport=gloo", [machine("a", [0])] * 2, "a0 a0", "gloo"),
        ("nodes=[2,1]", [machine("a", [0, 1])] * 2 + [machine("b", [0, 1])], "a0 a1 b0", "nccl"),
        # As under srun --gpus-per-task=1, where each rank sees only its own.
        ("gpus=2", [machine("a", [1]), machine("a", [0])], "a1 a0", "nccl"),
        ("nodes=1 nproc_per_node=4", [machine("a", [0, 1]), machine("a", [2, 3])] * 2, "a0 a2 a1 a3", "nccl"),
        ("gpus=2", [machine("a", [0, 1]), machine("a", [0])], "a1 a0", "nccl"),
        ("paced=true", [machine("a", [0])] * 2, "", "gloo"),
        ("paced=true device=cuda", [machine("a", [0, 1])] * 2, "a0 a1", "nccl"),
        ("launcher=emulated link=1gbit", [machine("a", [0, 1])] * 2, "", "gloo"),
        ("device=cpu", [machine("a", [0, 1])] * 2, "", "gloo"),
    ],
)
def test_each_rank_gets_a_gpu_of_its_own_where_there_are_enough(
    monkeypatch, line, machines, uuids, transport
):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    config = compose(line.split())
    placement = place(config, config.launcher, machines)
    assert ([gpu.uuid for gpu in placement.gpus], placement.transport) == (uuids.split(), transport)
    assert placement.shares_gpus == (uuids == "a0 a0")


@pytest.mark.parametrize(
    ("line", "machines", "said"),
    [
        ("gpus=2", [machine("a", [0])] * 2, "needs 2 GPUs, and torch finds 1"),
        ("transport=nccl", [machine("a", [0])] * 2, "2 ranks would share 1 GPU"),
        ("device=cuda", [machine("a", [0]), machine("b", [])], "no GPU for rank 1"),
        ("device=auto", [machine("a", [0]), machine("b", [])], "rank 1 has no GPU"),
    ],
)
def test_a_device_is_never_swapped_for_another(monkeypatch, line, machines, said):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    with pytest.raises(BadInput, match=said):
        place(compose(line.split()), "local", machines)


@pytest.mark.parametrize(
    ("gpu", "reason"),
    [
        (Gpu("a", "V100", "no kernels for V100"), "no kernels"),
        (Gpu("a", "A100", is_exclusive=True), "exclusive mode"),
    ],
)
@pytest.mark.parametrize("is_serial", [False, True])
def test_auto_leaves_a_gpu_that_the_run_cannot_use_and_says_why(gpu, reason, is_serial):
    machines = [Machine("a", "a CPU", [0], [gpu])] * 2
    placement = place(compose(), "local", machines, is_serial)
    assert (placement.device, reason in placement.notes[0]) == ("cpu", True)
    with pytest.raises(BadInput, match=f"{reason}.*device=cpu"):
        place(compose(["device=cuda"]), "local", machines)


def test_one_rank_may_have_an_exclusive_gpu():
    assert place(
        compose(["nodes=1"]), "local", [Machine("a", "", [0], [Gpu("a", "", is_exclusive=True)])]
    ).gpus


def test_ranks_that_see_only_their_own_gpu_are_warned_of_nccl(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    apart, together = [machine("a", [0]), machine("a", [1])], [machine("a", [0, 1])] * 2
    assert "--gpus-per-node" in place(compose(), "slurm", apart).notes[0]
    assert not place(compose(), "slurm", together).notes
