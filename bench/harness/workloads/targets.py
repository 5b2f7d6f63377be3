"""A batch's labels, and which of them count in a loss that is a mean over them."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from bench.harness.workloads.data import Batch

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
IGNORED = -100  # as in torch's cross_entropy


def labels_in(batch: Batch) -> Tensor | None:
    """Whole numbers: a pair's last, or what a dict has under one of `TARGET_KEYS`."""
    labels = batch[-1] if isinstance(batch, list | tuple) and batch else None
    if isinstance(batch, Mapping):
        labels = next((batch[key] for key in TARGET_KEYS if key in batch), None)
    return labels if isinstance(labels, Tensor) and not labels.is_floating_point() else None


def with_labels(batch: Batch, labels: Tensor) -> Batch:
    """Only that one place changes, though an input may be the very same tensor."""
    if isinstance(batch, Mapping):
        return {**batch, next(key for key in TARGET_KEYS if key in batch): labels}
    items = [*batch[:-1], labels]
    return batch._make(items) if hasattr(batch, "_make") else items


@dataclass(frozen=True)
class Targets:
    ignore_index: int = IGNORED
    shifted: bool = False  # as in a causal language model: nothing predicts a row's first label

    def count(self, batch: Batch) -> int:
        labels = labels_in(batch)
        assert labels is not None
        return int(((labels[:, 1:] if self.shifted else labels).long() != self.ignore_index).sum())

    def with_finite_loss(self, batch: Batch) -> Batch:
        """A mean over no targets is NaN, and so may its gradient be. Such a batch weighs nothing anyway."""
        labels = labels_in(batch)
        assert labels is not None
        return (
            batch
            if self.count(batch)
            else with_labels(batch, labels.new_full(labels.shape, not self.ignore_index))
        )
