"""What a check of a script has compared so far, what it has not and why, and the figures for its record."""

from collections import Counter
from dataclasses import dataclass, field

from bench.errors import plural
from bench.records import Comparison
from bench.verify.evidence.twin import TwinStep
from bench.verify.ledger import Doubt, Note

# Each names a question and not its answer, since it is also listed when a finding has answered it with no.
GRADIENTS = "each update's gradient, against one process's from the same weights and samples"
UPDATES = "the optimizer's update, against one process's"
BUFFERS = "buffers that training changes, against one process's"
REPLICAS = "the ranks' weights, gradients and rates, against each other"
DRAWS = "whether two ranks have the same batches or random draws"
EPOCH = "whether the loaders' epoch has each of one process's samples once"
FREQUENCIES = "whether the ranks draw each sample as often as one process does, within chance"
ORDER = "the order of the second epoch"
IN_ORDER = GRADIENTS, UPDATES, BUFFERS, REPLICAS, DRAWS, EPOCH, FREQUENCIES, ORDER
LATE_UPDATES = "updates that cross the barrier: each step waited, since its gradients were read"

_WHY_NOT = {
    GRADIENTS: "no step could be compared",
    UPDATES: "the twin could not be given the ranks' gradients",
    EPOCH: "no epoch was listed",
    ORDER: "no loader shuffles",
}
_TENSORS_KEPT = 10


@dataclass
class Checklist:
    """The items of one check, each of which is the sentence that the record shows for it."""

    checked: set[str] = field(default_factory=set)
    why_not: dict[str, str] = field(default_factory=_WHY_NOT.copy)  # for an item that stays unchecked
    provisos: list[str] = field(default_factory=list)  # what a passing verdict leaves open
    steps: list[Comparison] = field(default_factory=list)  # of the whole gradient, for each compared step
    tensors: dict[str, Comparison] = field(default_factory=dict)  # where each came nearest to its bound
    left_out: Counter[str] = field(default_factory=Counter)  # the steps that were not compared, by reason
    may_cross: bool = False  # outside a check, `bench.parallelize` may let the script's steps overlap

    def add_comparison(self, step: TwinStep) -> None:
        self.checked.add(GRADIENTS)
        self.steps.append(step.comparison())
        for name in step.twin.errors:
            found = step.comparison(name)
            self.tensors[name] = max(self.tensors.get(name, found), found, key=_share_of_bound)

    def leave_open(self, item: str, reason: str) -> None:
        """Note that `EPOCH` or `ORDER` could not be checked, which the verdict's own line must say."""
        subject = "its coverage of the data" if item == EPOCH else "the order of its second epoch"
        self.why_not[item] = reason
        self.provisos.append(f"{subject} is unknown, since {reason}")

    def take_figures(self, other: "Checklist") -> None:
        """Replace the figures by those of a sharper launch."""
        self.steps, self.tensors = other.steps, other.tensors
        self.checked |= other.checked

    def on_steps_left_out(self, steps: int) -> list[Doubt | Note]:
        """Say which of the steps were not compared. If that is most of them, the script cannot pass."""
        kind = Doubt if self.left_out.total() > len(self.steps) else Note
        total = plural(steps, "step")
        return [
            kind(f"{count} of {total} could not be compared: {why}") for why, count in self.left_out.items()
        ]

    def worst_tensors(self) -> list[Comparison]:
        return sorted(self.tensors.values(), key=_share_of_bound, reverse=True)[:_TENSORS_KEPT]


def _share_of_bound(comparison: Comparison) -> float:
    return comparison.error / (comparison.bound or 1e-30)
