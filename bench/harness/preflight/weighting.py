"""Whether the loss is a mean over the targets that count, and which those are.

Only trying it can tell. The trial computes the loss of one batch with some of its labels ignored.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from bench.errors import BadInput
from bench.harness.preflight.child import Trial
from bench.harness.workloads.data import Images
from bench.harness.workloads.objective import WHOLE_LABELS, Targets, labels_in

_SAMPLES_SEARCHED = 64
# A sum, or a mean over all rows, is off by half. Class weights, or a model's own state, move it a little.
_TOLERANCE = 0.1
_ROUNDING = 1e-6

LossOfLabels = Callable[[Tensor], float]


def targets_to_weigh_by(trial: Trial, model: nn.Module) -> Targets | None:
    """Return the targets by which micro-batches are to be weighted, or None to weigh them by samples."""
    workload = trial.workload
    objective = workload.objective
    weighting = trial.config.loss.weighting
    if weighting == "samples" or workload.timeline or trial.config.paced:
        return None
    if isinstance(workload.data, Images) and objective.ignore_index not in workload.data.train.labels:
        return None
    count = len(workload.data.train)
    spread = np.arange(0, count, math.ceil(count / _SAMPLES_SEARCHED))
    searched = labels_in(workload.load(replace(trial.first_batch, indices=spread)))
    if searched is None:
        if weighting == "targets":
            raise BadInput(f"loss.weighting=targets needs {WHOLE_LABELS}. Use loss.weighting=samples.")
        return None
    batch = replace(trial.first_batch, indices=spread[: max(2, len(trial.first_batch.indices))])
    tensors = workload.load(batch)
    targets = Targets(objective.ignore_index)

    # An ignored label may crash a loss that has never met one, and on a GPU for good.
    is_text = searched.dim() == 2 and isinstance(tensors, dict) and "input_ids" in tensors
    may_ignore = (
        objective.is_cross_entropy(model, workload.on_device(tensors))
        or bool((searched.long() == targets.ignore_index).any())
        or (is_text and not objective.factory)
    )
    if not may_ignore:
        return targets if weighting == "targets" else None

    def loss_of(labels: Tensor) -> float:
        try:
            return workload.forward(model, batch, labels).item()
        except Exception:  # It is no loss for such labels.
            return math.nan

    labels = labels_in(tensors)
    assert labels is not None
    targets = replace(targets, shifted=_skips_first_label(loss_of, labels, targets))
    return targets if weighting == "targets" or _is_mean_over(loss_of, labels, targets) else None


def _skips_first_label(loss_of: LossOfLabels, labels: Tensor, targets: Targets) -> bool:
    """Return whether the loss is zero or NaN when only each row's first label counts."""
    if labels.dim() != 2 or labels.shape[1] < 2:
        return False
    only_first = torch.full_like(labels, targets.ignore_index, dtype=torch.long)
    only_first[:, 0] = not targets.ignore_index
    return not abs(loss_of(only_first)) > 0


def _is_mean_over(loss_of: LossOfLabels, labels: Tensor, targets: Targets) -> bool:
    """Return whether the loss is that of the short and the long rows, each weighted by their targets."""
    (whole,) = targets.with_finite_loss([labels])
    counts = [targets.count([row[None]]) for row in whole]
    rows = sorted(np.flatnonzero(counts).tolist(), key=counts.__getitem__)
    if len(rows) < 2:
        return True
    loss = loss_of(whole)
    by_targets = by_rows = 0.0
    for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
        part = torch.full_like(labels, targets.ignore_index, dtype=torch.long)
        part[half] = whole[half].long()
        of_half = loss_of(part)
        by_targets += of_half * sum(counts[row] for row in half) / sum(counts)
        by_rows += of_half * len(half) / len(rows)
    error = abs(by_targets - loss)
    return error <= _TOLERANCE * abs(loss) and error <= 10 * abs(by_rows - loss) + _ROUNDING * abs(loss)
