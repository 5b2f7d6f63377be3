"""KEY=VALUE in Hydra's grammar, and what is said when it is wrong. Every command shares this."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from bench.config.hints import keys_like
from bench.config.schema import key_types, keys
from bench.errors import BadInput, as_typed, did_you_mean

parse = OverridesParser.create().parse_override
_KINDS = {list: "a list", bool: "true or false", int: "a whole number", float: "a number"}


@contextmanager
def reading(override: str) -> Iterator[None]:
    try:
        yield
    except (HydraException, ValueError) as error:
        raise BadInput(
            f"Cannot read {override}: {_first_line(error)}. "
            "Write a value, a list such as [4,3], or a sweep such as 1,2,4 or range(1,5)."
        ) from error


def unquoted(text: str) -> str | None:
    """The value of a key that is taken letter for letter."""
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"" and text[0] not in text[1:-1]:
        return text[1:-1]
    return None if text in ("", "null") else text


def unknown_key(override: str, known: Sequence[str], command: str) -> BadInput:
    name = override.lstrip("+").partition("=")[0]
    guess = did_you_mean(keys_like(name, known))
    return BadInput(f"{override}: there is no key '{name}'.{guess} {command} --help lists the keys.")


def wrong_type(schema: type, name: str, value: str, error: BaseException) -> BadInput:
    choices = next(rules.choices for key, rules, _ in keys(schema()) if key == name)
    kind = (
        f"one of: {', '.join(map(as_typed, choices))}"
        if choices
        else _KINDS.get(dict(key_types(schema))[name], "a name")
    )
    return BadInput(f"{name}={value}: {_first_line(error)}. Use {kind}.")


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
