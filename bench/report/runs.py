"""A stored run as tables and plots see it, and the ways to group runs.

A `Run` is one launch. `Repeats` are the launches of one config on one kind of machine, and make one row of a
table. All grouping rests on `Run.key_without`, which spells out everything that defines a run but some keys.
"""

import hashlib
import shlex
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import pandas as pd

from bench import records
from bench.config.command import command_for, overrides_for
from bench.config.fields import Fields, from_fields, identity_fields, non_default, with_defaults
from bench.config.schema import GROUPS, BackendConfig, Config
from bench.config.script import script_name
from bench.errors import plural
from bench.parallel.rank_order import reference_order
from bench.records import PHASES, Reading, Record, Status, Verdict
from bench.report import speed

T = TypeVar("T")
# Runs that differ in any of these are never averaged, nor set against each other.
MACHINE = ("cpu", "cpus", "cores", "gpus", "python", "torch", "lockstep", "commit", "launcher")
# With one global batch, these change only the rounding.
ROUNDING_ONLY = ("backend", "nodes", "nproc_per_node", "servers", "threads", "accumulate", "global_batch")
# The keys that leave the mathematics as it is: those, and all that change only the speed.
SAME_MATHEMATICS = (
    *ROUNDING_ONLY,
    *("launcher", "link", "link_delay", "link_changes", "transport", "reduction", "label", "check", "expect"),
    *("loader_workers", "pin_memory", "statistics", "test_every", "record_samples", "deterministic"),
    "target_accuracy",
    *("paced_speed", "pace_changes", "time_scale", "profile", "model.find_unused"),
)
# With one global batch and one `Run.reference`, none of these changes a bit of an identical run.
_SAME_BITS = (
    *("backend", "nodes", "nproc_per_node", "servers", "accumulate", "global_batch", "label", "check"),
    *("link", "link_delay", "link_changes", "loader_workers", "pin_memory", "model.find_unused", "reduction"),
)
# These say how a run came to be launched, and nothing of what it did.
_LAUNCH_ONLY = ("repeats", "size", "experiment.name")
HELD = ("parameters", "gradients", "optimizer")  # the kinds of memory that a rank keeps between steps
MEMORY_FIGURES = (*HELD, "held", "needed", "peak", "sent", "to send")
_LOSSY = ("ddp_fp16", "ddp_powersgd", "topk", "local_sgd")
DISTURBED = "other programs disturbed it"
_STRATEGY_IN_WORDS = {"by hand": "its own exchange", "parallelize": "its own choice of our backends"}


