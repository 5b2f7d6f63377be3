"""AdaptDL 0.2.11's own gradient statistics, on our loop, to compare their cost and their estimate with ours.

Only that one module is loaded, as released. The rest of the package brings a loop and a loader of its own,
listens on every interface, and imports pkg_resources, which setuptools has dropped.
"""

import importlib
import sys
import types

from torch import optim

from bench.config.schema import Config
from bench.errors import BadInput
from bench.harness.recipe import Recipe
from bench.harness.statistics import GradientStatistics
from bench.harness.workloads.plan import MicroBatch, Step
from bench.parallel.engine import Engine
from bench.system.cache import Release, fetch

RELEASE = Release(
    "adaptdl",
    "0.2.11",
    "781790f107a4884e798b208c7219c7d4c3b42579d1f349c949c2c8626a7d2605",
    "-py3-none-any.whl",
)


def prepare_adaptdl(config: Config, recipe: Recipe) -> None:
    """Refuse the keys that AdaptDL's statistics do not go with, and download its release."""
    if (config.backend.name, config.world_size) != ("ddp", 1):
        raise BadInput("statistics=adaptdl is for comparison on one DDP rank. Use backend=ddp nodes=1.")
    if config.adaptive_batch:
        raise BadInput("statistics=adaptdl cannot serve adaptive_batch=true. Leave one of them out.")
    if recipe.needs_norms:
        raise BadInput(
            f"statistics=adaptdl cannot serve lr_scaling={config.lr_scaling}. Leave one of them out."
        )
    if not config.dry_run:
        fetch(RELEASE)


class AdaptDlStatistics(GradientStatistics):
    """Stands in for the DDP wrapper that AdaptDL expects. AdaptDL then measures in the backward pass."""

    def __init__(self, batch_size: int) -> None:
        self.require_backward_grad_sync = False  # DDP's name for whether this is the step's last pass
        self._batch_size = batch_size

    def setup(self, engine: Engine) -> None:
        sys.path.insert(0, str(RELEASE.path))
        sys.modules["adaptdl.torch"] = package = types.ModuleType("adaptdl.torch")
        package.__path__ = [f"{RELEASE.path}/adaptdl/torch"]
        module = importlib.import_module("adaptdl.torch.gradient_noise_scale")
        # It keeps its state in an optimizer's, so it gets one that never steps.
        optimizer = optim.SGD([engine.local_parameters()[name] for name in engine.spans.gradients], 0)
        self._theirs = module.GradientNoiseScale(self, optimizer, num_replicas=1)

    def before_step(self, step: Step) -> bool:
        self._theirs.reset_accumulation()
        return False

    def before_forward(self, batch: MicroBatch) -> None:
        self.require_backward_grad_sync = batch.is_last

    @property
    def noise_scale(self) -> float | None:
        signal = self._theirs.sqr_avg()
        return float(self._batch_size * self._theirs.var_avg() / signal) if signal else None
