"""Keys that hold a list of things to happen at given steps, such as [{step:10,rank:1,times:2}].

They are checked only when a run is prepared, since the numbers of its steps and ranks are not known before.
"""

import math
from dataclasses import dataclass
from typing import Any

from bench.config.schema import Config
from bench.errors import BadInput, as_typed
from bench.records import Decision


@dataclass(frozen=True)
class PaceChange:
    """From `step` on, a paced rank takes so many times as long."""

    step: int
    rank: int
    times: float


def entries(config: Config, key: str, example: dict[str, Any], **counts: int) -> list[dict[str, Any]]:
    """Return the key's changes in the order of their steps.

    Each must have the fields of `example`. A field named in `counts` must be a whole number below its count.
    """
    given = getattr(config, key)
    if given is None:
        return []
    setting = f"{key}={as_typed(given)}"
    found = given if isinstance(given, list) else [given]
    for entry in found:
        if not isinstance(entry, dict) or set(entry) != set(example):
            raise BadInput(f"{setting} is not a list of changes. Write {as_typed([example])}.")
        for name, count in counts.items():
            if type(entry[name]) is not int or not 0 <= entry[name] < count:
                raise BadInput(f"{setting}: there is no {name} {entry[name]}. Use 0 to {count - 1}.")
    places = [tuple(entry[name] for name in counts) for entry in found]
    if len(set(places)) < len(places):
        raise BadInput(f"{setting} changes one thing twice at one step. Keep one of the two.")
    return sorted(found, key=lambda entry: entry["step"])


def pace_changes(config: Config, steps: int, processes: int) -> list[PaceChange]:
    found = entries(config, "pace_changes", {"step": 10, "rank": 1, "times": 2.5}, step=steps, rank=processes)
    if not all(_is_number(entry["times"], 0.01, 1000) for entry in found):
        raise BadInput(f"pace_changes={as_typed(found)} is out of range. Use times from 0.01 to 1000.")
    return [PaceChange(**entry) for entry in found]


def decisions(config: Config, least: int) -> list[Decision]:
    """Return the fixed schedule of an adaptive run, whose smallest global batch is `least`."""
    found = entries(config, "decisions", {"step": 10, "global_batch": 128, "noise_scale": 500}, step=10**9)
    for entry in found:
        size, scale = entry["global_batch"], entry["noise_scale"]
        fits = type(size) is int and least <= size <= config.max_global_batch and not size % config.batch_size
        if not (fits and _is_number(scale, 0, math.inf)):
            raise BadInput(
                f"decisions has {as_typed(entry)}. Use a noise_scale of 0 or more, and a multiple of "
                f"batch_size={config.batch_size} from {least} to {config.max_global_batch}."
            )
    return [Decision(**entry) for entry in found]


def _is_number(value: Any, least: float, most: float) -> bool:
    return type(value) in (int, float) and math.isfinite(value) and least <= value <= most