@dataclass(frozen=True)
class Run:
    """One launch. `run["backend.stage"]` is a config value, and `run["backend"]` the name of an option."""

    folder: Path
    record: Record
    varied: tuple[str, ...] = ()  # the overrides that tell it from the others of its sweep

    def __getitem__(self, key: str) -> Any:
        return self._with_defaults[f"{key}.name" if key in GROUPS else key]

    @cached_property
    def _with_defaults(self) -> Fields:
        return with_defaults(self.record.config)

    @cached_property
    def config(self) -> Config:
        return from_fields(self.record.config)

    @property
    def steps(self) -> pd.DataFrame:
        """Read steps.csv, or raise one of `READ_ERRORS`."""
        steps, expected = records.read_steps(self.folder), self.record.steps
        if len(steps) < expected and self.record.is_finished:
            raise records.BadSteps(self.folder, f"it has {len(steps)} of the run's {expected} steps")
        return steps

    def name_of(self, group: str) -> str:
        """Return the name of a group's option. The user's code goes by its file, factory or hook.

        A script stands for its model, and one that was timed as it is has its own strategy for a backend.
        """
        if group == "model" and self["script"]:
            return script_name(self["script"])
        if group == "backend" and self.own_strategy:
            return self.own_strategy
        code = self[f"{group}.factory"] or self._with_defaults.get(f"{group}.hook")
        return str(code if code and self[group] == "custom" else self[group]).rpartition("/")[2]

    @property
    def own_strategy(self) -> str | None:
        """Return how a script exchanges its gradients, if that left the run's backend nothing to replace."""
        loop = self.record.loop
        if not loop or loop.strategy == "DDP" or (loop.strategy == "none" and self.ranks == 1):
            return None
        return loop.strategy

    @property
    def strategy_in_words(self) -> str | None:
        """Return `own_strategy` as it reads after "under"."""
        strategy = self.own_strategy
        return strategy and _STRATEGY_IN_WORDS.get(strategy, strategy)

    @property
    def is_lone_script(self) -> bool:
        """Return whether it is a script on one rank, which has no exchange to be judged."""
        return bool(self["script"]) and self.ranks == 1

    @property
    def name(self) -> str:
        """Return what a legend or a note calls it: its label, or what sets it apart in its sweep."""
        is_labelled = any(override.startswith("label=") for override in self.varied)
        return " ".join(self.varied) if self.varied and not is_labelled else self.arm

    @property
    def arm(self) -> str:
        """Return which arm of an experiment it is: its label, or else its backend."""
        return str(self["label"] or self.backend)

    @property
    def backend(self) -> str:
        """Return the backend's name, with how it shards, or how little it sends, where there is a choice."""
        if self.backend_kind == "topk":
            return f"topk {100 * self['backend.ratio']:g}%"
        if self.backend_kind == "local_sgd":
            method = "DiLoCo" if self["backend.outer_momentum"] else "local_sgd"
            return f"{method} every {self['backend.period']}"
        if self["backend"] == "deepspeed":
            return f"deepspeed stage {self['backend.stage']}"
        is_hybrid = self["backend"] == "fsdp" and self["backend.shard"] not in (None, self.ranks)
        return f"fsdp in groups of {self['backend.shard']}" if is_hybrid else self.name_of("backend")

    @property
    def backend_as_predicted(self) -> str:
        return f"{self.backend} +hosts" if self.further_hosts else self.backend

    @property
    def backend_and_release(self) -> str:
        is_usual = self["backend.release"] == BackendConfig.release
        return self.name_of("backend") if is_usual else f"{self['backend']} {self['backend.release']}"

    @property
    def study(self) -> str:
        return str(self["experiment.name"] or "")

    @property
    def task(self) -> str:
        model = self.name_of("model")
        return (
            model if self["model"] == "payload" or self["script"] else f"{model} on {self.name_of('dataset')}"
        )

    @property
    def origin(self) -> str:
        """Return where its speed comes from, such as "local" or "emulated, paced"."""
        paced = ", paced" if self["paced"] else ""
        shared = ", shared GPU" if self.record.environment.get("shared_gpus") else ""
        simulated = ", simulated GPUs" if self.record.environment.get("device") == "simulated" else ""
        return self.record.origin + paced + shared + simulated

    @cached_property
    def command(self) -> str:
        return command_for(self.fields, self.record.environment["launcher"], self.config.ranks_per_node)

    @cached_property
    def overrides(self) -> list[str]:
        """Return the overrides of its command, without any script."""
        words = overrides_for(self.fields)
        return words[: words.index("--")] if self["script"] else words

    def command_with(self, *overrides: str, without: Sequence[str] = ()) -> str:
        """Return its command with other overrides, and without some keys. A group stands for all its keys."""
        gone = {*without, *(override.partition("=")[0] for override in overrides)}
        keys = {word: word.partition("=")[0] for word in self.overrides}
        kept = [word for word, key in keys.items() if gone.isdisjoint([key, key.partition(".")[0]])]
        flag = ["-m"] if any("," in override for override in overrides) else []
        script = ["--", *self["script"]] if self["script"] else []
        launcher = self.command.partition(" -m bench ")[0]
        return f"{launcher} -m bench {shlex.join([*flag, *kept, *overrides, *script])}"

    @property
    def ranks(self) -> int:
        return self.record.world_size

    @cached_property
    def samples_per_step(self) -> int:
        """Return the samples of all ranks in a usual step. No key gives a script's, so its steps must."""
        record = self.record
        if not self["script"]:
            return self.config.samples_per_step
        if record.step_seconds and record.samples_per_second:  # both are of the median step
            return round(record.step_seconds * record.samples_per_second)
        try:
            return int(self.steps["samples"].median()) if record.steps else 0
        except records.READ_ERRORS:
            return 0

    @property
    def reference(self) -> tuple[int, ...] | None:
        """Return the groups of ranks in which its reference adds, or None if its sums are exact."""
        if self["reduction"] == "exact":
            return None
        reduction = "unordered" if self.record.predates_order else self["reduction"]
        return reference_order(self.config.ranks_per_node, reduction)

    @property
    def nodes(self) -> int:
        return len(self.config.ranks_per_node)

    @property
    def hosts(self) -> int:
        """Count the nodes and the hosts that only serve. Nodes on loopback are one host."""
        if self.record.origin == "local":
            return 1
        facts = self.record.environment
        return len({*range(len(facts["ranks_per_node"])), *facts["server_hosts"]})

    @property
    def further_hosts(self) -> int:
        """Count the hosts that only serve. They cost money, and yet do not count in the efficiency."""
        return max(0, self.hosts - self.nodes)

    @property
    def link_rate(self) -> float | None:
        """Return the bits a second of its emulated links, or None if it had none or they differed."""
        rates = {link.bits_per_second for link in self.record.links}
        return rates.pop() if len(rates) == 1 else None

    @property
    def bits_a_sample(self) -> str | None:
        """Return the links' rate over the pace. Halving both is the same work, with more time for the CPU."""
        if not (self["paced_speed"] and self.link_rate) or self["link_delay"]:
            return None
        return f"{self.link_rate / self['paced_speed']:.6g}"

    @property
    def has_injected_mistake(self) -> bool:
        """Return whether it has a fault, or a sampler that is wrong on purpose and was not expected to be."""
        return self["fault"] != "none" or not (self["sampler"] in ("seeded", "distributed") or self["expect"])

    @property
    def is_lossy(self) -> bool:
        """Return whether its backend changes the gradient or the weights by design, whatever its verdict."""
        is_declared = self.backend_kind in _LOSSY or self["backend.compression"] != "none"
        return is_declared or self.may_drift or self.record.verdict == Verdict.APPROXIMATE

    @property
    def backend_kind(self) -> str:
        return records.backend_kind(self.record.config.get("backend", {}))  # a check has none

    @property
    def may_drift(self) -> bool:
        """Return whether its backend may exchange only now and then, so that the median step does not."""
        return records.may_drift(self.record.config.get("backend", {}))

    @property
    def has_curve(self) -> bool:
        if self["script"]:  # it really computes, even if it is paced, but its loss may not have been seen
            return self.record.loss is not None or self.record.status == Status.DIVERGED
        return bool(self.record.steps) and not self["paced"] and self["model"] != "payload"

    def first_reading_at(self, accuracy: float) -> Reading | None:
        return next((r for r in self.record.readings if r.test_accuracy >= accuracy), None)

    @cached_property
    def speed(self) -> float | None:
        """Return its samples over time. Every ranking, ratio and efficiency is made from this figure."""
        record = self.record
        stored = record.sustained_samples_per_second
        # An early record stored no such speed, or one that missed the rare exchanges of a user's backend.
        is_own = records.is_own_backend(record.config["backend"])
        is_outdated = record.disturbance is None and (stored is None or is_own)
        timed = self.timed_steps() if is_outdated and record.samples_per_second else None
        return stored if timed is None else speed.samples_over_time(record, self.steps, timed)

    def figure(self, field: str) -> Any:
        """Return a field of the record. If the median step may lack the exchange, the mean stands in."""
        if self.may_drift and field == "samples_per_second":
            return self.speed
        if self.may_drift and field == "step_seconds":
            samples = (self.record.step_seconds or 0) * (self.record.samples_per_second or 0)
            return self.speed and samples / self.speed
        return getattr(self.record, field)

    @cached_property
    def is_disturbed(self) -> bool:
        """Return whether other programs had its cores for too much of the time."""
        share = self.record.disturbance
        # An early record is judged by its steps, which tell nothing if the run crowded the cores itself.
        if share is None and self.record.step_seconds and not self.record.environment["crowded"]:
            timed = self.timed_steps()
            share = None if timed is None else speed.disturbance(self.record, timed, None)
        return (share or 0) >= speed.LEAST_DISTURBANCE

    def timed_steps(self) -> pd.DataFrame | None:
        """Return None if there are none or they cannot be read, which whoever shows the steps reports."""
        first = self.record.resumed[-1].step if self.record.resumed else 0
        try:
            timed = speed.timed_steps(self.steps, first, self["adaptive_batch"])
        except records.READ_ERRORS:
            return None
        return timed if len(timed) else None

    @cached_property
    def mean_phases(self) -> dict[str, float]:
        """Return each phase's mean seconds in a timed step, or its median if the steps cannot be read."""
        timed = self.timed_steps()
        if timed is None or not set(PHASES) <= set(timed.columns):
            return {name: self.record.phases[name]["p50"] for name in PHASES}
        if not self.may_drift:
            return {name: float(timed[name].mean()) for name in PHASES}
        steps = self.steps
        means = {name: speed.lasting_mean(self.record, steps, timed, name) for name in PHASES}
        return {name: float(timed[name].mean()) if mean is None else mean for name, mean in means.items()}

    def data_share_of(self, rank: int) -> float:
        """Return the share of `data` in a rank's own work, over the steps in which it was the slowest."""
        timed = self.timed_steps()
        return 0.0 if timed is None else speed.data_share(timed, rank)

    @cached_property
    def memory(self) -> dict[str, float | None]:
        """Return, in bytes, the most that any rank has of each kind of memory, and what all send a step."""
        record = self.record
        found: dict[str, float | None] = dict.fromkeys(MEMORY_FIGURES)
        if record.memory and record.memory_needed:
            found |= {kind: max(getattr(rank, kind) for rank in record.memory) for kind in HELD}
            found["held"] = max(sum(getattr(rank, kind) for kind in HELD) for rank in record.memory)
            found["needed"] = sum(getattr(record.memory_needed, kind) for kind in HELD)
            found["peak"] = max((rank.peak for rank in record.memory if rank.peak is not None), default=None)
        if record.basis and record.basis.bytes_sent is not None:
            found |= {"sent": record.basis.bytes_sent, "to send": record.basis.bytes_needed}
        return found

    @cached_property
    def fields(self) -> Fields:
        """Return the config by dotted key, without the keys that cannot change the result or the speed."""
        every = identity_fields(self.record.config)
        return {key: value for key, value in every.items() if key not in _LAUNCH_ONLY}

    @cached_property
    def inputs(self) -> Fields:
        """Return what the config only names, such as the hashes of the data and of the user's code."""
        facts = self.record.environment
        found = {"dataset.sha256": facts["data"]["sha256"]}
        found |= {f"{key}.sha256": digest for key, digest in facts.get("code", {}).items()}
        build = facts.get("byteps") or facts.get("horovod")
        found |= {"backend.settings": facts["settings"], "backend.build": build}
        found |= {"nodes.machines": facts.get("machines", 1), "device.used": facts.get("device", "cpu")}
        timeline = self.folder / records.TIMELINE
        if self["paced"] and not self["paced_speed"] and timeline.exists():
            found["paced.timeline"] = hashlib.sha256(timeline.read_bytes()).hexdigest()
        return found

    @cached_property
    def machine(self) -> Fields:
        facts = self.record.environment
        return {key: facts.get(key) for key in MACHINE} | {"GiB": round(facts["memory_bytes"] / 2**30)}

    def key_without(self, *keys: str) -> str:
        """Return a key that runs share if their fields, inputs and machines differ only in these keys.

        A group, such as `backend`, stands for all its keys.
        """
        return ", ".join(text for key, group, text in self._identity if key not in keys and group not in keys)

    def key_with(self, *keys: str) -> str:
        """Return a key that runs share if they agree in these keys, or groups of keys."""
        return ", ".join(text for key, group, text in self._identity if key in keys or group in keys)

    @cached_property
    def _identity(self) -> list[tuple[str, str, str]]:
        every = (*non_default(self.fields).items(), *self.inputs.items(), *self.machine.items())
        return [(key, key.partition(".")[0], f"{key}={_canonical(value)!r}") for key, value in every]


