"""A finished run, as tables and plots see it."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import pandas as pd

from bench.config.command import command_for
from bench.config.fields import Fields, from_fields, unusual, with_defaults, work_of
from bench.config.schema import GROUPS, Config
from bench.records import PHASES, TIMELINE, BadSteps, Record, Status, read_steps

T = TypeVar("T")
# Runs that differ in any of these are never averaged, nor set against each other.
_MACHINE = ("cpu", "cpus", "cores", "gpus", "python", "torch", "lockstep", "commit", "launcher")
# With one global batch, none of these changes the mathematics.
ROUNDING_ONLY = ("backend", "nodes", "nproc_per_node", "servers", "threads", "accumulate", "global_batch")
# Nor do these.
SPEED_ONLY = (
    *("launcher", "link", "link_delay", "link_changes", "transport", "reduction", "label", "check", "expect"),
    *("loader_workers", "pin_memory", "statistics", "test_every", "record_samples", "deterministic"),
    *("paced_speed", "pace_changes", "model.find_unused"),
)
# These say how a run came to be launched, and nothing of what it did.
_OCCASION = ("repeats", "size", "experiment.name")


@dataclass(frozen=True)
class Run:
    folder: Path
    record: Record
    # The overrides that tell it from the others of its sweep.
    varied: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        own = [override for override in self.varied if override.startswith("label=")]
        return self.arm if own else " ".join(self.varied) or self.arm

    @property
    def arm(self) -> str:
        return str(self["label"] or self["backend"])

    @cached_property
    def config(self) -> Config:
        return from_fields(self.record.config)

    @property
    def origin(self) -> str:
        paced, shared = self.record.config.get("paced"), self.record.environment.get("shared_gpus")
        return self.record.origin + ", paced" * bool(paced) + ", shared GPU" * bool(shared)

    @property
    def hosts(self) -> int:
        """With those that only serve."""
        facts = self.record.environment
        return (
            1
            if self.record.origin == "local"
            else len({*range(len(facts["ranks_per_node"])), *facts["server_hosts"]})
        )

    @property
    def has_curve(self) -> bool:
        return bool(self.record.steps) and not self["paced"] and self["model"] != "payload"

    @cached_property
    def work(self) -> Fields:
        return {key: value for key, value in work_of(self.record.config).items() if key not in _OCCASION}

    @cached_property
    def command(self) -> str:
        layout = self.config.ranks_per_node
        return command_for(self.work, self.record.environment["launcher"], layout)

    @cached_property
    def machine(self) -> Fields:
        facts = self.record.environment
        return {key: facts.get(key) for key in _MACHINE} | {"GiB": round(facts["memory_bytes"] / 2**30)}

    @cached_property
    def inputs(self) -> Fields:
        """What the config only names, by the key that names it."""
        facts = self.record.environment
        found = {"dataset.sha256": facts["data"]["sha256"]}
        found |= {f"{key}.sha256": digest for key, digest in facts.get("code", {}).items()}
        found |= {"backend.settings": facts["settings"], "backend.build": facts.get("byteps")}
        found |= {"nodes.machines": facts.get("machines", 1), "device.used": facts.get("device", "cpu")}
        if self["paced"] and not self["paced_speed"] and (self.folder / TIMELINE).exists():
            found["paced.timeline"] = hashlib.sha256((self.folder / TIMELINE).read_bytes()).hexdigest()
        return found

    def work_but(self, *keys: str) -> str:
        """Equal for runs on one kind of machine whose work differs in nothing but these keys and groups."""
        return ", ".join(
            [text for key, group, text in self._identity if key not in keys and group not in keys]
        )

    @cached_property
    def _identity(self) -> list[tuple[str, str, str]]:
        every = (*unusual(self.work).items(), *self.inputs.items(), *self.machine.items())
        return [(key, key.partition(".")[0], f"{key}={_canonical(value)!r}") for key, value in every]

    @property
    def steps(self) -> pd.DataFrame:
        if len(steps := read_steps(self.folder)) < self.record.steps and self.record.is_finished:
            raise BadSteps(self.folder, f"it has {len(steps)} of the run's {self.record.steps} steps")
        return steps

    def __getitem__(self, key: str) -> Any:
        """A config value by its dotted key. A group, such as `backend`, gives the option's name."""
        return self._fields[f"{key}.name" if key in GROUPS else key]

    @cached_property
    def _fields(self) -> Fields:
        return with_defaults(self.record.config)


@dataclass(frozen=True)
class Launches:
    """The independent launches of one config, in the order of their rounds."""

    runs: Sequence[Run]
    # Further launches of the config that were different, failed or diverged.
    others_wrong: int = 0

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def timed(self) -> list[Run]:
        return [run for run in self.runs if run.record.step_seconds]

    @property
    def command(self) -> str:
        return self.first.command + f" repeats={len(self.runs)}" * (len(self.runs) > 1)

    @cached_property
    def verdict(self) -> str:
        records = [run.record for run in self.runs]
        said = (r.verdict if r.status == Status.OK or r.is_different else f"({r.status})" for r in records)
        return "/".join(dict.fromkeys(said))

    @property
    def fell_short(self) -> bool:
        """In most launches, and so in their median."""
        return 2 * sum(run.record.emulation_fell_short for run in self.runs) >= len(self.runs)

    @cached_property
    def phases(self) -> dict[str, float]:
        """The median over the launches of each phase's median seconds."""
        return {
            name: median(run.record.phases[name]["p50"] for run in self.timed)
            for name in PHASES
            if self.timed
        }

    @cached_property
    def obstacle(self) -> str:
        """Why its speed may not be set against another's, if it may not."""
        records, facts = [run.record for run in self.runs], self.first.record.environment
        reasons = {
            "different": any(record.is_different for record in records),
            f"{self.others_wrong} other launch{'es' * (self.others_wrong > 1)} went wrong": self.others_wrong,
            "it went wrong": any(record.exit_status for record in records),
            "more ranks than cores": facts["crowded"],
            "ranks share a GPU": facts.get("shared_gpus"),
            "no reduction in the node": facts["sends_for_each_rank"],
            "the emulation fell short": self.fell_short,
            "not timed": len(self.timed) < len(self.runs),
        }
        return next((reason for reason, applies in reasons.items() if applies), "")

    def figures(self, field: str) -> list[float]:
        return [value for run in self.runs if (value := getattr(run.record, field)) is not None]


def _canonical(value: object) -> object:
    """An editor may have sorted a record's keys, or written 1 for 1.0."""
    if isinstance(value, dict):
        return {key: _canonical(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return list(map(_canonical, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def by_config(runs: Sequence[Run]) -> list[Launches]:
    return [Launches(group) for group in grouped(runs, Run.work_but)]


def varying(fields: Sequence[Fields], *but: str) -> list[str]:
    """The keys that are not the same in all."""
    keys = dict.fromkeys(key for own in fields for key in own if key not in but)
    return [key for key in keys if any(own.get(key) != fields[0].get(key) for own in fields)]


def settings(variants: Sequence[Launches], *but: str) -> list[dict[str, str]]:
    """For each variant, the overrides that are not the same for all of them."""
    given = [dict(override.split("=", 1) for override in variant.first.varied) for variant in variants]
    keys = varying(given, *but)
    return [{key: own.get(key, "-") for key in keys} for own in given]
