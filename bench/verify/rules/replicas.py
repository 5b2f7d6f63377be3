"""The ranks must hold the same weights, buffers and rates, and draw different samples and random numbers."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from bench.errors import listed
from bench.records import Cause
from bench.system.tensors import differing
from bench.verify.evidence import Evidence, Hashes, ScriptEvidence, WatchEvidence
from bench.verify.ledger import Doubt, Stage, Streak, Violation, wrong_update

SHARE_THE_DATA = "Give each rank its own share of the data, as DistributedSampler does."

# What `distinct_inputs` finds stands only after three steps.
MAY_BE_CONSTANTS = "They may be constants, or pad an epoch's end."
duplicates_streak = partial(Streak, 3, MAY_BE_CONSTANTS)


def unlike(hashes: Sequence[Hashes | None], *right: Hashes) -> Iterator[tuple[int, str]]:
    """Yield each rank and tensor whose hash is not right. The ranks take several shards in turn."""
    for rank, seen in enumerate(hashes):
        if seen is not None:
            yield from ((rank, name) for name in differing(seen, right[rank % len(right)]))


def equal_weights(ranks: Sequence[Evidence], *shards: Hashes) -> list[Violation | Doubt]:
    """Hold each rank's weights against rank 0's, or against the `shards` that make up one right copy."""
    step = ranks[0].step
    shards = shards or (ranks[0].weights,)
    violations = []
    for rank, name in unlike([evidence.weights for evidence in ranks], *shards):
        if rank == 0:
            seen = f"rank 0's {name} is not as it was built."
            remedy = "Attaching the backend must not move weights."
        elif step:
            seen = f"rank {rank}'s {name} differs from rank {rank % len(shards)}'s."
            remedy = "They agreed before: look for anything that changes weights on some ranks only."
        elif len(shards) > 1:
            seen = f"rank {rank}'s shard of {name} is not from the weights that rank 0 built."
            remedy = "Broadcast the weights before sharding them."
        else:
            seen = f"rank {rank}'s {name} differs from rank 0's."
            remedy = "Broadcast the weights before training."
        violations.append(Violation(Stage.WEIGHTS, Cause.REPLICAS_DIFFER, step, rank, name, seen, remedy))
    return _excusing(violations, ranks, "It takes no gradient, so each rank may be meant to keep its own.")


def equal_buffers(ranks: Sequence[Evidence], before: Hashes | None = None) -> list[Violation | Doubt]:
    """Hold each rank's buffers against what rank 0 ended the last step with, or else against what it sees."""
    step = ranks[0].step
    right = (ranks[0].buffers or {}) if before is None else before
    violations = []
    for rank, name in unlike([evidence.buffers for evidence in ranks], right):
        if before is not None:
            seen = f"rank {rank}'s {name} is not what rank 0 ended the last step with."
        elif name in right and name in (ranks[rank].buffers or {}):
            seen = f"rank {rank}'s {name} differs from rank 0's."
        else:
            continue  # only some ranks were seen to use it
        remedy = "Broadcast rank 0's buffers before each step's first forward pass."
        violations.append(Violation(Stage.BUFFERS, Cause.BUFFERS_DIFFER, step, rank, name, seen, remedy))
    return _excusing(
        violations, ranks, 'If each rank is meant to keep its own, pass expect="buffers_differ".'
    )


def _excusing(violations: list[Violation], ranks: Sequence[Evidence], excuse: str) -> list[Violation | Doubt]:
    """Turn the violations in tensors that may differ into doubts, and put those last."""
    firm = [found for found in violations if found.tensor not in ranks[found.rank].may_differ]
    excused = [found for found in violations if found.tensor in ranks[found.rank].may_differ]
    return [*firm, *(found.as_doubt(excuse) for found in excused)]


def equal_updates(ranks: Sequence[Evidence]) -> Iterator[Violation]:
    """Hold each rank's weights against rank 0's, in evidence that was taken just after the update."""
    for rank, name in unlike([evidence.weights for evidence in ranks], ranks[0].weights):
        if name not in ranks[rank].may_differ:
            seen = f"rank {rank}'s update of {name} is not rank 0's."
            remedy = "Look at the optimizer's settings and state, and at gradients changed on some ranks."
            yield wrong_update(ranks[0].step, rank, name, seen, remedy, splits_replicas=True)