@dataclass(frozen=True)
class Repeats:
    """The independent launches of one config, in the order of their rounds."""

    runs: Sequence[Run]
    failures: int = 0  # further launches of the config that were different, failed or diverged

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def timed(self) -> list[Run]:
        return [run for run in self.runs if run.figure("step_seconds")]

    @cached_property
    def speeds(self) -> list[float]:
        return [run.speed for run in self.runs if run.speed]

    @property
    def speed(self) -> float:
        return median(self.speeds)

    def values(self, field: str) -> list[float]:
        """Return a field of the record, from each launch that has it."""
        every = (run.figure(field) for run in self.runs)
        return [value for value in every if value is not None]

    def median(self, field: str) -> float:
        return median(self.values(field))

    @cached_property
    def phases(self) -> dict[str, float]:
        """Return the median over the launches of each phase's median seconds, or nothing if untimed.

        The median step of a backend that exchanges rarely has no exchange, so that one gets the means.
        """
        if not self.timed or self.first.may_drift:
            return self.mean_phases
        return {name: median(run.record.phases[name]["p50"] for run in self.timed) for name in PHASES}

    @cached_property
    def mean_phases(self) -> dict[str, float]:
        """Return the same of each phase's mean seconds, which count what happens only now and then."""
        if not self.timed:
            return {}
        return {name: median(run.mean_phases[name] for run in self.timed) for name in PHASES}

    @cached_property
    def verdict(self) -> str:
        """Return the launches' verdicts, joined by slashes where they differ."""
        return "/".join(dict.fromkeys(verdict_or_status(run.record) for run in self.runs))

    @property
    def is_lossy(self) -> bool:
        return any(run.is_lossy for run in self.runs)

    @property
    def is_disturbed(self) -> bool:
        return any(run.is_disturbed for run in self.runs)

    @property
    def fell_short(self) -> bool:
        """Return whether the emulation fell short in most launches, and so in their median."""
        return 2 * sum(run.record.emulation_fell_short for run in self.runs) >= len(self.runs)

    @cached_property
    def caveat(self) -> str:
        """Return why its speed may not be set against another's, or "" if it may."""
        facts = self.first.record.environment
        reasons = {
            "different": any(run.record.is_different for run in self.runs),
            f"{plural(self.failures, 'other launch')} went wrong": self.failures,
            "it was interrupted": any(run.record.status == Status.INTERRUPTED for run in self.runs),
            "it has not ended": any(run.record.status == Status.RUNNING for run in self.runs),
            "it went wrong": any(run.record.went_wrong for run in self.runs),
            "more ranks than cores": facts["crowded"],
            "simulated GPUs": facts.get("device") == "simulated",
            "ranks share a GPU": facts.get("shared_gpus"),
            "no reduction in the node": facts["sends_for_each_rank"],
            DISTURBED: self.is_disturbed,
            "the emulation fell short": self.fell_short,
            "not timed": len(self.speeds) < len(self.runs),
        }
        return next((reason for reason, applies in reasons.items() if applies), "")


