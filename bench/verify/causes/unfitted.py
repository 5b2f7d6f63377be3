"""Where a gradient went wrong when no known mistake has the form of its error.

A cause is named only on evidence for it. The step is followed from its start: the tensors that do not train,
each layer's output, the backward passes, and what became of their gradients. The first of these that differs
from one process's is where the mistake lies.
"""

import math
from typing import NamedTuple

import numpy as np

from bench.probe.models import SEPARATOR
from bench.records import Cause
from bench.verify.causes.apart import to_start_alike
from bench.verify.causes.conduct import Conduct
from bench.verify.causes.fitting import fit
from bench.verify.causes.remedies import NO_SINGLE_CAUSE, if_meant
from bench.verify.causes.twin import differs, local_passes, wrong_gradient
from bench.verify.evidence.twin import FLOAT32_ROUNDOFF, TIMES_THE_CONTROL, TwinStep, least_bound
from bench.verify.ledger import Violation
from bench.verify.sketch import norm

_GATHER = "Gather or all-reduce what it needs, with torch.distributed.nn for whatever has a gradient."
_BY_DESIGN = if_meant(Cause.COUPLED_SAMPLES, "each rank is meant to keep to its own")


class _Parting(NamedTuple):
    """The first layer whose output is not one process's."""

    layer: str
    is_telling: bool  # it has the same inputs by number, layers before it agree, and nothing was drawn since


def untrained_apart(step: TwinStep) -> Violation | None:
    """Blame a frozen parameter or a buffer that the step uses, and that differs between the ranks."""
    first = step.ranks[0]
    for rank, update in enumerate(step.ranks):
        theirs = update.frozen | (update.evidence.buffers or {})
        for name, digest in (first.frozen | (first.evidence.buffers or {})).items():
            if theirs.get(name, digest) == digest:
                continue
            is_changing = any(name in other.buffers for other in step.ranks)
            is_weight = name in first.frozen and not is_changing
            cause = Cause.REPLICAS_DIFFER if is_weight else Cause.BUFFERS_DIFFER
            seen = f"{differs(step)}, and rank {rank}'s {name}, which does not train, is not rank 0's."
            if is_changing:
                remedy = "Each rank updates it by itself. All-reduce or gather what goes into it."
            else:
                remedy = to_start_alike(step.ranks)
            return wrong_gradient(step, cause, seen, remedy, rank=rank, tensor=name)
    return None


def describe(step: TwinStep, scale: float = 1) -> Violation:
    """Describe the error, given that the twin had the ranks' inputs. A wrong `scale` is left out of it."""
    seen = differs(step, scale)
    local = [gradient for _, gradient in local_passes(step)]
    own = [step.vector(of_pass) for of_pass in step.twin.gradients.local]
    if not (local and own):
        remedy = f"{NO_SINGLE_CAUSE}, since the gradients of the single backward passes could not be read."
        return wrong_gradient(step, Cause.UNEXPLAINED, f"{seen}.", remedy)
    computed = np.sum(own, axis=0)
    if fit(local, computed, step.bound * norm(computed) / (step.norm or 1)) is not None:
        seen += (
            ". The backward passes add up to one process's, so it was changed between them and the update."
        )
        remedy = (
            "Whatever clips or normalises it must come after the exchange and see whole tensors, and the "
            "exchange must keep its precision and be waited for."
        )
        return wrong_gradient(step, Cause.LOCAL_GRADIENT, seen, remedy)
    seen += ", and no weighting of the ranks' own gradients gives it."
    cause, why = _before_the_gradients(step)
    return wrong_gradient(step, cause, seen, why)


def _before_the_gradients(step: TwinStep) -> tuple[Cause, str]:
    """Return the cause and the remedy of a difference that the backward passes have already."""
    conduct = Conduct(step.ranks, step.twin)
    if not step.twin.habits.layers:
        return Cause.UNEXPLAINED, f"It arises in the forward pass or the loss. {NO_SINGLE_CAUSE} there."
    parting = _first_parting(step)
    if parting and not parting.is_telling:
        return Cause.UNEXPLAINED, (
            f"The first layer whose output is not one process's is {parting.layer}. {NO_SINGLE_CAUSE}: "
            "padding, a random draw, code that depends on the rank, or code that mixes a batch's samples."
        )
    if parting:
        return Cause.COUPLED_SAMPLES, (
            f"The layers agree with one process's up to {parting.layer}, where what a sample gives comes to "
            f"depend on the rest of its rank's batch, or on the rank. {_to_share(conduct)}"
        )
    hook = step.ranks[0].habits.gradient_hook
    if hook and _have_one_loss(step):
        return Cause.LOCAL_GRADIENT, (
            f"The loss agrees, and the hook from {hook} gets each rank's gradient before the exchange. Clip "
            "or normalise after the exchange instead."
        )
    return Cause.COUPLED_SAMPLES, (
        "Every layer's output agrees with one process's, so it is the loss that does not split by samples: a "
        f"contrastive or ratio loss, or terms with counts of their own. {_to_share(conduct)}"
    )


def _to_share(conduct: Conduct) -> str:
    """Return the remedy for a computation that needs the other ranks' samples."""
    features = conduct.shared_features
    if features and not conduct.returns_gradient:
        return f"No gradient goes back through {features}. Use torch.distributed.nn.{features.kind}."
    shared = features or conduct.in_forward
    if shared:
        return (
            f"The script does call {shared}, so either some term goes without that, or its result is used "
            "wrongly, as with labels that lack the rank's offset. The evidence does not tell which."
        )
    return f"{_GATHER} {_BY_DESIGN}"


def _first_parting(step: TwinStep) -> _Parting | None:
    """Find the first layer whose outputs on the ranks, taken together, have another size than the twin's."""
    disturbed = step.control.habits.layers if step.control else {}
    has_agreed = has_drawn = False
    for name, own in step.twin.habits.layers.items():
        theirs = [update.habits.layers[name] for update in step.ranks if name in update.habits.layers]
        elements = sum(output.elements for output in theirs)
        # A model that was called apart has the ranks' outputs. Its layers were measured in a discarded call.
        if not (elements and own.elements) or name.partition(SEPARATOR)[0] in step.twin.called_apart:
            continue
        has_drawn |= own.follows_draw
        mean = own.squares / own.elements
        other = disturbed.get(name, own)
        noise = abs(other.squares / (other.elements or 1) - mean)
        tolerance = max(least_bound(step.ranks[0].roundoff) * mean, TIMES_THE_CONTROL * noise)
        if not abs(sum(output.squares for output in theirs) / elements - mean) <= tolerance:
            # A layer may see each rank's share, or the same on every rank. Anything else is other padding.
            has_same_rows = elements in (own.elements, own.elements * len(step.ranks))
            return _Parting(name, has_agreed and has_same_rows and not has_drawn)
        has_agreed = True
    return None


def _have_one_loss(step: TwinStep) -> bool:
    """Return whether the mean of the ranks' last losses is the twin's, as far as float32 can tell."""
    values = [update.habits.loss.value for update in step.ranks]
    own = step.twin.habits.loss.value
    if own is None or None in values:
        return False
    return math.isclose(sum(filter(None, values)) / len(values), own, rel_tol=32 * FLOAT32_ROUNDOFF)
