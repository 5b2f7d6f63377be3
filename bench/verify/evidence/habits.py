"""What a checked script was seen to do in one step, apart from computing its gradient.

No verdict rests on it. It tells the possible causes of a difference apart, and keeps a remedy from proposing
what the script does already.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from bench.verify.evidence import Loss

# A collective on so few elements is taken to carry counts or metrics, and not features or gradients.
FEW_ELEMENTS = 8


class Moment(Enum):
    """When in a step something happened."""

    BEFORE = auto()  # the first forward pass. For the first step, that includes the script's set-up
    FORWARD = auto()  # a model's call, or the loss that follows it
    BACKWARD = auto()
    AFTER = auto()  # a backward pass, up to the end of the update


class SeenCollective(NamedTuple):
    """A collective of the script's own or of its framework's, as opposed to DDP's, FSDP's or DeepSpeed's."""

    kind: str  # all_reduce, all_gather, reduce_scatter or broadcast
    moment: Moment
    line: str  # of the script, as in `train.py:31`
    elements: int = 0  # that this rank put in
    is_floating: bool = False
    numbers: tuple[float, ...] = ()  # those elements, if they are few
    carries_gradient: bool = False  # it is differentiable, or is the backward pass of one that is

    def __str__(self) -> str:
        return f"{self.kind} ({self.line})"


class LayerOutput(NamedTuple):
    """What a layer gave, over all its calls. The mean square does not depend on how samples are batched."""

    elements: int
    squares: float
    follows_draw: bool = False  # torch drew random numbers since the layer before it returned


class TrainerSettings(NamedTuple):
    """What decides how Hugging Face's `Trainer` weighs the ranks' tokens."""

    averages_tokens: bool  # `average_tokens_across_devices`
    passes_count: bool  # it hands `num_items_in_batch` to the model or to a loss function
    has_own_loss: bool  # `compute_loss` is overridden


@dataclass
class Habits:
    """One process's habits in one step."""

    collectives: list[SeenCollective] = field(default_factory=list)  # the first of a kind from each line
    ddp_calls: list[bool] = field(default_factory=list)  # for each with gradients, whether it was to exchange
    loss: Loss = field(default_factory=Loss)  # of the last backward pass
    scaler: str = ""  # the class of the gradient scaler, if one is on
    gradient_hook: str | None = None  # the line at which the script last put a hook on a gradient
    trainer: TrainerSettings | None = None
    schedule_steps: int = 0  # how often torch's schedulers have advanced, at most
    length_read_at: str | None = None  # the line that took a loader's length before a scheduler was made
    layers: dict[str, LayerOutput] = field(default_factory=dict)  # in their order, and only beside a control
