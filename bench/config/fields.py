"""A config as plain data, which is how records keep it and how hosts and reports compare it.

The data has two shapes. `to_fields` gives the nested one that is stored, with a dict for each group. `flat`
turns that into one dict by dotted key, such as `optimizer.momentum`, with a group's option as `GROUP.name`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec

from bench.config.links import canonical
from bench.config.schema import GROUPS, Config, key_types, keys
from bench.errors import BadInput

Fields = dict[str, Any]
INCIDENTAL = frozenset(name for name, rules, _ in keys(Config()) if rules.incidental)
TEXT = frozenset(name for name, rules, _ in keys(Config()) if rules.text)
TYPES = dict(key_types(Config))
_SECTIONS = {group: type(getattr(Config(), group)) for group in GROUPS}
_WITH_UNITS = ("link", "link_delay", "link_changes")


def to_fields(config: Config) -> Fields:
    """Return the nested fields that a record keeps. Of the experiment, that is only its name."""
    return dataclasses.asdict(config) | {"experiment": config.experiment.name}


def from_fields(fields: Fields) -> Config:
    """Rebuild a config from nested fields. Keys that an earlier version did not have take their defaults."""
    sections = {group: _SECTIONS[group](**section) for group, section in _sections(fields).items()}
    return Config(**fields | sections)


def _sections(fields: Fields) -> dict[str, Fields]:
    """Return each group's dict, also for a group that is stored as its name alone."""
    found = {group: fields[group] for group in GROUPS if group in fields}
    return {group: value if isinstance(value, dict) else {"name": value} for group, value in found.items()}


def flat(fields: Fields) -> Fields:
    """Return nested fields by dotted key."""
    sections = _sections(fields).items()
    found = {f"{group}.{key}": value for group, section in sections for key, value in section.items()}
    return found | {name: value for name, value in fields.items() if name not in GROUPS}


def dotted(config: Config) -> Fields:
    """Return a config's values by dotted key."""
    return flat(to_fields(config))


DEFAULTS = dotted(Config())


def with_overrides(config: Config, values: Mapping[str, Any]) -> Config:
    """Return a copy of the config with these values, which are given by dotted key."""
    updates: Fields = {}
    for name, value in values.items():
        group, _, key = name.rpartition(".")
        if group:
            value = dataclasses.replace(updates.get(group, getattr(config, group)), **{key: value})
        updates[group or key] = value
    return dataclasses.replace(config, **updates)


def with_defaults(fields: Fields) -> Fields:
    """Return stored fields by dotted key, with every key present, and rates and delays in one spelling."""
    found = DEFAULTS | flat(fields)
    return found | {name: canonical(name, found[name]) for name in _WITH_UNITS if found[name] is not None}


def identity_fields(fields: Fields) -> Fields:
    """Return the dotted keys that decide what is computed, and how. Runs that agree in them are one work."""
    return {name: value for name, value in with_defaults(fields).items() if name not in INCIDENTAL}


def non_default(fields: Fields) -> Fields:
    """Return those dotted keys whose values are not the schema's defaults."""
    return {name: value for name, value in fields.items() if value != DEFAULTS.get(name)}


def differences(left: Fields, right: Fields) -> dict[str, tuple[Any, Any]]:
    """Return both values wherever two results of `identity_fields` differ, by the key that a user types."""
    different = [name for name in left if left[name] != right[name]]
    return {name.removesuffix(".name"): (left[name], right[name]) for name in different}


def validate_types(fields: Fields) -> None:
    """Check the types in a stored config, which may have been edited. Its version had ranges of its own."""
    for name in ("backend", "model", "dataset", "steps", "seed"):
        if name not in fields:
            raise ValueError(f"its config has no {name}")
    unknown = flat(fields).keys() - TYPES.keys()
    if unknown:
        raise BadInput(f"It has the key {min(unknown)}, perhaps from a newer Lockstep. Upgrade to read it.")
    msgspec.convert(fields | _sections(fields), Config)
