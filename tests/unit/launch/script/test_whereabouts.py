"""How ranks that wait on GPUs are told from ranks that work."""

from types import SimpleNamespace

import pytest

from bench.errors import RunFailure
from bench.launch.script import whereabouts
from bench.probe.mailbox import Mailbox
from bench.probe.positions import Position, Waiter
from bench.simulator import GAP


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


@pytest.mark.parametrize(
    ("waiters", "is_ours"),
    [
        ((Waiter.SIMULATED_STREAM, Waiter.SIMULATED_STREAM), False),
        ((Waiter.SIMULATED_STREAM, Waiter.UNKNOWN), False),
        ((Waiter.HOST, Waiter.UNKNOWN), False),
        ((Waiter.SIMULATED_STREAM, Waiter.HOST), True),
        ((Waiter.SIMULATED_SIDE_STREAM, Waiter.SIMULATED_STREAM), True),
    ],
)
def test_a_deadlock_that_real_gpus_might_not_have_is_not_the_scripts(tmp_path, monkeypatch, waiters, is_ours):
    monkeypatch.setattr(whereabouts, "Deadline", lambda _: SimpleNamespace(has_passed=lambda: True))
    ranks = whereabouts.Whereabouts(Mailbox(tmp_path), lambda pid: pid, has_nccl=False)
    idle = SimpleNamespace(cpu_times=lambda: [0, 0, 0, 0], children=lambda recursive: [])
    monkeypatch.setattr(ranks, "_process", lambda rank: idle)
    for rank, waiter in enumerate(waiters):
        ranks.positions[rank] = Position(rank, 2, 0, "all_reduce", f"train.py:{rank}", True, 0, waiter)
    if is_ours:
        with pytest.raises(RunFailure, match=f"{GAP} .* rank 1 is in all_reduce at train.py:1"):
            ranks.are_deadlocked()
    else:
        assert ranks.are_deadlocked()
