"""Records are published, so they name neither the home folder nor the user."""

import getpass
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

TEMPLATES = "config_templates"  # where a record and a sweep keep what `templates` gives
_USER = "{user}"
_START = r"(?<![\w/.~-])"  # of a path


def anonymize(value: Any) -> Any:
    """The home folder becomes ~, and any other folder that is named after the user {user}."""
    return _each_text(lambda text: _hidden(text, "~"), value)


def templates(fields: dict[str, Any]) -> dict[str, Any]:
    """Those fields that `anonymize` leaves in doubt, such as a typed ~, in a form that leaves none.

    It is that of `str.format`: {home} and {user} stand for the two, and a typed brace is doubled.
    """

    def template(text: str) -> str:
        return _hidden(re.sub("[{}]", r"\g<0>\g<0>", text), "{home}")

    guessed = deanonymize(anonymize(fields))
    return {key: _each_text(template, value) for key, value in fields.items() if guessed[key] != value}


def deanonymize(fields: dict[str, Any], exact: dict[str, Any] | None = None) -> dict[str, Any]:
    """With the home folder and the name of whoever resumes the run. `exact` is what `templates` gave."""
    home, user = _home(), _user()
    marks = {"{{": "{", "}}": "}", "{home}": home, _USER: user}

    def guess(text: str) -> str:
        return re.sub(rf"^~$|{_START}~(?=/)", lambda _: home, text).replace(f"/{_USER}", f"/{user}")

    def fill(text: str) -> str:
        return re.sub("|".join(map(re.escape, marks)), lambda found: marks[found[0]], text)

    config: dict[str, Any] = _each_text(guess, fields)
    for key, value in _each_text(fill, exact or {}).items():
        # A key that has moved into a group is all that the templates have of that group.
        config[key] = config[key] | value if isinstance(config.get(key), dict) else value
    return config


def _hidden(text: str, for_home: str) -> str:
    home, user = _home(), _user()
    text = re.sub(rf"{_START}{re.escape(home)}(?![\w.-])", for_home, text) if home else text
    return re.sub(rf"(?<=/){re.escape(user)}(?![\w.-])", _USER, text) if user else text


def _each_text(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def _home() -> str:
    return os.path.expanduser("~").rstrip("/")  # noqa: PTH111 (Path.home() raises for a user with none)


def _user() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()
    return ""
