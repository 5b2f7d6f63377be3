"""A record has a mask where its config had a secret, so whoever runs it again must give the value again."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from bench.config.fields import INCIDENTAL, flat, to_fields, with_overrides
from bench.config.schema import Config
from bench.errors import BadInput, listed
from bench.records.credentials import MASK
from bench.records.privacy import without_secrets

# A mask in one of these does no harm, since nothing is read from them.
_ONLY_NAMES = {"label", "out", "resume", "replay"}


def with_secrets(stored: Config, typed: Sequence[Config]) -> tuple[Config, set[str]]:
    """Fill the stored config's masks with what the user has typed in their places.

    Also returns the keys that were typed for that alone, and so are not meant to replace a whole dict.
    """
    fields, values, used = flat(to_fields(stored)), {}, set()
    for key in (key for key, value in fields.items() if any(_masked_keys(key, value))):
        values[key] = fields[key]
        offers = [flat(to_fields(config))[key] for config in typed]
        # In a sweep each run may have a secret of its own, so the value that looks like this one comes first.
        for offer in sorted(offers, key=lambda offer: without_secrets(offer) != fields[key]):
            values[key] = _filled(values[key], offer)
            if key not in INCIDENTAL and offer is not None and _is_part_of(offer, values[key]):
                used.add(key)
    return with_overrides(stored, values), used


def refuse_masks(config: Config) -> None:
    """Nothing may train with the mask in the place of its secret."""
    if keys := [name for key, value in flat(to_fields(config)).items() for name in _masked_keys(key, value)]:
        raise BadInput(
            f"{listed(keys)} held a secret, which records keep only as {MASK}. Give the whole value again, "
            f"as it was but for the secret: add {' '.join(f'{key}=VALUE' for key in keys)}"
        )


def refuse_twins(configs: Sequence[Config]) -> None:
    """Runs that differ only in a secret would have one config on record, and be averaged as its launches."""
    seen: dict[str, Config] = {}
    for config in configs:
        masked = without_secrets(to_fields(config))
        if (other := seen.setdefault(repr(masked), config)) != config:
            ours, theirs = flat(to_fields(config)), flat(to_fields(other))
            key = next(key for key in ours if ours[key] != theirs[key])
            raise BadInput(
                f"This sweep varies only a secret in {key}, so its records could not be told apart. If it is "
                "no secret, give the argument another name."
            )


def _masked_keys(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _masked_keys(f"{key}.{name}", item)
    elif MASK in str(value) and key not in _ONLY_NAMES:
        yield key


def _filled(stored: Any, typed: Any) -> Any:
    """The typed value is taken only if it agrees with what the record kept around the mask."""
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