def equal_rates(
    ranks: Sequence[Evidence], scheduled: Sequence[float] | None = None, tensors: Sequence[str] = ()
) -> Iterator[Violation]:
    """Hold each rank's learning rates against the schedule's, or else against rank 0's.

    `tensors` names the parameter groups, where each tensor has its own.
    """
    if scheduled is None:
        source = "and rank 0's"
        remedy = (
            "The ranks' schedules have parted. Each must advance at the same steps, and a loss or a metric "
            "that drives it must be all-reduced first."
        )
    else:
        source = "where the schedule gives"
        remedy = "Advance the schedule once a step, however many ranks there are."
    violation = partial(Violation, Stage.UPDATE, Cause.LEARNING_RATE, ranks[0].step)
    for rank, evidence in enumerate(ranks):
        for group, (rate, right) in enumerate(zip(evidence.rates, scheduled or ranks[0].rates, strict=True)):
            if not math.isclose(rate, right, rel_tol=1e-12 if scheduled else 0):
                name = tensors[group] if tensors else None
                subject = f"learning rate for {name}" if name else "learning rate"
                seen = f"rank {rank}'s {subject} is {rate:.9g}, {source} {right:.9g}."
                splits = any(other.rates != evidence.rates for other in ranks)
                yield violation(rank, name, seen, remedy, {"rate": rate, "expected": right}, splits)
                return


def distinct_random_states(ranks: Sequence[Evidence]) -> Iterator[Violation]:
    """If the model draws random numbers, no two passes may begin from the same random state."""
    if not any(evidence.uses_randomness for evidence in ranks):
        return
    earlier = set()
    passes = [pair for evidence in ranks for pair in evidence.random_states]
    for rank, state in passes:
        if state in earlier:
            alike = sorted({other for other, other_state in passes if other_state == state})
            who = f"ranks {listed(alike)}" if len(alike) > 1 else f"several micro-batches of rank {rank}"
            seen = f"{who} began from the same random state, and so drew the same dropout masks."
            remedy = "Seed each rank, or each micro-batch, differently."
            yield Violation(Stage.DATA, Cause.SHARED_RANDOMNESS, ranks[0].step, rank, None, seen, remedy)
            return
        earlier.add(state)


def distinct_inputs(ranks: Sequence[ScriptEvidence]) -> Violation | Doubt | None:
    """No two ranks may be fed the same inputs. This serves where the samples' indices are unknown."""
    inputs = [set(evidence.inputs) for evidence in ranks]
    # The ranks that have all that one of them has. Rank 0 may have made a further pass.
    groups = ([rank for rank, other in enumerate(inputs) if some <= other] for some in inputs if some)
    alike = next((group for group in groups if len(group) > 1), None)
    if not alike:
        return None
    seen = f"ranks {listed(alike)} were fed the same inputs."
    found = Violation(
        Stage.DATA, Cause.DUPLICATE_SAMPLES, ranks[0].step, alike[1], None, seen, SHARE_THE_DATA
    )
    random_states = {tuple(state for _, state in ranks[rank].random_states) for rank in alike}
    if len(random_states) == 1 and len({ranks[rank].loss.value for rank in alike}) == len(alike):
        return found.as_doubt(
            "Their losses differ, so they may share a constant or a prompt, and not the targets."
        )
    return found


def zeroed_gradients(ranks: Sequence[WatchEvidence]) -> Violation | Doubt | None:
    """Each rank's gradient must start from zero."""
    step = ranks[0].step
    for rank, evidence in enumerate(ranks):
        for name, is_untouched in evidence.left_over.items():
            subject = f"rank {rank}'s gradient of {name}"
            if step and is_untouched:
                seen = f"{subject} still holds the previous step's."
                remedy = "Call optimizer.zero_grad() after each update."
                return Violation(Stage.LOCAL, Cause.STALE_GRADIENT, step, rank, name, seen, remedy)
            text = f"at step {step} {subject} did not start from zero, so the exchange could not be checked."
            return Doubt(text, Stage.LOCAL, Cause.STALE_GRADIENT)
    return None
