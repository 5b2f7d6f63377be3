"""Finds the factor by which a paced cluster on emulated links must be slowed, for this machine to keep up.

If the links carry a tenth and the passes take ten times as long, all that waits for either keeps its
proportions. So the run's clock is read in tenths, and gives the figures of the cluster that was asked for.
One factor serves a whole sweep, since what is not slowed, such as the update, weighs less with a larger one.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from bench.config.links import FASTEST, SLOWEST, Link
from bench.errors import BadInput
from bench.launch.emulation import emulated_network
from bench.launch.spec import ScriptSpec, Spec
from bench.records import RECORD, read_record
from bench.system.console import print_stderr

# Up to this for each core, the links of all hosts together are not measured. Any machine has kept up so far.
_SURE_BITS_PER_CORE = 1e9
# An exchange costs so many times the CPU of a bare TCP stream, with its sums, its copies and room to spare.
_COST_OF_AN_EXCHANGE = 12
_FLOODS = 3
# A backend's copies of a gradient are no part of the pace. In this time they are under a tenth of it.
_PACE_SECONDS_PER_BYTE = 4e-9
_PACE_SECONDS_PER_LAYER = 2e-4
_ROOM_FOR_PASSES = 1.5
# The factor is one of these times a power of ten, so that it is mostly the same from one sweep to the next.
_ROUND_NUMBERS = (1, 1.5, 2, 3, 4, 5, 7, 10)


def with_time_scale(specs: Sequence[Spec], resumed: Path | None = None) -> list[Spec]:
    """Return the specs with one factor for all that leave it to `auto`. A `resumed` folder keeps its own."""
    earlier = _factor_in(resumed) if resumed and any(map(_is_open, specs)) else None
    needs = [_needed(spec) for spec in specs if _is_open(spec) and not earlier]
    factor = earlier or _rounded_up(max(needs, default=1))
    scaled = [replace(spec, time_scale=factor) if _is_open(spec) else spec for spec in specs]
    for spec in scaled:
        _refuse_rates_out_of_range(spec)
    if factor > 1:
        print_stderr(
            f"For this machine to keep up, the pace and the links are slowed {factor:g} times. All figures "
            "are for the cluster that you asked for."
        )
    return scaled


def _is_open(spec: Spec) -> bool:
    return spec.config.time_scale == "auto" and spec.config.paced and bool(spec.links)


def _factor_in(folder: Path) -> float | None:
    paths = [*folder.glob(RECORD), *folder.glob(f"*/{RECORD}")]
    begun = (read_record(path.parent) for path in paths)
    factors = [r.time_scale for r in begun if r.config.get("time_scale", "auto") == "auto"]
    return max(factors, default=None)


def _needed(spec: Spec) -> float:
    """Return the least factor at which the cores have time for the links, and for the passes."""
    cores = len(os.sched_getaffinity(0))
    rates = [link.bits_per_second for link in spec.links]
    for change in spec.link_changes:
        rates[change.host] = max(rates[change.host], change.bits_per_second)
    needs = [1, max(rates) / FASTEST]
    if len(rates) > 1 and sum(rates) > cores * _SURE_BITS_PER_CORE and not spec.config.dry_run:
        needs.append(sum(rates) / (cores * _bits_per_cpu_second() / _COST_OF_AN_EXCHANGE))
    timeline = spec.timeline
    if timeline:
        gradient_bytes = 4 * sum(math.prod(layer.shape) for layer in timeline.layers)
        seconds = gradient_bytes * _PACE_SECONDS_PER_BYTE + len(timeline.layers) * _PACE_SECONDS_PER_LAYER
        if isinstance(spec, ScriptSpec):  # which really computes
            seconds = max(seconds, _ROOM_FOR_PASSES * spec.cpu_seconds)
        ranks_on_a_core = max(1, len(spec.worker_hosts) * spec.config.threads / cores)
        needs.append(ranks_on_a_core * seconds / timeline.seconds)
    return max(needs)


@cache
def _bits_per_cpu_second() -> float:
    """Flood one emulated link a few times, and return the most that it carried for a second of CPU.

    Unlike its rate, that hardly depends on who else is busy.
    """
    found = []
    for _ in range(_FLOODS):
        with emulated_network([Link("trial", FASTEST, 0)]) as network:
            before = os.times()
            network.measure()
            seconds = sum(os.times()[2:4]) - sum(before[2:4])  # of the child that has measured
            found.append(8 * sum(network.traffic()[0]) / seconds)
    return max(found)


def _rounded_up(factor: float) -> float:
    power = 10 ** math.floor(math.log10(factor))
    return float(next(number * power for number in _ROUND_NUMBERS if number * power >= factor))


def _refuse_rates_out_of_range(spec: Spec) -> None:
    asked = [link.bits_per_second for link in spec.links] + [c.bits_per_second for c in spec.link_changes]
    rates = [rate / spec.time_scale for rate in asked]
    slowed = f"Slowed {spec.time_scale:g} times, a link would have"
    if rates and max(rates) > FASTEST:
        raise BadInput(f"{slowed} over {FASTEST / 1e9:g}gbit, which cannot be emulated. Use time_scale=auto.")
    if rates and min(rates) < SLOWEST:
        raise BadInput(
            f"{slowed} under {SLOWEST / 1e3:g}kbit, which cannot be emulated. Use a faster link, or a lower "
            "paced_speed or time_scale."
        )
