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
from bench.config.fields import Fields, from_fields, identity_fields, non_default, with_defaults
from bench.config.schema import GROUPS, BackendConfig, Config
from bench.errors import plural
from bench.records import (
    PHASES,
    READ_ERRORS,
    TIMELINE,
    BadSteps,
    Reading,
    Record,
    Status,
    Verdict,
    read_steps,
)
from bench.report import speed
from bench.report.statistics import Estimate, estimate

T = TypeVar("T")
PHASE_COLUMNS = [f"{phase} ms" for phase in PHASES]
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
# With one global batch and number of ranks, none of these changes a bit of an identical run.
_SAME_BITS = (
    *("backend", "nodes", "nproc_per_node", "servers", "accumulate", "global_batch", "label", "check"),
    *("link", "link_delay", "link_changes", "loader_workers", "pin_memory", "model.find_unused"),
)
# These say how a run came to be launched, and nothing of what it did.
_LAUNCH_ONLY = ("repeats", "size", "experiment.name")
DISTURBED = "other programs disturbed it"


@dataclass(frozen=True)
class Run:
    folder: Path
    record: Record
    # The overrides that tell it from the others of its sweep.
    varied: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        is_labelled = any(override.startswith("label=") for override in self.varied)
        return self.arm if is_labelled else " ".join(self.varied) or self.arm

    @property
    def arm(self) -> str:
        return str(self["label"] or self.backend)

    @property
    def backend(self) -> str:
        """With how it shards, where there is a choice."""
        if self["backend"] == "deepspeed":
            return f"deepspeed stage {self['backend.stage']}"
        is_hybrid = self["backend"] == "fsdp" and self["backend.shard"] not in (None, self.ranks)
        return f"fsdp in groups of {self['backend.shard']}" if is_hybrid else self.name_of("backend")

    @property
    def further_hosts(self) -> int:
        """Those that only serve. They cost money, and yet do not count in the efficiency."""
        return max(0, self.hosts - len(self.config.ranks_per_node))

    @property
    def backend_as_predicted(self) -> str:
        """By the name that `predict` gives it."""
        return f"{self.backend} +hosts" if self.further_hosts else self.backend

    @property
    def backend_and_release(self) -> str:
        is_usual = self["backend.release"] == BackendConfig.release
        return self.name_of("backend") if is_usual else f"{self['backend']} {self['backend.release']}"

    @property
    def has_injected_mistake(self) -> bool:
        return self["fault"] != "none" or not (self["sampler"] in ("seeded", "distributed") or self["expect"])

    @property
    def study(self) -> str:
        return str(self["experiment.name"] or "")

    @property
    def task(self) -> str:
        model = self.name_of("model")
        return model if self["model"] == "payload" else f"{model} on {self.name_of('dataset')}"

    def name_of(self, group: str) -> str:
        """The user's own code goes by the name of its config file, or else by its factory or hook."""
        code = self[f"{group}.factory"] or self._with_defaults.get(f"{group}.hook")
        return str(code if code and self[group] == "custom" else self[group]).rpartition("/")[2]

    @cached_property
    def speed(self) -> float | None:
        """Its samples over time. Every ranking, ratio and efficiency is made from this figure."""
        record = self.record
        stored = record.sustained_samples_per_second
        is_early = record.disturbance is None and (stored is None or speed.has_own_backend(record))
        if record.samples_per_second and is_early and (timed := self._timed_steps) is not None:
            return speed.samples_over_time(record, self.steps, timed)
        return stored

    @cached_property
    def is_disturbed(self) -> bool:
        """Whether other programs had its cores for too much of the time."""
        share = self.record.disturbance
        # Of an early run that crowded the cores itself, the steps could tell nothing.
        is_open = share is None and self.record.step_seconds and not self.record.environment["crowded"]
        if is_open and (timed := self._timed_steps) is not None:
            share = speed.disturbance(self.record, timed, None)
        return (share or 0) >= speed.LEAST_DISTURBANCE

    @property
    def _timed_steps(self) -> pd.DataFrame | None:
        """For what an early record lacks. Whoever shows its steps says so if they cannot be read."""
        first = self.record.resumed[-1].step if self.record.resumed else 0
        try:
            timed = speed.timed_steps(self.steps, first, self["adaptive_batch"])
        except READ_ERRORS:
            return None
        return timed if len(timed) else None

    @cached_property
    def config(self) -> Config:
        return from_fields(self.record.config)

    @property
    def origin(self) -> str:
        parts = [self.record.origin]
        if self.record.config.get("paced"):
            parts.append("paced")
        if self.record.environment.get("shared_gpus"):
            parts.append("shared GPU")
        return ", ".join(parts)

    @property
    def ranks(self) -> int:
        return self.record.world_size

    @property
    def hosts(self) -> int:
        """With those that only serve."""
        if self.record.origin == "local":
            return 1
        facts = self.record.environment
        return len({*range(len(facts["ranks_per_node"])), *facts["server_hosts"]})

    @property
    def bits_a_sample(self) -> str | None:
        """The links' rate over the pace. Halving both is the same work, and leaves the CPU more time."""
        rates = {link.bits_per_second for link in self.record.links}
        if not self["paced_speed"] or self["link_delay"] or len(rates) != 1:
            return None
        return f"{rates.pop() / self['paced_speed']:.6g}"

    @property
    def has_curve(self) -> bool:
        return bool(self.record.steps) and not self["paced"] and self["model"] != "payload"

    @cached_property
    def fields(self) -> Fields:
        """The config by dotted key, without the keys that cannot change the result or the speed."""
        return {
            key: value
            for key, value in identity_fields(self.record.config).items()
            if key not in _LAUNCH_ONLY
        }

    @cached_property
    def command(self) -> str:
        return command_for(self.fields, self.record.environment["launcher"], self.config.ranks_per_node)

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

    def key_without(self, *keys: str) -> str:
        """Equal for runs on one kind of machine whose configs differ in nothing but these keys and groups."""
        kept = [text for key, group, text in self._identity if key not in keys and group not in keys]
        return ", ".join(kept)

    @cached_property
    def _identity(self) -> list[tuple[str, str, str]]:
        every = (*non_default(self.fields).items(), *self.inputs.items(), *self.machine.items())
        return [(key, key.partition(".")[0], f"{key}={_canonical(value)!r}") for key, value in every]

    @property
    def steps(self) -> pd.DataFrame:
        if len(steps := read_steps(self.folder)) < self.record.steps and self.record.is_finished:
            raise BadSteps(self.folder, f"it has {len(steps)} of the run's {self.record.steps} steps")
        return steps

    def first_reading_at(self, accuracy: float) -> Reading | None:
        return next((r for r in self.record.readings if r.test_accuracy >= accuracy), None)

    def __getitem__(self, key: str) -> Any:
        """A config value by its dotted key. A group, such as `backend`, gives the option's name."""
        return self._with_defaults[f"{key}.name" if key in GROUPS else key]

    @cached_property
    def _with_defaults(self) -> Fields:
        return with_defaults(self.record.config)


