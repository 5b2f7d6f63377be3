"""Finds the one-process run that a sweep over nodes needs for its efficiency, if the sweep lacks it.

On a cluster only the lead adds it, after the members have compared what they were asked for. The added run
is stored in sweep.json like any other, so a resume needs to know nothing of it.
"""

from dataclasses import replace

from bench.config.fields import with_overrides
from bench.config.hydra_config import Variant
from bench.config.request import Kind, Request
from bench.config.schema import BackendConfig, Config
from bench.config.validate import Allocation, resolve_layout
from bench.report.runs import group_by
from bench.report.scaling import baseline_backend, is_baseline, only_exchanges

_COUNTS = ("nodes", "nproc_per_node", "gpus")
# These mean nothing to one process, so one baseline serves all their values.
_OF_THE_EXCHANGE = (
    *("servers", "link", "link_delay", "link_changes", "pace_changes", "launcher", "transport", "label"),
)


def missing_baselines(request: Request, allocation: Allocation | None) -> list[Variant]:
    """Return a baseline for each workload of a resolved sweep that has several layouts and none."""
    # A sweep with a target is judged by its time to that, and gives no efficiency.
    if request.kind != Kind.SWEEP or any(config.target_accuracy for config in request.configs):
        return []
    added = []
    for alike in group_by(request.variants, lambda variant: _workload(variant.config)):
        configs = [variant.config for variant in alike]
        first = configs[0]
        has_efficiency = first.fault == "none" and not (first.adaptive_batch or only_exchanges(first))
        has_several_layouts = len({config.ranks_per_node for config in configs}) > 1
        if has_efficiency and has_several_layouts and not any(map(is_baseline, configs)):
            added.append(_baseline_of(alike[0], allocation))
    return added


def _alone(config: Config) -> Config:
    """Return the config's work as one plain process. It keeps its launcher, and so its origin and pace."""
    return replace(
        config,
        backend=BackendConfig(name=baseline_backend(config)),
        nodes=1,
        nproc_per_node=1,
        gpus=min(config.gpus, 1),
        servers=None,
        link_changes=None,
        pace_changes=None,
        label=None,
        reduction="exact" if config.reduction == "exact" else "native",
    )


def _workload(config: Config) -> str:
    """Return a key that configs share if one baseline serves them."""
    return repr(with_overrides(_alone(config), dict.fromkeys(_OF_THE_EXCHANGE)))


def _baseline_of(variant: Variant, allocation: Allocation | None) -> Variant:
    config = resolve_layout(_alone(variant.config), allocation)
    varied = [f"backend={config.backend.name}"]
    for override in variant.varied:
        key = override.partition("=")[0].lstrip("+")
        if key in _COUNTS:
            varied.append(f"{key}=1")
        elif key == "reduction":
            varied.append(f"{key}={config.reduction}")
        elif key not in _OF_THE_EXCHANGE and key.partition(".")[0] != "backend":
            varied.append(override)
    return Variant(config, tuple(varied))
