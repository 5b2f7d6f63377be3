"""Which GPUs `check` takes, and how it finds ranks that wait on them. test_gpu_checks.py has real GPUs."""

from types import SimpleNamespace

import pytest

from bench.config.check import CheckConfig
from bench.launch.script import check, whereabouts
from bench.system.gpus import Gpu
from bench.verify.twin.mailbox import Mailbox
from bench.verify.twin.messages import Position


@pytest.mark.parametrize(
    ("device", "present", "taken"), [("auto", 2, 0), ("auto", 4, 3), ("cuda", 2, 1), ("cuda", 3, 3)]
)
def test_ranks_share_a_gpu_only_when_asked_to(monkeypatch, device, present, taken):
    monkeypatch.setattr(check, "visible_gpus", lambda: [Gpu(str(n), "a GPU") for n in range(present)])
    gpus, notes = check._gpus_for(CheckConfig(ranks=3, device=device))
    assert len(gpus) == taken
    assert ["took the CPU" in note and "2 GPUs" in note for note in notes] == ([] if taken else [True])


@pytest.mark.parametrize(
    ("has_nccl", "operations", "spinning", "is_deadlocked"),
    [
        (True, ("a backward pass", "barrier"), 1, True),
        (True, ("a forward pass", "barrier"), 0, False),  # it may be compiling
        (True, ("barrier", "barrier"), 1, False),  # from two lines, while NCCL connects
        (False, ("a backward pass", "barrier"), 1, False),
    ],
)
def test_a_rank_that_spins_in_nccl_counts_as_waiting(
    tmp_path, monkeypatch, has_nccl, operations, spinning, is_deadlocked
):
    seconds = iter(range(1, 100))

    def process(rank):
        used = next(seconds) if rank == spinning else 0
        return SimpleNamespace(cpu_times=lambda: [used, 0, 0, 0], children=lambda recursive: [])

    monkeypatch.setattr(whereabouts, "Deadline", lambda _: SimpleNamespace(has_passed=lambda: True))
    ranks = whereabouts.Whereabouts(Mailbox(tmp_path), lambda pid: pid, has_nccl)
    monkeypatch.setattr(ranks, "_process", process)
    for rank, operation in enumerate(operations):
        ranks.positions[rank] = Position(rank, 2, 0, operation, f"train.py:{rank}", True, 0)
    assert [ranks.are_deadlocked() for _ in range(2)][-1] == is_deadlocked
