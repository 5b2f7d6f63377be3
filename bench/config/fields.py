"""A config as plain fields, which is how records keep it and hosts compare it."""

import dataclasses
from collections.abc import Iterator, Mapping
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from bench.config.schema import GROUPS, Config, keys
from bench.config.units import canonical
from bench.errors import BadInput

Fields = dict[str, Any]
INCIDENTAL = frozenset(name for name, rules, _ in keys(Config()) if rules.incidental)
TEXT = frozenset(name for name, rules, _ in keys(Config()) if rules.text)
_WITH_UNITS = ("link", "link_delay", "link_changes")


def to_fields(config: Config) -> Fields:
    return dataclasses.asdict(config) | {"experiment": config.experiment.name}


def from_fields(fields: Fields) -> Config:
    """Keys that an earlier version did not have take their defaults."""
    return changed(Config(), flat(fields))


def flat(fields: Fields) -> Fields:
    """By dotted key, with each group's option under `group.name`."""
    found: Fields = {}
    for name, value in fields.items():
        if name in GROUPS:
            section = value if isinstance(value, dict) else {"name": value}
            found |= {f"{name}.{key}": item for key, item in section.items()}
        else:
            found[name] = value
    return found


def changed(config: Config, values: Mapping[str, Any]) -> Config:
    """`values` are by dotted key."""
    own: Fields = {}
    sections: dict[str, Fields] = {}
    for name, value in values.items():
        head, _, rest = name.partition(".")
        (sections.setdefault(head, {}) if rest else own)[rest or head] = value
    for head, section in sections.items():
        own[head] = dataclasses.replace(own.get(head, getattr(config, head)), **section)
    return dataclasses.replace(config, **own)


def with_defaults(fields: Fields) -> Fields:
    found = _DEFAULTS | flat(fields)
    return found | {name: canonical(name, found[name]) for name in _WITH_UNITS if found[name] is not None}


def work_of(fields: Fields) -> Fields:
    """The dotted keys that decide what is computed, and how."""
    return {name: value for name, value in with_defaults(fields).items() if name not in INCIDENTAL}


def refuse_odd_values(fields: Fields) -> None:
    """Of a record, which may have been edited. Only types, since its version may have had other ranges."""
    if missing := [name for name in ("backend", "model", "dataset", "steps", "seed") if name not in fields]:
        raise ValueError(f"its config has no {missing[0]}")
    for name, value in flat(fields).items():
        if name not in TYPES:
            raise BadInput(f"It has the key {name}, perhaps from a newer Lockstep. Upgrade to read it.")
        if not isinstance(value, TYPES[name]):
            raise ValueError(f"{name} is {value!r}")


def _types(section: type, prefix: str = "") -> Iterator[tuple[str, tuple[type, ...]]]:
    for name, hint in get_type_hints(section).items():
        if name in GROUPS and not prefix:
            yield from _types(hint, f"{name}.")
            continue
        kinds = [
            get_origin(own) or own for own in (get_args(hint) if isinstance(hint, UnionType) else [hint])
        ]
        yield prefix + name, (object,) if Any in kinds else (*kinds, *[int] * (float in kinds))


def unusual(work: Fields) -> Fields:
    """Without the keys that have the schema's default."""
    return {name: value for name, value in work.items() if value != _DEFAULTS.get(name)}


def differences(left: Fields, right: Fields) -> dict[str, tuple[Any, Any]]:
    """Between two results of `work_of`, by the key that a user would type."""
    return {
        name.removesuffix(".name"): (value, right[name])
        for name, value in left.items()
        if value != right[name]
    }


_DEFAULTS = flat(to_fields(Config()))
TYPES = dict(_types(Config))
