"""Keeps secrets, the home folder and the user's name out of records, since records are published.

A secret is masked where credentials.py recognises it. Its value is then also masked wherever it is echoed
with nothing to recognise it by, as in an error that says "cannot log in with" and the password.

The home folder is stored as ~, and any other folder that is named after the user as {user}. Whoever resumes
the run gets their own in those places.
"""

import getpass
import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from bench.records.credentials import MASK, is_secret, spans_in, values_of_flags

TEMPLATES = "config_templates"  # the field in which a record or a sweep keeps what `templates` gives
_USER = "{user}"
_START_OF_PATH = r"(?<![\w/.~-])"
_SHORTEST_ECHO = 4  # an echo of a shorter value cannot be told from ordinary text
_SHORTEST_ECHO_IN_A_WORD = 8  # a shorter one is masked only where it stands alone
# These fields hold one of our own words. A password that happens to be that word must not spoil the record.
_OUR_WORDS = {"status", "verdict", "cause", "excused", "origin", "kind", "launcher", "device", "transport"}
_NEVER_SECRET = {type(None), bool, float}  # most of a record, of which a report may read thousands

_given: set[str] = set()  # the secrets in this process's arguments


def hide_arguments(words: Sequence[Any]) -> None:
    """From now on, mask the secrets in this command line, or in these configs, wherever they are echoed."""
    _given.update(secrets_in(list(words)))


def hide_words(command: Sequence[str]) -> None:
    """Do likewise for the words after `--`, of which one may be a whole line for a shell."""
    hide_arguments(command)
    with suppress(ValueError):
        hide_arguments([part for word in command for part in shlex.split(word)])


def mask_secrets(text: str, also: Iterable[str] = ()) -> str:
    """Mask what looks like a secret, and the secrets of the environment, of the arguments and in `also`.

    Give it a stream in whole lines, and many at a time, since each call reads the environment.
    """
    return _masked_text(text, _echoes(also))


def without_secrets(value: Any) -> Any:
    """Mask all the text in lists and dicts. A secret that one part gives away is masked in the others too."""
    masker = _Masker(_echoes(()))
    masked = masker.mask(value)
    # Few values hold a secret, so few need a second walk for its echoes.
    return _Masker(_echoes(masker.found)).mask(value) if masker.found else masked


def secrets_in(value: Any) -> set[str]:
    """Return the secrets that text, lists and dicts give away by themselves."""
    masker = _Masker(_pattern_of(frozenset()))
    masker.mask(value)
    return masker.found


class _Masker:
    """One walk through nested lists and dicts, which masks secrets and `echoes`, and notes the secrets."""

    def __init__(self, echoes: re.Pattern[str]) -> None:
        self._echoes = echoes
        self.found: set[str] = set()

    def mask(self, value: Any, name: str = "") -> Any:
        """Return a masked copy of a value that stands under the key `name`."""
        if isinstance(value, dict):
            return {k: v if type(v) in _NEVER_SECRET else self.mask(v, str(k)) for k, v in value.items()}
        if isinstance(value, list | tuple):
            offsets = dict(values_of_flags(value))
            return [
                self._mask_from(offsets[index], item) if index in offsets else self.mask(item, name)
                for index, item in enumerate(value)
            ]
        if type(value) in (str, int) and is_secret(name, str(value)):
            return self._mask_from(0, str(value))
        if not isinstance(value, str) or (name in _OUR_WORDS and re.fullmatch("[a-z_]+", value)):
            return value
        return self._mask_within(value)

    def _mask_from(self, offset: int, word: str) -> str:
        self.found.add(word[offset:])
        return self._mask_within(word[:offset]) + MASK

    def _mask_within(self, text: str) -> str:
        spans = spans_in(text)
        self.found.update(text[start:end] for start, end in spans)
        if text.startswith("-"):  # it may be several arguments in one, as twin_args is
            with suppress(ValueError):
                words = shlex.split(text)
                self.found.update(words[index][offset:] for index, offset in values_of_flags(words))
        return _masked_text(text, self._echoes) if spans or self._echoes.search(text) else text


def _masked_text(text: str, echoes: re.Pattern[str]) -> str:
    # Known values come first, since only they are sure to be masked to their end.
    text = echoes.sub(MASK, text)
    parts, done = [], 0
    for start, end in spans_in(text):
        if start >= done:
            parts += [text[done:start], MASK]
        done = max(done, end)
    return "".join(parts) + text[done:]


