"""Whether the loss is a mean over the targets that count, and which those are. Only trying it can tell."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from bench.config.schema import Config
from bench.errors import BadInput
from bench.harness.workloads.data import Batch
from bench.harness.workloads.images import Images
from bench.harness.workloads.plan import MicroBatch
from bench.harness.workloads.targets import TARGET_KEYS, Targets, labels_in, with_labels
from bench.harness.workloads.workload import Workload

_SAMPLES_SEARCHED = 64
# A sum, or a mean over all rows, is off by half. Class weights, or a model's own state, move it a little.
_TOLERANCE, _ROUNDING = 0.1, 1e-6


def targets_to_weigh_by(
    config: Config, workload: Workload, model: nn.Module, first: MicroBatch
) -> Targets | None:
    """None stands for samples."""
    if config.loss.weighting == "samples" or workload.timeline or config.paced:
        return None
    if (
        isinstance(workload.data, Images)
        and workload.objective.ignore_index not in workload.data.train.labels
    ):
        return None
    count = len(workload.data.train)
    spread = replace(first, indices=np.arange(0, count, -(-count // _SAMPLES_SEARCHED)))
    if (labels := labels_in(workload.load(spread))) is None:
        if config.loss.weighting == "targets":
            raise BadInput(
                "loss.weighting=targets needs whole-number labels: a pair's last, or a dict's "
                f"{' or '.join(TARGET_KEYS)}. Use loss.weighting=samples."
            )
        return None
    trial = _Trial(workload, model, replace(first, indices=spread.indices[: max(2, len(first.indices))]))
    targets = Targets(workload.objective.ignore_index)
    ignores_some = bool((labels.long() == targets.ignore_index).any())
    is_known = workload.objective.is_cross_entropy(model, workload.on_device(trial.batch))
    # An ignored label may crash a loss that has never met one, and on a GPU for good.
    may_ignore = (
        ignores_some or is_known or (labels.dim() == 2 and not workload.objective.factory and trial.is_text)
    )
    if not may_ignore:
        return targets if config.loss.weighting == "targets" else None
    targets = replace(targets, shifted=trial.skips_first_label(targets))
    return targets if config.loss.weighting == "targets" or trial.is_mean_over(targets) else None


class _Trial:
    def __init__(self, workload: Workload, model: nn.Module, batch: MicroBatch) -> None:
        self._workload, self._model, self._seed = workload, model, batch.seed
        self.batch: Batch = workload.load(batch)
        labels = labels_in(self.batch)
        assert labels is not None
        self._labels = labels.long()
        self.is_text = "input_ids" in self.batch if isinstance(self.batch, dict) else False

    def skips_first_label(self, targets: Targets) -> bool:
        if self._labels.dim() != 2 or self._labels.shape[1] < 2:
            return False
        only_first = torch.full_like(self._labels, targets.ignore_index)
        only_first[:, 0] = not targets.ignore_index
        return not abs(self._loss(only_first)) > 0

    def is_mean_over(self, targets: Targets) -> bool:
        """Then a batch's loss is that of its short rows and its long ones, each weighed by its targets."""
        whole = labels_in(targets.with_finite_loss(self.batch))
        assert whole is not None
        counts = [targets.count([row[None]]) for row in whole]
        if len(rows := sorted(np.flatnonzero(counts).tolist(), key=counts.__getitem__)) < 2:
            return True
        loss, by_targets, by_rows = self._loss(whole), 0.0, 0.0
        for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
            part = torch.full_like(self._labels, targets.ignore_index)
            part[half] = whole[half].long()
            of_half = self._loss(part)
            by_targets += of_half * sum(counts[row] for row in half) / sum(counts)
            by_rows += of_half * len(half) / len(rows)
        error, rounding = abs(by_targets - loss), _ROUNDING * abs(loss)
        return error <= _TOLERANCE * abs(loss) and error <= 10 * abs(by_rows - loss) + rounding

    def _loss(self, labels: Tensor) -> float:
        self._workload.seed(self._seed)
        try:
            return self._workload.loss(
                self._model, self._workload.on_device(with_labels(self.batch, labels))
            ).item()
        except Exception:  # it is no loss for such labels
            return math.nan
