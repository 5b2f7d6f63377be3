"""A checked script's ranks must train the parameters that one process trains, tied and grouped alike.

Wrapping or sharding a model replaces its parameters, and so may lose a tie, a freeze or a group.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial

from bench.errors import listed
from bench.probe.models import SEPARATOR
from bench.records import Cause
from bench.verify.evidence.twin import TwinStep, Update
from bench.verify.ledger import Stage, Violation, wrong_update

_other_parameters = partial(Violation, Stage.WEIGHTS, Cause.PARAMETERS_DIFFER)


def same_parameters(step: TwinStep) -> Iterator[Violation]:
    """Find a parameter that one side trains by itself, and the other does not."""
    theirs = dict.fromkeys(name for update in step.ranks for name in update.optimized)
    own = dict.fromkeys(step.twin.optimized)
    found = _other_ties(step, theirs, own) or _other_trained(step, theirs, own)
    if found:
        yield found


def _other_ties(step: TwinStep, theirs: Collection[str], own: Collection[str]) -> Violation | None:
    for name, first in step.twin.tied.items():
        if name in theirs and first in theirs and step.ranks[0].tied.keys().isdisjoint((name, first)):
            seen = f"the ranks have a parameter that one process lacks: there {name} is tied to {first}."
            remedy = (
                "Tie them after whatever replaces parameters, such as to_empty() or loading with "
                "assign=True, and before the model is sharded and its optimizer made."
            )
            return _other_parameters(step.number, 0, name, seen, remedy)
    for name, first in step.ranks[0].tied.items():
        if name in own and first in own and step.twin.tied.keys().isdisjoint((name, first)):
            seen = f"one process has a parameter that the ranks lack: they tie {name} to {first}."
            return _other_parameters(step.number, 0, name, seen, "Tie them for any number of ranks, or none.")
    return None


def _other_trained(step: TwinStep, theirs: Collection[str], own: Collection[str]) -> Violation | None:
    """Find a tensor with a gradient that only one side's optimizer holds, if both hold the same model."""
    models = [{name.partition(SEPARATOR)[0] for name in names} for names in (theirs, own)]
    if models[0] != models[1] or set(theirs).isdisjoint(own):
        return None
    aliases = {name for update in (step.ranks[0], step.twin) for pair in update.tied.items() for name in pair}
    for name in own:
        has_gradient = name in step.twin.errors and step.twin.errors[name].norm > 0
        if has_gradient and name not in theirs and name not in aliases:
            seen = f"one process trains {name}, and the ranks do not."
            remedy = "It is frozen there, or their optimizer lacks it, as when that is made too early."
            return _other_parameters(step.number, 0, name, seen, remedy)
    for name in theirs:
        has_gradient = name in step.delivered and bool(step.delivered[name].any())
        if has_gradient and name not in own and name not in aliases:
            seen = f"the ranks train {name}, and one process does not."
            remedy = "Look for a freeze or a choice of parameters that is lost when the model is wrapped."
            return _other_parameters(step.number, 0, name, seen, remedy)
    return None


def same_groups(step: TwinStep) -> Iterator[Violation]:
    """Tensors that share their settings on one side must do so on the other.

    The settings themselves may differ, as a rate does that is scaled with the number of ranks.
    """
    first, twin = step.ranks[0], step.twin
    names = [name for name in twin.groups if name in first.groups and name in twin.errors]
    sides = [(first, "on the ranks"), (twin, "in one process")]
    for (one, where), (other, elsewhere) in sides, sides[::-1]:
        for name, partner in _pairs(names, one.groups.__getitem__):
            key = _other_setting(other, name, partner)
            if key:
                values = listed(_settings(other, tensor)[key] for tensor in (name, partner))
                seen = f"{name} and {partner} have one {key} {where}, and {values} {elsewhere}."
                remedy = (
                    "The parameter groups are made differently. Wrapping changes the parameters' names, and "
                    "FSDP1 also their shapes."
                )
                yield wrong_update(step.number, 0, name, seen, remedy)
                return


def _pairs(names: Iterable[str], group_of: Callable[[str], int]) -> Iterator[tuple[str, str]]:
    """Yield each name with the first of its group."""
    firsts: dict[int, str] = {}
    return ((name, firsts.setdefault(group_of(name), name)) for name in names)


def _settings(update: Update, name: str) -> dict[str, object]:
    return update.hyperparameters[update.groups[name]]


def _other_setting(update: Update, left: str, right: str) -> str | None:
    """Return a setting of the update rule in which two tensors' groups differ."""
    one, other = _settings(update, left), _settings(update, right)
    return next((key for key in ("weight_decay", "lr") if one.get(key) != other.get(key)), None)
