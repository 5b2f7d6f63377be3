"""Whether a run may cross the barrier between steps. Whether that pays is measured as it runs."""

from collections.abc import Iterator
from dataclasses import replace

from bench.errors import Inapplicable
from bench.harness.preflight.crossing import obstacle_in_model
from bench.harness.recipe import Reach
from bench.launch.spec import RunSpec
from bench.parallel.crossing.barrier import LAST_START

# The first crossing is replayed, which spoils the next step's time too. The run's last has the barrier.
_STEPS_TO_TIME_ONE = LAST_START + 4


def with_crossing(spec: RunSpec, gpu: str | None) -> RunSpec:
    """Return the spec with leave to cross, or with the reason why not. `gpu` is for the model's trial."""
    choice = spec.config.backend.cross_barrier
    if not spec.backend.can_cross_barrier:
        return spec
    if choice is False:
        return replace(spec, why_barrier="backend.cross_barrier=false")
    reason = next(_futile(spec), None) if choice == "auto" else None
    reason = reason or next(_obstacles(spec, gpu), None)
    if reason is None:
        options = replace(spec.engine_config, cross_barrier=True, always_cross=choice is True)
        return replace(spec, engine_config=options)
    if choice is True:
        raise Inapplicable(f"backend.cross_barrier=true cannot be kept: {reason}. Use auto, or change that.")
    return replace(spec, why_barrier=reason)


def _futile(spec: RunSpec) -> Iterator[str]:
    """Yield the reasons why crossing, though safe, would gain nothing."""
    if spec.config.world_size == 1:
        yield "one rank has no exchange to hide"
    if not (spec.engine_config.has_network or spec.placement.gpus):
        yield "without a network, the exchange takes the same cores as the passes"
    if spec.plan.total_steps < _STEPS_TO_TIME_ONE:
        yield f"with fewer than {_STEPS_TO_TIME_ONE} steps, it may be that none could be timed"


def _obstacles(spec: RunSpec, gpu: str | None) -> Iterator[str]:
    """Yield the reasons why crossing would change the result, with the costly trial last."""
    config, recipe, workload = spec.config, spec.recipe, spec.workload
    need_all = {
        f"clip={config.clip}": config.clip,
        "autocast=float16": config.autocast == "float16",
        "reduction=exact": config.reduction == "exact",
        "adaptive_batch=true": config.adaptive_batch,
        f"lr_scaling={config.lr_scaling}": recipe.needs_norms,
        f"statistics={config.statistics}": config.statistics != "needed",
        str(recipe.optimizer_factory): recipe.reach == Reach.MODEL,
    }
    for setting, is_set in need_all.items():
        if is_set:
            yield f"{setting} needs the whole gradient before any update"
    if workload.architecture.writes_parameters:
        yield "the model writes to its parameters in the forward pass"
    if workload.is_external or recipe.optimizer_factory:
        reason = obstacle_in_model(spec, gpu)
        if reason:
            yield reason
