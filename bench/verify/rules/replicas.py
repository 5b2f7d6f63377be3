"""The ranks must hold the same weights and buffers, and use them only once they are up to date."""

from collections.abc import Iterator, Sequence

from bench.records import Cause
from bench.system.tensors.fingerprints import differing
from bench.verify.evidence import Evidence, Hashes
from bench.verify.observations import Doubt, Stage, Violation

_UNLIKE_RANK_0 = "rank {}'s {} differs from rank 0's."


def equal_weights(ranks: Sequence[Evidence], holders: int = 1) -> Iterator[Violation | Doubt]:
    """Each run of `holders` ranks has one copy, in shards."""
    step, hashes = ranks[0].step, [evidence.weights for evidence in ranks]
    for rank, name in _unlike(ranks, hashes, *(e.initial_weights or e.weights for e in ranks[:holders])):
        seen, remedy = _UNLIKE_RANK_0.format(rank, name), "Broadcast the weights before training."
        if rank == 0:
            seen, remedy = (
                f"rank 0's {name} is not as it was built.",
                "Attaching the backend must not move weights.",
            )
        elif holders > 1 and not step:
            seen = f"rank {rank}'s shard of {name} is not from the weights that rank 0 built."
            remedy = "Broadcast the weights before sharding them."
        elif step:
            seen = f"rank {rank}'s {name} differs from rank {rank % holders}'s."
            remedy = "They agreed before: look for anything that changes weights on some ranks only."
        violation = Violation(Stage.WEIGHTS, Cause.REPLICAS_DIFFER, step, rank, name, seen, remedy)
        if name in ranks[rank].may_differ:
            yield violation.as_doubt("It takes no gradient, so each rank may be meant to keep its own.")
        else:
            yield violation


def untouched_weights(ranks: Sequence[Evidence], are_whole: bool) -> Iterator[Violation]:
    """Only the update, or the model itself, may change a weight.

    `are_whole` says that each rank updates all its weights itself. A change that sets the ranks apart then
    lasts, and is left for the next step's `equal_weights` to name.
    """
    are_apart = any(evidence.changed_weights != ranks[0].changed_weights for evidence in ranks)
    if are_whole and are_apart and not ranks[0].is_replayed:
        return
    for rank, evidence in enumerate(ranks):
        for name in evidence.changed_weights:
            if name not in evidence.written_by_model:
                seen = f"rank {rank}'s {name} changed before the update."
                remedy = "Only the update may change a weight: look at the exchange, and at hooks."
                yield Violation(Stage.UPDATE, Cause.OPTIMIZER_UPDATE, evidence.step, rank, name, seen, remedy)


def updated_in_time(ranks: Sequence[Evidence]) -> Iterator[Violation]:
    """A layer that may not have used its weight is blamed only if the replay gave another gradient."""
    for rank, evidence in enumerate(ranks):
        differs = any(violation.stage == Stage.LOCAL for violation in evidence.violations)
        for name in (name for name, is_used in evidence.early_weights.items() if is_used or differs):
            seen = f"rank {rank}'s layer with {name} ran before the last step's update of it had arrived."
            remedy = "Each layer must wait for its own update, or the step for all of them."
            yield Violation(Stage.LOCAL, Cause.STALE_WEIGHTS, evidence.step, rank, name, seen, remedy)


def equal_buffers(ranks: Sequence[Evidence]) -> Iterator[Violation | Doubt]:
    """Each must be what rank 0 ended the last step with. Where that is unknown, what rank 0 sees."""
    before = ranks[0].buffers_before
    right = (ranks[0].buffers or {}) if before is None else before
    for rank, name in _unlike(ranks, [evidence.buffers for evidence in ranks], right):
        if before is not None:
            seen = f"rank {rank}'s {name} is not what rank 0 ended the last step with."
        elif name in right and name in (ranks[rank].buffers or {}):
            seen = _UNLIKE_RANK_0.format(rank, name)
        else:
            continue  # only some ranks were seen to use it
        remedy = "Broadcast rank 0's buffers before each step's first forward pass."
        violation = Violation(Stage.BUFFERS, Cause.BUFFERS_DIFFER, ranks[0].step, rank, name, seen, remedy)
        if name in ranks[rank].may_differ:
            yield violation.as_doubt('If each rank is meant to keep its own, pass expect="buffers_differ".')
        else:
            yield violation


def equal_updates(ranks: Sequence[Evidence]) -> Iterator[Violation]:
    """For evidence that was taken just after the update."""
    for rank, name in _unlike(ranks, [evidence.weights for evidence in ranks], ranks[0].weights):
        if name not in ranks[rank].may_differ:
            seen = f"rank {rank}'s update of {name} is not rank 0's."
            remedy = "Look at the optimizer's settings and state, and at gradients changed on some ranks."
            yield Violation(
                Stage.UPDATE,
                Cause.OPTIMIZER_UPDATE,
                ranks[0].step,
                rank,
                name,
                seen,
                remedy,
                splits_replicas=True,
            )


def shared_updates(ranks: Sequence[Evidence]) -> Iterator[Violation]:
    """Where each rank updates some of the weights, and sends them to the others."""
    hashes = [evidence.updated_weights for evidence in ranks]
    for rank, name in _unlike(ranks, hashes, hashes[0] or {}):
        seen = f"rank {rank}'s {name} differs from rank 0's after the update."
        remedy = "Each rank updates only its own shard, so gather the weights after every update."
        yield Violation(
            Stage.UPDATE, Cause.REPLICAS_DIFFER, ranks[0].step, rank, name, seen, remedy, splits_replicas=True
        )


def _unlike(
    ranks: Sequence[Evidence], hashes: Sequence[Hashes | None], *right: Hashes
) -> list[tuple[int, str]]:
    """Each rank and tensor that differs. Those that may differ come last."""
    found = [
        (rank, name)
        for rank, seen in enumerate(hashes)
        if seen is not None
        for name in differing(seen, right[rank % len(right)])
    ]
    return sorted(found, key=lambda pair: pair[1] in ranks[pair[0]].may_differ)
