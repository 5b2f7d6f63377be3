"""What a command line asks for: one run, a sweep, or a study.

This is also where a config meets the masks of records/privacy.py. A record has a mask where its config had a
secret, so whoever runs it again must type that value again, and nothing may train with the mask itself.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from bench.config import hydra_keys
from bench.config.fields import INCIDENTAL, dotted, to_fields, with_overrides
from bench.config.hydra_config import (
    Variant,
    hydra_node,
    key_of,
    owner_of,
    single,
    study_variants,
    sweep,
    words_of,
)
from bench.config.schema import Config
from bench.config.script import with_script
from bench.config.target import runs_for_targets
from bench.config.validate import Allocation, resolve_layout
from bench.errors import BadInput, listed
from bench.records.credentials import MASK
from bench.records.privacy import hide_arguments, hide_words, without_secrets

_KEYS_OF_CHECKS = ("size", "device", "timeout", "out", "resume", "dry_run")
_ONLY_FOR_CASES = ("clones", "case")  # and the first also for a benchmark of such scripts
# A mask in one of these does no harm, since nothing is read from them.
_ONLY_NAMES = {"label", "out", "resume", "replay"}


class Kind(StrEnum):
    """What kind of work a request is. sweep.json stores it."""

    RUN = "run"
    SWEEP = "sweep"
    STUDY = "study"
    CHECKS = "checks"  # a study whose lines are the arguments of `check`
    CASES = "cases"  # a study whose lines name scripts in other people's repositories
    BENCHMARK = "benchmark"  # a study whose lines name parts that time something themselves
    NETWORK = "network"  # the command of that name, whose ranks are placed as for a run


# A study whose lines are no runs takes only these keys.
_KEYS_TAKEN = {
    Kind.CHECKS: _KEYS_OF_CHECKS,
    Kind.CASES: (*_ONLY_FOR_CASES, *_KEYS_OF_CHECKS),
    Kind.BENCHMARK: ("size", "repeats", "clones", "out", "resume", "dry_run"),
}


@dataclass(frozen=True)
class Request:
    """All the runs that one command asks for."""

    kind: Kind
    variants: Sequence[Variant]
    given: frozenset[str] = frozenset()  # the keys that were typed
    resumed: Path | None = None  # the folder in which the work carries on

    @classmethod
    def of(
        cls,
        overrides: Sequence[str],
        multirun: bool,
        config_dir: Path | None,
        script: Sequence[str] = (),
        config_name: str | None = None,
    ) -> Self:
        """Compose the request of a command line. From then on, its secrets are masked in all output.

        `script` has the words that followed `--`, and `config_name` is a primary config in `config_dir`.
        """
        typed = list(hydra_keys.typed_values(overrides))
        own = [override for override in overrides if not hydra_keys.is_for_hydra(override)]
        request = cls._composed(own, multirun, config_dir, script, config_name)
        if not (typed or config_dir):
            return request
        node = hydra_settings(overrides, config_dir, config_name)
        if "out" in request.given and {hydra_keys.RUN_DIR, hydra_keys.SWEEP_DIR}.intersection(typed):
            raise BadInput(f"out and {typed[0]} both name the folder. Leave one of them out.")
        if "out" in request.given or request.config.resume:
            return request
        node = hydra_keys.resolved(node, request.config)
        out = hydra_keys.folder_of(node, typed, multirun, request.kind == Kind.RUN)
        if not out:
            return request
        variants = [replace(v, config=replace(v.config, out=out)) for v in request.variants]
        return replace(request, variants=variants, given=request.given | {"out"})

    @classmethod
    def _composed(
        cls,
        overrides: Sequence[str],
        multirun: bool,
        config_dir: Path | None,
        script: Sequence[str],
        config_name: str | None,
    ) -> Self:
        """Return the request of overrides that are all Lockstep's own."""
        files = config_dir, config_name
        variants = sweep(overrides, *files) if multirun else [single(overrides, *files)]
        given = frozenset(owner_of(key_of(override)) for override in overrides)
        if script:
            hide_words(script)
            usual = single([], None).config
            kept = given - {owner_of(key_of(override)) for override in overrides if override.startswith("~")}
            variants = [replace(v, config=with_script(v.config, script, kept, usual)) for v in variants]
        configs = [variant.config for variant in variants]
        hide_arguments(list(map(to_fields, configs)))
        _refuse_sweep_over_a_secret(configs)
        first = configs[0]
        lines = getattr(first.experiment, first.size)
        kind = _kind_of_study(first.experiment.name, lines)
        strays = given.intersection(_ONLY_FOR_CASES)
        if strays and kind not in (Kind.CASES, Kind.BENCHMARK):
            raise BadInput(
                f"{min(strays)} is a key of experiment=repositories and first_try. Add one, or leave it out."
            )
        if not any(getattr(config.experiment, config.size) for config in configs):
            return cls(Kind.SWEEP if multirun or first.repeats > 1 else Kind.RUN, variants, given)
        if len({(config.experiment.name, config.size) for config in configs}) > 1:
            raise BadInput("An experiment is a sweep of its own. Give one experiment and size at a time.")
        if kind == Kind.STUDY:
            return cls(kind, study_variants(first, overrides, *files), given)
        taken = _KEYS_TAKEN[kind]
        others = given.difference(taken, ["experiment"])
        if others:
            raise BadInput(f"This experiment takes only {listed(taken)}. Leave {min(others)} out.")
        if kind == Kind.CHECKS:
            return cls(kind, [_check_variant(first, line) for line in lines], given)
        if kind == Kind.CASES:
            chosen = [config.case for config in configs if config.case]
            names = dict.fromkeys(chosen or [line.removeprefix("case=") for line in lines])
            return cls(kind, [Variant(replace(first, case=name), (name,)) for name in names], given)
        return cls(kind, [_benchmark_variant(first, line, given) for line in lines], given)

    @property
    def config(self) -> Config:
        """The first run's config, for the keys that all runs share."""
        return self.variants[0].config

    @property
    def configs(self) -> list[Config]:
        return [variant.config for variant in self.variants]

    def resolved(self, allocation: Allocation | None = None) -> Self:
        """Return the request with every run laid out and validated, and so ready to be prepared.

        A paced run with a target accuracy becomes a real training and a timing, and so a sweep.
        """
        variants = [replace(v, config=resolve_layout(v.config, allocation)) for v in self.variants]
        for variant in variants:
            refuse_masks(variant.config)
        if self.kind == Kind.STUDY:  # two of its lines may come to the same run
            firsts: dict[str, Variant] = {}
            for variant in variants:
                firsts.setdefault(repr(variant.config), variant)
            variants = list(firsts.values())
        variants = runs_for_targets(variants)
        kind = Kind.SWEEP if self.kind == Kind.RUN and len(variants) > 1 else self.kind
        return replace(self, kind=kind, variants=variants)


