"""Hydra's `~key`, which takes back what a file or a study's line has set.

A config always has every key of the schema, so a deleted key returns to its default. Only a factory's
argument, and a group that may have no option, are really gone.
"""

import copy

from hydra.errors import HydraException

from bench.config import settings
from bench.config.command import defaults_for
from bench.config.fields import dotted, with_overrides
from bench.config.schema import Config
from bench.errors import BadInput, as_typed

OPTIONAL_GROUPS = ("scheduler", "experiment")


def without(config: Config, override: str) -> Config:
    """Return the config without the key of `~key`, or of `~key=value`, which must name its present value."""
    name, equals, text = override.removeprefix("~").partition("=")
    values = dotted(config)
    if name in values:
        present, change = values[name], {name: defaults_for(values)[name]}
    else:
        group, _, *parents, last = name.split(".")
        section = arguments = copy.deepcopy(values[f"{group}.args"])
        for parent in parents:
            section = section.get(parent) if isinstance(section, dict) else None
        if not (isinstance(section, dict) and last in section):
            raise BadInput(f"{override}: {group}.args has no such argument. Leave it out.")
        present, change = section.pop(last), {f"{group}.args": arguments or None}
    if equals and not _is_value(text, present):
        raise BadInput(f"{override} does not match {name}={as_typed(present)}. Write ~{name} alone.")
    return with_overrides(config, change)


def _is_value(text: str, value: object) -> bool:
    try:
        return text == value or bool(settings.parse(f"key={text}").value() == value)
    except HydraException:
        return False
