"""Whole numbers written as 1e4, which Hydra and YAML read as floats."""

import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal

import yaml

from bench.config.fields import TYPES

_COUNTS = {
    *(name for name, kinds in TYPES.items() if int in kinds and float not in kinds),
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


def yaml_in_digits(text: str, package: str) -> str:
    """Of a config file whose keys stand under `package`, such as `dataset.`."""
    with suppress(yaml.YAMLError, RecursionError):  # Hydra says what is wrong with it
        spans = {span for name, span in _scalars(yaml.compose(text), package) if name in _COUNTS}
        for start, end in sorted(spans, reverse=True):
            text = text[:start] + in_digits(text[start:end]) + text[end:]
    return text


def _scalars(node: yaml.Node | None, prefix: str) -> Iterator[tuple[str, tuple[int, int]]]:
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield from _scalars(value, f"{prefix}{key.value}.")
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _scalars(item, prefix)
    elif node:
        yield prefix.removesuffix("."), (node.start_mark.index, node.end_mark.index)