def hydra_settings(
    overrides: Sequence[str], config_dir: Path | None, config_name: str | None
) -> dict[str, Any]:
    """Return the keys under `hydra` that have a meaning here, as the files and the overrides set them."""
    own = [override for override in overrides if not hydra_keys.is_for_hydra(override)]
    composed = hydra_node(own, config_dir, config_name)
    if config_name:  # earlier releases passed over these keys in a group's file
        hydra_keys.refuse_in_files(composed)
    return hydra_keys.honoured_part(composed, overrides)


def _kind_of_study(name: str, lines: Sequence[str]) -> Kind:
    if name == "scripts":
        return Kind.CHECKS
    if any(line.startswith("case=") for line in lines):
        return Kind.CASES
    return Kind.BENCHMARK if any("--" in line.split() for line in lines) else Kind.STUDY


def _check_variant(config: Config, line: str) -> Variant:
    """Return the variant for a line of `experiment=scripts`, with the arguments of `check` as `varied`."""
    if "--" not in line.split():
        raise BadInput(f"The experiment's line {line!r} names no script. Write it as: ranks=2 -- train.py")
    return Variant(config, tuple(words_of(line)))


def _benchmark_variant(config: Config, line: str, given: frozenset[str]) -> Variant:
    """Return the variant for a line of a benchmark, with the part's name and arguments as `varied`."""
    match = re.fullmatch(r"(?:repeats=(?P<repeats>[1-9]\d*) )?-- (?P<part>.+)", line)
    if not match:
        raise BadInput(f"The experiment's line {line!r} names no part. Write it as: repeats=3 -- startup")
    if match["repeats"] and "repeats" not in given:
        config = replace(config, repeats=int(match["repeats"]))
    return Variant(config, tuple(match["part"].split()))


