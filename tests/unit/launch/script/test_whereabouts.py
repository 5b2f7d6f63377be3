"""How ranks that wait on GPUs are told from ranks that work."""

from types import SimpleNamespace

import pytest

from bench.launch.script import whereabouts
from bench.probe.mailbox import Mailbox
from bench.probe.positions import Position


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
