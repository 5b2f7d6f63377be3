"""The runs that `target_accuracy` needs.

A paced run trains a stand-in, so it has a time and no accuracy. A config that asks for both is therefore
split in two: a real training on loopback, and a short paced timing on its links. A sweep needs each training
only once for all links, and each timing only once for all seeds. report/clocks.py joins them again.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from bench.config.fields import DEFAULTS, dotted, to_fields, with_overrides
from bench.config.hydra_config import Variant
from bench.config.schema import METHOD_KEYS, Config
from bench.errors import BadInput, as_typed
from bench.records import may_drift

LINK_KEYS = ("launcher", "link", "link_delay", "link_changes")
PACE_KEYS = ("paced", "paced_speed", "pace_changes", "time_scale")
LENGTH_KEYS = ("steps", "epochs")
# These decide what is learnt or looked at, and have no bearing on how long a step takes.
LEARNING_KEYS = (
    *("seed", "lr", "warmup_share", "warmup_steps", "decay", "shuffle", "test_every", "target_accuracy"),
    *("dataset.test_samples", "record_samples", "label"),
)
# With one of these a run has no one speed that could be carried over to another run's steps.
UNSTEADY_KEYS = ("adaptive_batch", "link_changes", "pace_changes")
# A sweep gives these keys to all its backends. Of the built-in ones, only the one beside the key reads it.
_READ_BY = {"backend.powersgd_rank": "ddp_powersgd", **METHOD_KEYS}
_TIMING_STEPS, _TIMING_PERIODS = 20, 3
_READINGS_AN_EPOCH, _LEAST_READINGS = 10, 30
_FINEST_READINGS = 1e-3  # in epochs, which is the least that `test_every` takes


def idle_keys(backend: str) -> list[str]:
    """Return the settings of other lossy backends, which change nothing under this one."""
    return [key for key, reader in _READ_BY.items() if reader != backend]


def runs_for_targets(variants: Sequence[Variant]) -> list[Variant]:
    """Return the runs to launch: each distinct training once, and then each distinct timing once.

    A variant without a target stays as it is. Splitting the result again changes nothing.
    """
    trainings: dict[object, Variant] = {}
    timings: dict[str, Variant] = {}
    for number, variant in enumerate(variants):
        config = variant.config
        if not config.target_accuracy:
            trainings[number] = variant
            continue
        if len(variants) > 1:
            variant = _without(variant, idle_keys(config.backend.kind))
        if config.paced:
            _refuse_unsteady(config)
            timing = _timing(variant)
            timings.setdefault(repr(_without(timing, LEARNING_KEYS).config), timing)
            variant = _without(variant, (*LINK_KEYS, *PACE_KEYS, "repeats"))
            variant = replace(variant, varied=variant.varied or ("paced=false",))
        trainings.setdefault(repr(variant.config), variant)
    return [*trainings.values(), *timings.values()]


def usual_test_every(steps: int, steps_per_epoch: int) -> float:
    """Return the epochs between readings: a tenth, or less if the run would otherwise have too few."""
    epochs = min(1 / _READINGS_AN_EPOCH, steps / steps_per_epoch / _LEAST_READINGS)
    return max(_FINEST_READINGS, float(f"{epochs:.1g}"))


def _timing(variant: Variant) -> Variant:
    """Return the paced run that times the variant's method on its links."""
    config = variant.config
    timing = _without(variant, ("target_accuracy", "test_every", "checkpoint_every", "save_model"))
    varied = [word for word in timing.varied if _key_of(word) not in {*LEARNING_KEYS, "paced"} - {"label"}]
    steps = _steps_to_time(config)
    if steps:
        timing = replace(timing, config=replace(timing.config, steps=steps, epochs=None))
        varied = [word for word in varied if _key_of(word) not in LENGTH_KEYS]
    return replace(timing, varied=(*varied, "paced=true"))


def _steps_to_time(config: Config) -> int | None:
    """Return how many steps show a method's lasting speed, or None if only the whole run does.

    The user's own lossy backend may exchange at any steps, such as ever more rarely.
    """
    if config.backend.kind == "local_sgd":
        period = config.backend.period
        steps = period * max(_TIMING_PERIODS, math.ceil(_TIMING_STEPS / period))
        return min(steps, max(config.steps or steps, _TIMING_STEPS))
    return None if may_drift(to_fields(config)["backend"]) else _TIMING_STEPS


def _refuse_unsteady(config: Config) -> None:
    for key in UNSTEADY_KEYS:
        value = dotted(config)[key]
        if value:
            raise BadInput(
                f"{key}={as_typed(value)} does not go with target_accuracy and paced=true: a short paced run "
                "must show the speed of the whole training. Leave one of the three out."
            )


def _without(variant: Variant, keys: Collection[str]) -> Variant:
    """Return the variant with these keys at their defaults."""
    config = with_overrides(variant.config, {key: DEFAULTS[key] for key in keys})
    return Variant(config, tuple(word for word in variant.varied if _key_of(word) not in keys))


def _key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+")