def _refuse_sweep_over_a_secret(configs: Sequence[Config]) -> None:
    """Refuse runs that differ only in a secret. On record they would be launches of one config."""
    seen: dict[str, Config] = {}
    for config in configs:
        other = seen.setdefault(repr(without_secrets(to_fields(config))), config)
        if other != config:
            key = next(key for key, value in dotted(config).items() if value != dotted(other)[key])
            raise BadInput(
                f"This sweep varies only a secret in {key}, so its records could not be told apart. If it is "
                "no secret, give the argument another name."
            )


def refuse_masks(config: Config) -> None:
    """Refuse a config that has the mask in the place of a secret, and name the keys to type again."""
    keys = [name for key, value in dotted(config).items() for name in _masked_keys(key, value)]
    if keys:
        raise BadInput(
            f"{listed(keys)} held a secret, which records keep only as {MASK}. Give the whole value again, "
            f"as it was but for the secret: add {' '.join(f'{key}=VALUE' for key in keys)}"
        )


def with_secrets(stored: Config, typed: Sequence[Config]) -> tuple[Config, set[str]]:
    """Fill the stored config's masks with what the user has typed in their places.

    Also return the keys that were typed for that alone, and so are not meant to replace a whole dict.
    """
    masked = {key: value for key, value in dotted(stored).items() if any(_masked_keys(key, value))}
    values, used = dict(masked), set()
    for key in masked:
        offers = [dotted(config)[key] for config in typed]
        # In a sweep each run may have a secret of its own, so the value that looks like this one comes first.
        for offer in sorted(offers, key=lambda offer: without_secrets(offer) != masked[key]):
            values[key] = _filled(values[key], offer)
            if key not in INCIDENTAL and offer is not None and _is_part_of(offer, values[key]):
                used.add(key)
    return with_overrides(stored, values), used


def _masked_keys(key: str, value: Any) -> Iterator[str]:
    """Yield the dotted keys, at or below `key`, whose values hold the mask."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _masked_keys(f"{key}.{name}", item)
    elif MASK in str(value) and key not in _ONLY_NAMES:
        yield key


def _filled(stored: Any, typed: Any) -> Any:
    """Replace each masked text by the typed one, if that agrees with what was kept around the mask."""
    if isinstance(stored, dict) and isinstance(typed, dict):
        return {key: _filled(item, typed.get(key)) for key, item in stored.items()}
    if isinstance(stored, list) and isinstance(typed, list) and len(stored) == len(typed):
        return list(map(_filled, stored, typed))
    if typed is None or not isinstance(stored, str) or MASK not in stored:
        return stored
    pattern = ".+".join(map(re.escape, stored.split(MASK)))
    return typed if re.fullmatch(pattern, str(typed), re.DOTALL) else stored


def _is_part_of(part: Any, whole: Any) -> bool:
    if isinstance(part, dict) and isinstance(whole, dict):
        return all(key in whole and _is_part_of(item, whole[key]) for key, item in part.items())
    return bool(part == whole)
