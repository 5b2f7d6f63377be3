"""The rules that hold a checked script's ranks against each other."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bench.errors import listed
from bench.records import Cause
from bench.verify.causes import apart
from bench.verify.evidence.twin import RankUpdate
from bench.verify.ledger import Stage, Violation, wrong_update
from bench.verify.rules import replicas

_SHARDED_SCALER = "ShardedGradScaler"


def first_weight_apart(ranks: Sequence[RankUpdate]) -> tuple[int, str] | None:
    """Return the first rank and tensor whose weights are not rank 0's. Only rank 0 may have some models."""
    first = ranks[0].evidence
    for rank, update in enumerate(ranks):
        for name, digest in first.weights.items():
            if update.evidence.weights.get(name, digest) != digest and name not in first.may_differ:
                return rank, name
    return None


def equal_gradients(ranks: Sequence[RankUpdate]) -> Violation | None:
    """Ranks that hold the same elements must get the same gradient for them."""
    first_holders: dict[tuple[str, object], int] = {}
    names = dict.fromkeys(name for update in ranks for name in update.evidence.gradients)
    for rank, update in enumerate(ranks):
        for name in names:
            first = first_holders.setdefault((name, update.shards.get(name)), rank)
            if update.evidence.gradients.get(name) != ranks[first].evidence.gradients.get(name):
                return apart.not_reduced(ranks, first, rank, name)
    return None


def buffers_in_one_order(ranks: Sequence[RankUpdate]) -> Iterator[Violation]:
    """DDP broadcasts buffers by position, so a rank that has them in another order gets the wrong ones."""
    for rank, update in enumerate(ranks):
        swapped = apart.misplaced(ranks[0].evidence.buffers or {}, update.evidence.buffers or {})
        if swapped:
            name, other = swapped
            seen = f"rank {rank} has its buffers in another order, so its {name} is rank 0's {other}."
            remedy = f"They are broadcast by position. {apart.IN_ONE_ORDER}"
            # The twin has only rank 0's, so it is the gradient that can no longer be judged.
            yield Violation(Stage.LOCAL, Cause.BUFFERS_DIFFER, update.evidence.step, rank, name, seen, remedy)
            return


def skip_together(ranks: Sequence[RankUpdate]) -> Violation | None:
    """A gradient scaler must skip an update on all ranks or on none."""
    skipped = [rank for rank, update in enumerate(ranks) if update.was_skipped]
    if not 0 < len(skipped) < len(ranks):
        return None
    stepped = next(update for update in ranks if not update.was_skipped)
    who = f"rank {skipped[0]}" if len(skipped) == 1 else f"ranks {listed(skipped)}"
    seen = f"the gradient scaler skipped the update on {who}, and not on the rest."
    if stepped.habits.scaler == _SHARDED_SCALER:
        remedy = f"{_SHARDED_SCALER} must be given the process group of all the ranks."
    elif stepped.shards:
        remedy = f"It looks for an overflow only in its own rank's shard. Use FSDP's {_SHARDED_SCALER}."
    else:
        remedy = (
            "It saw another gradient on each rank. Exchange the gradients before it looks at them, or have "
            "the ranks agree on an overflow by an all_reduce."
        )
    return wrong_update(stepped.evidence.step, skipped[0], None, seen, remedy, splits_replicas=True)


def equal_rates(ranks: Sequence[RankUpdate]) -> Iterator[Violation]:
    """The ranks must have the same learning rates, unless each has other groups of parameters."""
    evidence = [update.evidence for update in ranks]
    if len({len(of_rank.rates) for of_rank in evidence}) > 1:
        return
    for found in replicas.equal_rates(evidence):
        from_the_start = (
            "They differ from the first update on. Set the rate alike on every rank, and when resuming, load "
            "the optimizer and its schedule on every rank."
        )
        yield found if found.step else replace(found, remedy=from_the_start)


def equal_state(ranks: Sequence[RankUpdate]) -> Violation | None:
    """The ranks' optimizers must begin with the same state. Of shards, only the entries can be compared."""
    if ranks[0].exchanges_in_step:  # such an optimizer shares its state out
        return None
    first = ranks[0]
    for rank, update in enumerate(ranks):
        for name, right in first.optimizer_state.items():
            state = update.optimizer_state.get(name, right)
            if name in first.shards:
                have_elements = first.shards[name][1] and update.shards.get(name, (0, 0))[1]
                differs = bool(have_elements) and bool(state) != bool(right)
            else:
                differs = state != right
            if not differs:
                continue
            if state and right:
                entries = listed(key for key in right | state if state.get(key) != right.get(key))
                seen = f"rank {rank}'s optimizer has another state for {name} than rank 0's, in {entries}."
            else:
                lacking, having = (rank, 0) if right else (0, rank)
                seen = (
                    f"rank {lacking}'s optimizer has no state for {name}, where rank {having}'s has "
                    f"{listed(state or right)}."
                )
            remedy = (
                "So the same gradient gives them different updates. Load the optimizer's state on every "
                "rank: wrapping a model broadcasts only its weights and buffers."
            )
            return wrong_update(update.evidence.step, rank, name, seen, remedy, splits_replicas=True)
    return None


def equal_settings(ranks: Sequence[RankUpdate]) -> Violation | None:
    """The ranks' optimizers must have the same settings, such as the momentum. The rate has its own rule."""
    for rank, update in enumerate(ranks):
        for right, group in zip(ranks[0].hyperparameters, update.hyperparameters, strict=False):
            for key, value in group.items():
                if key != "lr" and isinstance(value, float | tuple) and right.get(key, value) != value:
                    seen = f"rank {rank}'s optimizer has {key}={value}, and rank 0's has {right[key]}."
                    remedy = "Set it alike on every rank, and from the same numbers."
                    return wrong_update(update.evidence.step, rank, None, seen, remedy, splits_replicas=True)
    return None
