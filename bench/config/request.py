"""What a command line asks for."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Self

from bench.config.compose import Variant, key_of, owner_of, single, study_variants, sweep
from bench.config.fields import to_fields
from bench.config.layout import Allocation, resolve_layout
from bench.config.schema import Config
from bench.config.secrets import refuse_masks, refuse_twins
from bench.errors import BadInput, listed
from bench.records.privacy import hide_arguments

_KEYS_OF_CHECKS = ("experiment", "size", "device", "timeout", "out", "resume", "dry_run")


class Kind(StrEnum):
    RUN = "run"
    SWEEP = "sweep"
    STUDY = "study"
    CHECKS = "checks"  # a study whose lines are the arguments of `check`


@dataclass(frozen=True)
class Request:
    kind: Kind
    variants: Sequence[Variant]
    given: frozenset[str] = frozenset()  # the keys that were typed

    @classmethod
    def of(cls, overrides: Sequence[str], multirun: bool, config_dir: Path | None) -> Self:
        variants = sweep(overrides, config_dir) if multirun else [single(overrides, config_dir)]
        hide_arguments([to_fields(variant.config) for variant in variants])
        refuse_twins([variant.config for variant in variants])
        config, given = variants[0].config, frozenset(owner_of(key_of(o)) for o in overrides)
        if any(getattr(v.config.experiment, v.config.size) for v in variants):
            if len({(v.config.experiment.name, v.config.size) for v in variants}) > 1:
                raise BadInput("An experiment is a sweep of its own. Give one experiment and size at a time.")
            if config.experiment.name == "scripts":
                return cls(Kind.CHECKS, _check_variants(config, given), given)
            return cls(Kind.STUDY, study_variants(config, overrides, config_dir), given)
        return cls(Kind.SWEEP if multirun or config.repeats > 1 else Kind.RUN, variants, given)

    @property
    def config(self) -> Config:
        """The first, for the keys that all share."""
        return self.variants[0].config

    def resolved(self, allocation: Allocation | None = None) -> Self:
        variants = [replace(v, config=resolve_layout(v.config, allocation)) for v in self.variants]
        for variant in variants:
            refuse_masks(variant.config)
        if self.kind == Kind.STUDY:  # two of its lines may come to the same
            firsts: dict[str, Variant] = {}
            for variant in variants:
                firsts.setdefault(repr(variant.config), variant)
            variants = list(firsts.values())
        return replace(self, variants=variants)


def _check_variants(config: Config, given: frozenset[str]) -> list[Variant]:
    if others := given.difference(_KEYS_OF_CHECKS):
        raise BadInput(
            f"experiment=scripts takes only {listed(_KEYS_OF_CHECKS[1:])}. Leave {min(others)} out."
        )
    lines = getattr(config.experiment, config.size)
    if line := next((line for line in lines if "--" not in line.split()), None):
        raise BadInput(
            f"The experiment's line {line!r} names no script. Write it as: ranks=2 -- token_mean.py"
        )
    return [Variant(config, tuple(shlex.split(line))) for line in lines]
