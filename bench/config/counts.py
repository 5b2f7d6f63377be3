"""Whole numbers written as 1e4, which Hydra and YAML read as floats."""

import re
from decimal import Decimal
from typing import Any

from bench.config.fields import TYPES

_COUNTS = {
    *(name for name, kind in TYPES.items() if kind is int),
    *("nodes", "nproc_per_node", "dataset.shape", "link_changes.step", "link_changes.host"),
    *("pace_changes.step", "pace_changes.rank", "decisions.step", "decisions.global_batch"),
}
_FLOAT = r"\d{1,20}(?:(?:\.\d{1,20})?[eE][-+]?\d\d?|\.\d{1,20})"


def in_digits(text: str) -> str:
    """10000 for 1e4. What is not a whole number stays as it is."""
    is_whole = re.fullmatch(_FLOAT, text) and Decimal(text) == int(Decimal(text))
    return str(int(Decimal(text))) if is_whole else text


def value_in_digits(key: str, value: str) -> str:
    """Of an override, which may be a list, a sweep or a list of changes."""

    def change(match: re.Match[str]) -> str:
        name = f"{key}.{match['field']}" if match["field"] else key
        return (match["before"] or "") + in_digits(match["number"]) if name in _COUNTS else match[0]

    return re.sub(rf"(?P<before>(?P<field>\w+) *: *)?(?<![\w.])(?P<number>{_FLOAT})(?![\w.])", change, value)


def counts_as_ints(key: str, value: Any) -> Any:
    """Of what a YAML file has under the dotted `key`."""
    if isinstance(value, dict):
        return {name: counts_as_ints(f"{key}.{name}".lstrip("."), item) for name, item in value.items()}
    if isinstance(value, list):
        return [counts_as_ints(key, item) for item in value]
    return int(value) if key in _COUNTS and isinstance(value, float) and value.is_integer() else value
