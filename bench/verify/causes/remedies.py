"""What mends a wrong scale, a wrong weighting or wrong clipping, given what the script does already.

Each function returns whole sentences, in the framework's own terms where the script has one. Where the
evidence leaves several causes, the remedy says so and proposes no change.
"""

from bench.records import Cause
from bench.verify.causes.conduct import Conduct
from bench.verify.causes.exchange import CLIP_SHARDS
from bench.verify.causes.fitting import is_near

NO_SINGLE_CAUSE = "The evidence singles out no cause"
CLIP_AFTER_EXCHANGE = "Clip once, after the gradients have been averaged."

_WORLD_SIZES = {
    "transformers": "args.world_size",
    "accelerate": "accelerator.num_processes",
    "lightning": "trainer.world_size",
    "deepspeed": "engine.dp_world_size",
}
_MEAN_COUNTS = {
    "accelerate": 'accelerator.reduce(count.float(), "mean")',
    "lightning": "all_gather(count).float().mean()",
}
_AVERAGE_TOKENS = "Use average_tokens_across_devices=True."


def if_meant(cause: Cause, what: str) -> str:
    return f"If {what}, pass expect={cause}."


def for_weighting(conduct: Conduct) -> str:
    """Mend a loss that each rank divides by a count of its own."""
    why = "Each rank divides its loss by its own count of tokens, targets or samples, and those differ."
    if conduct.ranks[0].habits.trainer:
        return f"{why} {_for_trainers_weighting(conduct)}"
    meant = if_meant(Cause.UNEQUAL_WEIGHTING, "each rank is meant to normalise by itself")
    if conduct.shared_count:
        return (
            f"{why} The script does share a count, by {conduct.shared_count}, but that is not what this loss "
            f"is divided by. {meant}"
        )
    # Unlike a sum over the total count, this stays right under whatever else scales the loss.
    mean = conduct.in_own_terms(_MEAN_COUNTS, "the all-reduced count over the number of ranks")
    return f"{why} Divide by the ranks' mean count instead, which is {mean}. {meant}"


def _for_trainers_weighting(conduct: Conduct) -> str:
    trainer = conduct.ranks[0].habits.trainer
    assert trainer
    switch = "" if trainer.averages_tokens else f"{_AVERAGE_TOKENS} "
    if not trainer.passes_count:
        return (
            f"{switch}The Trainer counts no tokens for this model, whose forward takes no "
            "num_items_in_batch. Give it a compute_loss_func that divides the summed loss by that number."
        )
    if trainer.has_own_loss:
        # The Trainer's own multiplication is in the method that has been overridden, which may still call it.
        may_multiply = conduct.multiplications or not trainer.averages_tokens
        ending = "." if may_multiply else ", and if it overrides compute_loss, multiply by args.world_size."
        return f"{switch}The loss must be a sum that is divided by num_items_in_batch{ending}"
    if trainer.averages_tokens:
        return "The Trainer is set to average tokens already, but this loss ignores its num_items_in_batch."
    return _AVERAGE_TOKENS


def for_scale(conduct: Conduct, factor: float, by_exchange: float | None) -> str:
    """Mend a factor on the whole gradient, of which the part `by_exchange` came after the backward passes."""
    size = len(conduct.ranks)
    if by_exchange is not None and is_near(by_exchange, size):
        return "The ranks' gradients are summed, not averaged. Divide by the number of ranks, once."
    if by_exchange is not None and is_near(by_exchange * size, 1):
        return (
            "After the backward pass the gradients are divided by the number of ranks twice. Do it once. An "
            "exchange that averages, as most libraries' do, has done it already."
        )
    is_from_loss = by_exchange is not None and is_near(by_exchange, 1)
    if is_near(factor, size) and conduct.multiplications:
        return _for_multiplied_loss(conduct)
    if is_near(factor * size, 1) and (is_from_loss or conduct.divisions):
        return _for_small_loss(conduct)
    if is_from_loss:
        return f"The exchange averages rightly, so the factor is in the loss. {NO_SINGLE_CAUSE} for it."
    return f"{NO_SINGLE_CAUSE}: the factor may be in the loss, or be applied to the gradients."


def _for_multiplied_loss(conduct: Conduct) -> str:
    trainer = conduct.ranks[0].habits.trainer
    if conduct.multiplications > 1:
        who = ", once by the Trainer" if trainer else ""
        return f"The loss is multiplied by the number of ranks twice{who}. Leave out the script's own factor."
    if trainer and trainer.averages_tokens and not trainer.has_own_loss:
        return (
            "The Trainer multiplies the loss by the number of ranks, because it takes it for a sum over "
            "num_items_in_batch. This one is not. Divide its sum by that number."
        )
    return (
        "The loss is multiplied by the number of ranks, but the ranks' mean is one process's gradient "
        f"without that. Leave it out. {if_meant(Cause.GRADIENT_SCALE, 'it is meant to scale the update')}"
    )


def _for_small_loss(conduct: Conduct) -> str:
    if conduct.divisions:
        return (
            "The loss is divided by the number of ranks, and the exchange divides again. Leave the first out."
        )
    if conduct.multiplications:
        return (
            "The loss is multiplied by the number of ranks already, so something else divides by it once too "
            f"often. {NO_SINGLE_CAUSE} for that."
        )
    if conduct.shared_features and not conduct.returns_gradient:
        why = f"No gradient goes back through {conduct.shared_features}, so each rank has only its own part"
    else:
        why = "Each rank's loss is a sum, or its share of the whole batch's mean"
    world_size = conduct.in_own_terms(_WORLD_SIZES, "the number of ranks")
    return f"{why}, and the exchange averages what should add up. Multiply the loss by {world_size}."


def for_some_scaled(conduct: Conduct, factor: float) -> str:
    """Mend a factor that only some tensors' gradients have."""
    size, features = len(conduct.ranks), conduct.shared_features
    if features and not conduct.returns_gradient:
        why = f"No gradient goes back through {features}, so what precedes it gets 1/{size} of what follows."
        # A script that makes up for that by a factor on its loss has made the later tensors too large.
        ending = ", and no longer multiply the loss by the number of ranks" if conduct.multiplications else ""
        return f"{why} Use torch.distributed.nn.{features.kind}{ending}."
    if conduct.exchange_by_hand and is_near(factor, size):
        return f"After {conduct.exchange_by_hand}, divide every gradient by the number of ranks, once."
    gathers = f", although a gradient does go back through {features}" if features else ""
    return f"The other tensors have no such factor{gathers}. {NO_SINGLE_CAUSE} for it."


def for_clipped_shards(conduct: Conduct) -> str:
    """Mend clipping that each rank does by the norm of its own shards."""
    why = "Each rank is clipping by the norm of its own shard."
    if "FSDP2" in conduct.strategy:
        return f"{why} Take the norm of the sharded gradients themselves, and not of their local parts."
    if "accelerate" in conduct.ranks[0].frameworks:
        return f"{why} Call accelerator.clip_grad_norm_() on all the model's parameters, and not torch's."
    return CLIP_SHARDS
