"""Config keys that were released under another name.

When a key moves or is renamed, one line here keeps its old name working: on the command line, in users'
YAML files, in `bench.run`, in the columns of `bench.load`, and in stored records and sweeps.
"""

import re
from typing import Any

# From the released dotted key to the present one, such as {"clip": "optimizer.max_norm"}.
ALIASES: dict[str, str] = {}


def current_key(key: str) -> str:
    """Also of a key below one that has moved, such as `model.args.width`."""
    for old, new in ALIASES.items():
        if key == old or key.startswith(f"{old}."):
            return new + key.removeprefix(old)
    return key


def with_current_references(text: str) -> str:
    """Of interpolations, such as `${clip}`."""
    return re.sub(r"(?<=\$\{)[\w.]+(?=\})", lambda found: current_key(found[0]), text)


def apply_earlier_defaults(config: dict[str, Any]) -> None:
    """Give a stored config, or a part of one, what its run had in place of keys that came later."""
    loss, dataset = config.get("loss"), config.get("dataset")
    # Our data under our loss has no ignored label, so there `auto` is the same.
    if isinstance(loss, dict) and (loss.get("factory") or not dataset or dataset.get("factory")):
        loss.setdefault("weighting", "samples")


def apply_aliases(config: dict[str, Any]) -> None:
    """Move the values of a nested config, or of a part of one, to their present keys."""
    moved = {}
    for old, new in ALIASES.items():
        group, _, name = old.rpartition(".")
        section = config.get(group) if group else config
        if isinstance(section, dict) and name in section:
            moved[new] = section.pop(name)
    for new, value in moved.items():
        group, _, name = new.rpartition(".")
        section = config.setdefault(group, {}) if group else config
        section.setdefault(name, value)
