"""What usually mends each cause, in the framework's own terms where the script has one."""

import math
from collections.abc import Collection

NOT_REDUCED = (
    "Exchange every gradient before the update. Under DDP, call the wrapper and not its .module, and keep "
    "all parameters inside it."
)
LAST_PASS = "Exchange on the last backward pass before an update: only the earlier ones go under no_sync()."
SCALED_APART = "After the exchange, scale or clip by the same number on every rank."
CLIP_SHARDS = (
    "Each rank is clipping by the norm of its own shard. Under FSDP call model.clip_grad_norm_(), and not "
    "torch.nn.utils.clip_grad_norm_()."
)
CLIP_AFTER_EXCHANGE = "Clip once, after the gradients have been averaged."
COUPLED = (
    "The loss ties samples together, and each rank sees only its own: a contrastive or ratio loss, or terms "
    "with counts of their own. Gather or all-reduce what it needs, with torch.distributed.nn to keep the "
    "gradient."
)
CHANGED = (
    "Look for clipping or normalising that is done before the exchange or on a shard, and for an exchange "
    "that loses precision or is not waited for."
)
SOME_SCALED = (
    "A plain all_gather carries no gradient, so what comes before it gets 1/N of what comes after. Gather "
    "with torch.distributed.nn.all_gather. If you exchange by hand, divide every tensor by the number of "
    "ranks."
)
MISSING = "Every backward pass of every rank must reach the exchange."
_WEIGHTING = "Each rank takes the mean over its own targets, and their numbers differ."
_FOR_WEIGHTING = {
    "transformers": (
        "Use average_tokens_across_devices=True. Have a loss of your own divide its sum by "
        "num_items_in_batch, and if it overrides compute_loss, multiply by args.world_size."
    ),
    "accelerate": (
        "Sum the loss, divide by accelerator.reduce(count), and multiply by accelerator.num_processes."
    ),
    "lightning": "Sum the loss, divide by self.all_gather(count).sum(), and multiply by trainer.world_size.",
}
_SUM_AND_DIVIDE = "Sum the loss, divide by the all-reduced count, and multiply by the number of ranks."
_WORLD_SIZE = {
    "transformers": "args.world_size",
    "accelerate": "accelerator.num_processes",
    "lightning": "trainer.world_size",
    "deepspeed": "engine.dp_world_size",
}


def for_weighting(frameworks: Collection[str]) -> str:
    return f"{_WEIGHTING} {_first(_FOR_WEIGHTING, frameworks, _SUM_AND_DIVIDE)}"


def for_factor(factor: float, world_size: int, frameworks: Collection[str]) -> str:
    if math.isclose(factor * world_size, 1, rel_tol=0.01):
        return (
            "The ranks' gradients are averaged where they should add up: the loss is a sum, is divided by "
            "the ranks or by the whole batch's count, or comes after a plain all_gather. Multiply the "
            f"loss by {_first(_WORLD_SIZE, frameworks, 'the number of ranks')}."
        )
    if math.isclose(factor, world_size, rel_tol=0.01):
        return "The ranks' gradients are summed, not averaged. Divide by the number of ranks, once."
    return "Look for a factor in the loss or the gradients that depends on the number of ranks."


def _first(choices: dict[str, str], frameworks: Collection[str], otherwise: str) -> str:
    return next((text for framework, text in choices.items() if framework in frameworks), otherwise)