@dataclass(frozen=True)
class Repeats:
    """The independent launches of one config, in the order of their rounds."""

    runs: Sequence[Run]
    # Further launches of the config that were different, failed or diverged.
    failures: int = 0

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def timed(self) -> list[Run]:
        return [run for run in self.runs if run.record.step_seconds]

    @cached_property
    def speeds(self) -> list[float]:
        """Each timed launch's samples over time."""
        return [run.speed for run in self.runs if run.speed]

    @property
    def speed(self) -> float:
        return median(self.speeds)

    @property
    def is_disturbed(self) -> bool:
        return any(run.is_disturbed for run in self.runs)

    @property
    def command(self) -> str:
        return f"{self.first.command} repeats={len(self.runs)}" if len(self.runs) > 1 else self.first.command

    @cached_property
    def verdict(self) -> str:
        records = [run.record for run in self.runs]
        verdicts = (
            r.verdict if r.status == Status.OK or r.is_different else f"({r.status})" for r in records
        )
        return "/".join(dict.fromkeys(verdicts))

    @property
    def fell_short(self) -> bool:
        """In most launches, and so in their median."""
        return 2 * sum(run.record.emulation_fell_short for run in self.runs) >= len(self.runs)

    @cached_property
    def phases(self) -> dict[str, float]:
        """The median over the launches of each phase's median seconds."""
        if not self.timed:
            return {}
        return {name: median(run.record.phases[name]["p50"] for run in self.timed) for name in PHASES}

    @property
    def phases_ms(self) -> dict[str, float]:
        return {f"{name} ms": 1000 * seconds for name, seconds in self.phases.items()}

    @cached_property
    def caveat(self) -> str:
        """Why its speed may not be set against another's, if it may not."""
        records, facts = [run.record for run in self.runs], self.first.record.environment
        reasons = {
            "different": any(record.is_different for record in records),
            f"{plural(self.failures, 'other launch')} went wrong": self.failures,
            "it went wrong": any(record.went_wrong for record in records),
            "more ranks than cores": facts["crowded"],
            "ranks share a GPU": facts.get("shared_gpus"),
            "no reduction in the node": facts["sends_for_each_rank"],
            DISTURBED: self.is_disturbed,
            "the emulation fell short": self.fell_short,
            "not timed": len(self.speeds) < len(self.runs),
        }
        return next((reason for reason, applies in reasons.items() if applies), "")

    def values(self, field: str) -> list[float]:
        return [value for run in self.runs if (value := getattr(run.record, field)) is not None]

    def median(self, field: str) -> float:
        return median(self.values(field))

    def estimate(self, field: str, unit: float = 1) -> Estimate | None:
        return estimate([unit * value for value in values]) if (values := self.values(field)) else None


