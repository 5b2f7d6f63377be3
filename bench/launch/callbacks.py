"""The callbacks that a launcher adds to the trainer's own: the verifier, and changes of links and pace."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch.distributed as dist
from torch import nn

from bench.config.changes import PaceChange
from bench.config.links import LinkChange
from bench.harness.backend_state import BackendState
from bench.harness.callback import Callback
from bench.harness.trainer import CallbackFactory
from bench.harness.workloads.paced import PacedModel
from bench.harness.workloads.plan import Step
from bench.launch.emulation import Network
from bench.launch.spec import RunSpec
from bench.system.collectives import barrier
from bench.verify.bounds import COMPRESSIONS, Reduction
from bench.verify.replay.verifier import RunVerifier


def callbacks_for(
    spec: RunSpec, network: Network | None, own_connections: Collection[str]
) -> Iterator[CallbackFactory]:
    """Yield a factory for each callback, in the order in which the trainer calls them.

    `spec` is as prepared, without its fault. What is sent on `own_connections` is not the backend's.
    """
    config, plan = spec.config, spec.plan
    if network:
        yield lambda trainer: LinkChanger(list(spec.link_changes), network)
    if spec.pace_changes:
        yield lambda trainer: PaceChanger(spec.pace_changes, trainer.model)
    if config.check != "none":
        yield partial(
            RunVerifier, spec=spec, reduction=_declared_reduction(spec), own_connections=own_connections
        )
    if spec.backend.factory and (config.checkpoint_every or plan.first_step):
        yield partial(BackendState, factory=spec.backend.factory)


def _declared_reduction(spec: RunSpec) -> Reduction:
    """Return all that the verifier learns of the backend."""
    config, backend = spec.config, spec.backend
    return Reduction(
        dtype=spec.workload.dtype,
        ranks=config.world_size,
        divisor=spec.plan.divisor,
        exact=config.reduction == "exact",
        compressed_to=COMPRESSIONS[config.backend.compression],
        error_feedback=backend.error_feedback,
        # At rank 2 torch uses Gram-Schmidt, which loses orthogonality on a gradient of rank 1.
        projects=backend.error_feedback and config.backend.powersgd_rank != 2,
        traffic=backend.traffic(config.ranks_per_node),
        over_tcp=spec.placement.transport == "gloo",
        may_overflow=config.autocast == "float16",
        sharding=spec.sharding,
    )


@dataclass
class LinkChanger(Callback):
    """Gives an emulated link its new rate before the step that `link_changes` names."""

    coming: list[LinkChange]  # in order
    network: Network

    def before_step(self, step: Step) -> bool:
        while self.coming and self.coming[0].step <= step.index:  # earlier ones too, after a resume
            change = self.coming.pop(0)
            if dist.get_rank() == 0:
                self.network.shape(change.host, change.bits_per_second)
            barrier()
        return False


@dataclass(frozen=True)
class PaceChanger(Callback):
    """Slows a paced rank down from the step that `pace_changes` names."""

    changes: Sequence[PaceChange]  # in order
    model: nn.Module

    def before_step(self, step: Step) -> bool:
        for change in self.changes:
            if change.step <= step.index and change.rank == dist.get_rank():
                assert isinstance(self.model, PacedModel)
                self.model.slowness = change.times
        return False
