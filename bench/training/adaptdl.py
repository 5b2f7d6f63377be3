"""AdaptDL 0.2.11's own gradient statistics, on our loop, to compare their cost and their estimate with ours.

Only that one module is loaded, as released. The rest of the package brings a loop and a loader of its own,
listens on every interface, and imports pkg_resources, which setuptools has dropped.
"""

import importlib
import sys
import types
from collections.abc import Sequence

from torch import Tensor, optim

from bench.system.releases import Release
from bench.training.callback import Callback
from bench.workloads.plan import MicroBatch, Step

RELEASE = Release(
    "adaptdl",
    "0.2.11",
    "781790f107a4884e798b208c7219c7d4c3b42579d1f349c949c2c8626a7d2605",
    "-py3-none-any.whl",
)


class AdaptDlStatistics(Callback):
    def __init__(self, parameters: Sequence[Tensor], batch_size: int) -> None:
        sys.path.insert(0, str(RELEASE.kept))
        sys.modules["adaptdl.torch"] = package = types.ModuleType("adaptdl.torch")
        package.__path__ = [f"{RELEASE.kept}/adaptdl/torch"]
        module = importlib.import_module("adaptdl.torch.gradient_noise_scale")
        self.require_backward_grad_sync = False  # it reads this off what it takes for DDP
        self._batch_size = batch_size
        # It keeps its state in an optimizer's, so it gets one that never steps.
        self._theirs = module.GradientNoiseScale(self, optim.SGD(parameters, 0), num_replicas=1)

    def before_step(self, step: Step) -> bool:
        self._theirs.reset_accumulation()
        return False

    def before_forward(self, batch: MicroBatch) -> None:
        self.require_backward_grad_sync = batch.is_last

    def measure(self, step: Step) -> None:
        """It has done so in the backward pass."""

    @property
    def noise_scale(self) -> float | None:
        signal = self._theirs.sqr_avg()
        return float(self._batch_size * self._theirs.var_avg() / signal) if signal else None