def verdict_or_status(record: Record) -> str:
    """Return the verdict, or the status in brackets if it did not end well and found nothing."""
    return str(record.verdict) if record.status == Status.OK or record.is_different else f"({record.status})"


def doubts_in(verdicts: str) -> list[str]:
    """Return each verdict or status that is no pass, of several that are joined as in `Repeats.verdict`."""
    passes = (Verdict.IDENTICAL, Verdict.EQUIVALENT, Verdict.CONSISTENT, Verdict.APPROXIMATE)
    return list(dict.fromkeys(one.strip("()") for one in verdicts.split("/") if one not in passes))


def group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Group the items with equal keys, in the order in which they first appear."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def by_config(runs: Sequence[Run]) -> list[Repeats]:
    return [Repeats(group) for group in group_by(runs, Run.key_without)]


def conflicts(runs: Sequence[Run]) -> list[list[Run]]:
    """Return the groups of runs that are each identical to one reference, and yet end in other weights."""

    def key(run: Run) -> Hashable:
        return run.config.samples_per_step, run.reference, run.key_without(*_SAME_BITS)

    candidates = (r for r in runs if r.record.verdict == Verdict.IDENTICAL and not r["adaptive_batch"])
    return [group for group in group_by(candidates, key) if len({r.record.weights_sha256 for r in group}) > 1]


def varying_keys(configs: Sequence[Fields], *ignored: str) -> list[str]:
    """Return the keys whose values are not the same in all the configs."""
    keys = dict.fromkeys(key for config in configs for key in config if key not in ignored)
    return [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]


def varied_overrides(variants: Sequence[Repeats], *ignored: str) -> list[Fields]:
    """Return, for each variant of a sweep, the overrides that are not the same for all of them."""
    given: list[Fields] = [{} for _ in variants]
    for overrides, variant in zip(given, variants, strict=True):
        for key, _, text in (override.partition("=") for override in variant.first.varied):
            # A value stays as it was typed, but is a number if that does not respell it.
            value = _canonical(variant.first.fields.get(key))
            overrides[key] = value if isinstance(value, int | float) and str(value) == text else text
    keys = varying_keys(given, *ignored)
    return [{key: overrides.get(key) for key in keys} for overrides in given]


def _canonical(value: object) -> object:
    """Undo what an editor may have done to a record: sorted its keys, or written 1 for 1.0."""
    if isinstance(value, dict):
        return {key: _canonical(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return list(map(_canonical, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
