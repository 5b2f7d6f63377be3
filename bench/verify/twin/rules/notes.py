"""Differences from one process that people mean, or that their framework makes. Each has its size."""

from collections.abc import Iterator, Sequence

from bench.verify.observations import Note
from bench.verify.twin.messages import RankUpdate, TwinUpdate


def randomness(ranks: Sequence[RankUpdate], twin: TwinUpdate | None) -> Iterator[Note]:
    states = [update.dropout_state for update in ranks]
    if any(states):
        yield Note("Dropout was switched off on both sides, so that they could be compared.")
    if (all(states) and len(set(states)) == 1) or (twin and twin.shared_mask):
        text = (
            f"All {len(ranks)} ranks draw the same dropout masks, so a batch has 1/{len(ranks)} as many "
            "distinct ones as in one process. A seed for each rank avoids that."
        )
        yield Note(text)


def batch_norm(twin: TwinUpdate) -> Iterator[Note]:
    if twin.batch_norm:
        change, module = twin.batch_norm
        text = (
            "Batch norm takes its statistics from each rank's share, and the twin was made to do so too. "
            f"Those of the whole batch would change the output of {module} by {change:.1%}. SyncBatchNorm "
            "uses them."
        )
        yield Note(text, "batch norm")


class OtherHyperparameters:
    """The largest difference in each, such as the rate, between the ranks and the twin."""

    def __init__(self) -> None:
        self._largest: dict[str, tuple[float, int, float, float]] = {}

    def add(self, ranks: Sequence[RankUpdate], twin: TwinUpdate) -> None:
        for theirs, own in zip(ranks[0].hyperparameters, twin.hyperparameters, strict=False):
            for name, value in theirs.items():
                if isinstance(value, float) and isinstance(other := own.get(name), float) and value != other:
                    found = abs(value - other), ranks[0].evidence.step, value, other
                    if found[0] > max(1e-6 * abs(other), self._largest.get(name, (0,))[0]):
                        self._largest[name] = found

    def notes(self, frameworks: set[str]) -> Iterator[Note]:
        for name, (_, step, theirs, own) in self._largest.items():
            subject = "The learning rate" if name == "lr" else f"The optimizer's {name}"
            ratio = f", {theirs / own:.3g} times as much," if own else ""
            text = (
                f"{subject} is not one process's: at step {step} the ranks have {theirs:.4g}{ratio} and it "
                f"has {own:.4g}."
            )
            if name == "lr" and frameworks & {"accelerate", "transformers"} == {"accelerate"}:
                text += (
                    " A prepared scheduler advances once for each process: multiply its steps by "
                    "num_processes."
                )
            yield Note(text)
