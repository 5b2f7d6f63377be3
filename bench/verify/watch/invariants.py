"""What the ranks of a watched script must have in common, and what they must not."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from bench.errors import listed
from bench.records import Cause, Finding
from bench.verify.watch.backward import Loss
from bench.verify.watch.evidence import Doubt

Prints = list[int | None]


@dataclass(frozen=True)
class Replica:
    """One rank's weights."""

    layout: int  # a digest of their names, shapes and dtypes
    trained: dict[str, int]
    frozen: dict[str, int]
    has_nan: bool


@dataclass(frozen=True)
class Seen:
    """One rank's step, as it reaches the optimizer."""

    layout: int  # of the parameters whose gradients were seen
    saw_forward: bool
    under_ddp: bool
    buffers: dict[str, int]
    inputs: list[Prints]
    random_state: int | None
    rates: list[float]
    left_over: dict[str, bool]
    local_gradient: Prints
    delivered: dict[str, int]  # unless zero
    is_finite: bool
    passes: int
    samples: int
    elements: int
    loss: tuple[float, list[float], bool, float | None]


def unlike_rank_0(prints: Sequence[Mapping[str, int]]) -> list[tuple[int, str]]:
    """Each rank that differs, and in which tensor."""
    return [
        (rank, name)
        for rank, named in enumerate(prints)
        for name, value in named.items()
        if value != prints[0].get(name, value)
    ]


def was_exchanged(ranks: Sequence[Seen], tensor: str) -> bool:
    received = {seen.delivered.get(tensor) for seen in ranks}
    return len(received) == 1 and None not in received


def replicas_differ(rank: int, tensor: str, step: int) -> Finding:
    fix = "Look for anything that changes weights on some ranks only"
    fix = fix if step else "Broadcast the weights before training"
    return Finding(Cause.REPLICAS_DIFFER, step, rank, tensor, f"{_differs(rank, tensor, step)} {fix}.")


def frozen(replicas: Sequence[Replica], step: int) -> Doubt | None:
    for rank, tensor in unlike_rank_0([replica.frozen for replica in replicas]):
        excuse = "It takes no gradient, so each rank may be meant to keep its own."
        return Doubt(Cause.REPLICAS_DIFFER, f"{_differs(rank, tensor, step)} {excuse}")
    return None


def buffers(ranks: Sequence[Seen], step: int) -> Finding | Doubt | None:
    """DDP keeps buffers as it was told to, and only a norm's statistics are known to be meant as one."""
    unlike = unlike_rank_0([seen.buffers for seen in ranks])
    for rank, tensor in unlike:
        if tensor.endswith(("running_mean", "running_var")) and not ranks[rank].under_ddp:
            fix = "Broadcast rank 0's buffers before each step's first forward pass."
            return Finding(Cause.BUFFERS_DIFFER, step, rank, tensor, f"{_differs(rank, tensor, step)} {fix}")
    excuse = 'If each rank is meant to keep its own, pass expect="buffers_differ".'
    return Doubt(Cause.BUFFERS_DIFFER, f"{_differs(*unlike[0], step)} {excuse}") if unlike else None


def duplicates(ranks: Sequence[Seen], step: int) -> Finding | Doubt | None:
    if not (alike := _alike([set(map(tuple, seen.inputs)) for seen in ranks])):
        return None
    subject = f"at step {step} ranks {listed(alike)} were fed the same inputs."
    random_states = {ranks[rank].random_state for rank in alike}
    losses = {Loss(*ranks[rank].loss).value for rank in alike}
    if len(random_states) == 1 and len(losses) == len(alike):
        excuse = "Their losses differ, so they may share a constant or a prompt, and not the targets."
        return Doubt(Cause.DUPLICATE_SAMPLES, f"{subject} {excuse}")
    message = f"{subject} Give each rank its own share of the data, as DistributedSampler does."
    return Finding(Cause.DUPLICATE_SAMPLES, step, alike[1], None, message)


def left_over(ranks: Sequence[Seen], step: int) -> Finding | Doubt | None:
    for rank, seen in enumerate(ranks):
        for tensor, is_untouched in seen.left_over.items():
            subject = f"at step {step} rank {rank}'s gradient of {tensor}"
            if not (step and is_untouched):
                message = f"{subject} did not start from zero, so the exchange could not be checked."
                return Doubt(Cause.STALE_GRADIENT, message)
            fix = "Call optimizer.zero_grad() after each update."
            message = f"{subject} still holds the previous step's. {fix}"
            return Finding(Cause.STALE_GRADIENT, step, rank, tensor, message)
    return None


def rates(ranks: Sequence[Seen], step: int) -> Finding | None:
    for rank, seen in enumerate(ranks):
        for rate, first in zip(seen.rates, ranks[0].rates, strict=True):
            if rate != first:
                message = (
                    f"at step {step} rank {rank}'s learning rate is {rate:.9g}, and rank 0's {first:.9g}. "
                    "Advance the schedule on every rank, and from the same numbers."
                )
                return Finding(Cause.LEARNING_RATE, step, rank, None, message)
    return None


def update_differs(rank: int, tensor: str, step: int) -> Finding:
    message = (
        f"at step {step} rank {rank}'s update of {tensor} is not rank 0's. Look at "
        f"the optimizer's settings and state, and at whatever changes gradients on some ranks only."
    )
    return Finding(Cause.OPTIMIZER_UPDATE, step, rank, tensor, message)


def share_randomness(ranks: Sequence[Seen]) -> bool:
    return bool(_alike([{seen.random_state} - {None} for seen in ranks]))


def _differs(rank: int, tensor: str, step: int) -> str:
    return f"at step {step} rank {rank}'s {tensor} differs from rank 0's."


def _alike(values: Sequence[Set[object]]) -> list[int]:
    """The ranks that have all that one of them has. Rank 0 may have made a further pass."""
    groups = ([rank for rank, other in enumerate(values) if some <= other] for some in values if some)
    return next((group for group in groups if len(group) > 1), [])
