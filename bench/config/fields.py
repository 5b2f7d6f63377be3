"""A config as plain fields, which is how records keep it and hosts compare it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec

from bench.config.schema import GROUPS, Config, key_types, keys
from bench.config.units import canonical
from bench.errors import BadInput

Fields = dict[str, Any]
INCIDENTAL = frozenset(name for name, rules, _ in keys(Config()) if rules.incidental)
TEXT = frozenset(name for name, rules, _ in keys(Config()) if rules.text)
TYPES = dict(key_types(Config))
_SECTIONS = {group: type(getattr(Config(), group)) for group in GROUPS}
_WITH_UNITS = ("link", "link_delay", "link_changes")


def to_fields(config: Config) -> Fields:
    return dataclasses.asdict(config) | {"experiment": config.experiment.name}


def from_fields(fields: Fields) -> Config:
    """Keys that an earlier version did not have take their defaults."""
    sections = {group: _SECTIONS[group](**section) for group, section in _sections(fields).items()}
    return Config(**fields | sections)


def _sections(fields: Fields) -> dict[str, Fields]:
    """A record keeps only the name of its experiment."""
    found = {group: fields[group] for group in GROUPS if group in fields}
    return {group: value if isinstance(value, dict) else {"name": value} for group, value in found.items()}


def flat(fields: Fields) -> Fields:
    """By dotted key, with each group's option under `group.name`."""
    sections = _sections(fields).items()
    found = {f"{group}.{key}": value for group, section in sections for key, value in section.items()}
    return found | {name: value for name, value in fields.items() if name not in _SECTIONS}


def with_overrides(config: Config, values: Mapping[str, Any]) -> Config:
    """`values` are by dotted key."""
    updates: Fields = {}
    for name, value in values.items():
        group, _, key = name.rpartition(".")
        if group:
            value = dataclasses.replace(updates.get(group, getattr(config, group)), **{key: value})
        updates[group or key] = value
    return dataclasses.replace(config, **updates)


def with_defaults(fields: Fields) -> Fields:
    found = _DEFAULTS | flat(fields)
    return found | {name: canonical(name, found[name]) for name in _WITH_UNITS if found[name] is not None}


def identity_fields(fields: Fields) -> Fields:
    """The dotted keys that decide what is computed, and how."""
    return {name: value for name, value in with_defaults(fields).items() if name not in INCIDENTAL}


def validate_types(fields: Fields) -> None:
    """Of a record, which may have been edited. Only types, since its version may have had other ranges."""
    if missing := [name for name in ("backend", "model", "dataset", "steps", "seed") if name not in fields]:
        raise ValueError(f"its config has no {missing[0]}")
    if unknown := flat(fields).keys() - TYPES.keys():
        raise BadInput(f"It has the key {min(unknown)}, perhaps from a newer Lockstep. Upgrade to read it.")
    msgspec.convert(fields | _sections(fields), Config)


def non_default(fields: Fields) -> Fields:
    """Without the keys that have the schema's default."""
    return {name: value for name, value in fields.items() if value != _DEFAULTS.get(name)}


def differences(left: Fields, right: Fields) -> dict[str, tuple[Any, Any]]:
    """Between two results of `identity_fields`, by the key that a user would type."""
    return {
        name.removesuffix(".name"): (value, right[name])
        for name, value in left.items()
        if value != right[name]
    }


_DEFAULTS = flat(to_fields(Config()))
