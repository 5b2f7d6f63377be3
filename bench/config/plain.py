"""KEY=VALUE arguments for the commands that train nothing, and so need no Hydra groups."""

import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from bench.config.counts import in_digits
from bench.config.schema import keys
from bench.config.validate import validate_keys
from bench.errors import BadInput

T = TypeVar("T")


def parsed(schema: type[T], arguments: Sequence[str], command: str) -> tuple[T, list[Path]]:
    """The settings, and the other arguments as paths."""
    types = {name: (*typing.get_args(kind), kind)[0] for name, kind in typing.get_type_hints(schema).items()}
    values: dict[str, Any] = {}
    paths = []
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if equals and name in types:
            try:
                values[name] = types[name](in_digits(text) if types[name] is int else text)
            except ValueError:
                kind = "whole number" if types[name] is int else "number"
                raise BadInput(f"{argument} is not a {kind}. Use one.") from None
        elif equals and not Path(argument).expanduser().exists() and "/" not in name:
            known = ", ".join(name for name, _, _ in keys(schema()))
            raise BadInput(f"{argument}: {command} has no key '{name}'. Use one of: {known}.")
        else:
            paths.append(Path(argument).expanduser())
    validate_keys(settings := schema(**values))
    return settings, paths