def _echoes(also: Iterable[str]) -> re.Pattern[str]:
    """Return the pattern for the secrets of the arguments, of the environment, and in `also`."""
    return _pattern_of(frozenset((*_given, *also, *_in_environment(tuple(os.environ.items())))))


@lru_cache(maxsize=1)
def _in_environment(variables: tuple[tuple[str, str], ...]) -> set[str]:
    return secrets_in(dict(variables))


@lru_cache(maxsize=16)
def _pattern_of(secrets: frozenset[str]) -> re.Pattern[str]:
    """Match every spelling of these secrets, and the mask too, so that it survives the password "secret"."""
    forms = {form for secret in secrets for form in _spellings(secret) if len(form) >= _SHORTEST_ECHO}
    patterns = [
        re.escape(form) if len(form) >= _SHORTEST_ECHO_IN_A_WORD else _standing_alone(form)
        for form in sorted(forms | {MASK}, key=len, reverse=True)
    ]
    return re.compile("|".join(patterns))


def _standing_alone(text: str) -> str:
    """Return a pattern for the text where it is part of neither a word nor a decimal number."""
    # The look back comes last, because a pattern that starts with its letters is searched much faster.
    return rf"{re.escape(text)}(?![^\W_])(?<![^\W_].{{{len(text)}}})(?<!\d\..{{{len(text)}}})"


def _spellings(secret: str) -> Iterator[str]:
    """Yield the secret as a URL, JSON, Python, a shell or a folder's name has it, and its long lines."""
    yield from (secret, secret.strip(), unquote(secret), json.dumps(secret)[1:-1], repr(secret)[1:-1])
    yield in_a_name(secret)
    yield secret.replace("'", "'\"'\"'")
    yield from (encode(os.fsencode(secret), safe="") for encode in (quote, quote_plus))
    yield from (line.strip() for line in secret.splitlines() if len(line) >= 2 * _SHORTEST_ECHO_IN_A_WORD)


def in_a_name(text: str) -> str:
    """Return the text with only those characters that the name of a sweep's folder may have."""
    return re.sub(r"[^\w=.+-]+", "_", text)


def anonymize(value: Any) -> Any:
    """Return a copy of text, lists and dicts without secrets, the home folder or the user's name."""
    return each_text(lambda text: _without_user(text, "~"), without_secrets(value))


def templates(fields: dict[str, Any]) -> dict[str, Any]:
    """Return those fields that `anonymize` leaves in doubt, such as a typed ~, in a form that leaves none.

    It is that of `str.format`: {home} and {user} stand for the two, and a typed brace is doubled.
    """

    def template(text: str) -> str:
        return _without_user(re.sub("[{}]", r"\g<0>\g<0>", text), "{home}")

    fields = without_secrets(fields)
    guessed = deanonymize(anonymize(fields))
    return {key: each_text(template, value) for key, value in fields.items() if guessed[key] != value}


def deanonymize(fields: dict[str, Any], exact: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return a stored config with this user's home folder and name. `exact` is what `templates` gave."""
    home, user = _home(), _user()
    marks = {"{{": "{", "}}": "}", "{home}": home, _USER: user}

    def guess(text: str) -> str:
        return re.sub(rf"^~$|{_START_OF_PATH}~(?=/)", lambda _: home, text).replace(f"/{_USER}", f"/{user}")

    def fill(text: str) -> str:
        return re.sub("|".join(map(re.escape, marks)), lambda found: marks[found[0]], text)

    config: dict[str, Any] = each_text(guess, fields)
    for key, value in each_text(fill, exact or {}).items():
        # A group is merged, since reading an earlier release's config may have added keys to it.
        config[key] = config[key] | value if isinstance(config.get(key), dict) else value
    return config


def _without_user(text: str, for_home: str) -> str:
    home, user = _home(), _user()
    text = re.sub(rf"{_START_OF_PATH}{re.escape(home)}(?![\w.-])", for_home, text) if home else text
    return re.sub(rf"(?<=/){re.escape(user)}(?![\w.-])", _USER, text) if user else text


def each_text(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: each_text(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [each_text(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def _home() -> str:
    return os.path.expanduser("~").rstrip("/")  # noqa: PTH111 (Path.home() raises for a user with none)


def _user() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()
    return ""
