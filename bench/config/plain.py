"""The settings of a command that has keys of its own, and no Hydra groups."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bench.config.counts import in_digits
from bench.config.overrides import parse, unknown_key, unquoted, wrong_type
from bench.config.schema import key_types
from bench.config.validate import validate_keys

T = TypeVar("T")


def parse_settings(schema: type[T], arguments: Sequence[str], command: str) -> tuple[T, list[Path]]:
    """The settings, and the other arguments as paths. A `str` is taken letter for letter."""
    types, node = dict(key_types(schema)), OmegaConf.structured(schema)
    OmegaConf.set_readonly(node, False)
    values: dict[str, Any] = {}
    paths = []
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not (equals and name in types):
            if equals and "/" not in name and not Path(argument).expanduser().exists():
                raise unknown_key(argument, list(types), f"python -m bench {command}")
            paths.append(Path(argument).expanduser())
        elif types[name] is str:
            values[name] = unquoted(text) or getattr(schema, name)
        else:
            try:
                node[name] = parse(f"{name}={in_digits(text) if types[name] is int else text}").value()
                values |= OmegaConf.to_object(OmegaConf.masked_copy(node, name))  # type: ignore[arg-type]
            except (HydraException, OmegaConfBaseException) as error:
                raise wrong_type(schema, name, text, error) from error
    validate_keys(settings := schema(**values))
    return settings, paths