def _canonical(value: object) -> object:
    """An editor may have sorted a record's keys, or written 1 for 1.0."""
    if isinstance(value, dict):
        return {key: _canonical(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return list(map(_canonical, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def by_config(runs: Sequence[Run]) -> list[Repeats]:
    return [Repeats(group) for group in group_by(runs, Run.key_without)]


def conflicts(runs: Sequence[Run]) -> list[list[Run]]:
    """Runs of one workload that are each identical to their reference, and yet end in different weights."""

    def key(run: Run) -> Hashable:
        ranks = None if run["reduction"] == "exact" else run.ranks
        return run.config.samples_per_step, ranks, run.key_without(*_SAME_BITS)

    candidates = (r for r in runs if r.record.verdict == Verdict.IDENTICAL and not r["adaptive_batch"])
    return [group for group in group_by(candidates, key) if len({r.record.weights_sha256 for r in group}) > 1]


def varying_keys(configs: Sequence[Fields], *ignored: str) -> list[str]:
    """The keys that are not the same in all."""
    keys = dict.fromkeys(key for config in configs for key in config if key not in ignored)
    return [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]


def varied_overrides(variants: Sequence[Repeats], *ignored: str) -> list[Fields]:
    """For each variant, the overrides that are not the same for all of them."""
    given = [_overrides(variant.first) for variant in variants]
    keys = varying_keys(given, *ignored)
    return [{key: overrides.get(key) for key in keys} for overrides in given]


def _overrides(run: Run) -> Fields:
    """A number stays a number, unless that would change how it was written."""
    overrides = {}
    for key, _, text in (override.partition("=") for override in run.varied):
        value = _canonical(run.fields.get(key))
        overrides[key] = value if isinstance(value, int | float) and str(value) == text else text
    return overrides
