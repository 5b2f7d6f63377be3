"""Tab completion for `lockstep`, which is installed as for a Hydra app: `-sc install=bash`.

The shells' scripts are those of Hydra's plugins, and call `lockstep -sc query=SHELL` at each tab. The answer
is ours, since Hydra knows neither the commands, nor their keys, nor the choices of a key.
"""

import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.completion_plugin import CompletionPlugin

from bench.cli.parser import FLAG_CHOICES, command_in, first_plain_word
from bench.config import hydra_keys
from bench.config.check import CheckConfig
from bench.config.hydra_config import group_options
from bench.config.schema import GROUPS, NETWORK_KEYS, Config, keys
from bench.errors import BadInput, as_typed
from bench.predict.settings import PredictConfig

_PROGRAM = "lockstep"
_OF_A_RUN = (
    *("--multirun", "--cfg", "--resolve", "--package", "--info"),
    *("--config-dir", "--config-path", "--config-name", "--version"),
)
_FLAGS = {
    **dict.fromkeys(("", "contract", "server"), _OF_A_RUN),
    "doctor": (*_OF_A_RUN, "--build"),
    "report": ("--out", "--columns"),
    "compare": ("--threshold",),
}
_LONG_FLAGS = {"-c": "--cfg", "-i": "--info", "-p": "--package", "-cn": "--config-name"}
_FOLDER_FLAGS = ("-cd", "--config-dir", "-cp", "--config-path")
# The shell's script expands what it is given, so a file's name with any other character is not offered.
_HARMLESS = re.compile(r"[\w.,:=/+~@%-]+")


def complete(settings: Sequence[str], commands: Collection[str]) -> None:
    """Carry out `install=SHELL`, `uninstall=SHELL` or `query=SHELL`."""
    match = re.fullmatch("(install|uninstall|query)=(bash|zsh|fish)", " ".join(settings))
    if not match:
        example = f'eval "$({_PROGRAM} -sc install=bash)"'
        raise BadInput(f"-sc takes install= or uninstall=, with bash, zsh or fish. Run: {example}")
    action, shell = match.groups()
    if action == "query":
        line = os.environ.get("COMP_LINE", "")
        point = os.environ.get("COMP_POINT", "")
        print(*candidates(line[: int(point)] if point.isdecimal() else line, commands), sep="\n")
        return
    plugins: list[Any] = Plugins.instance().discover(CompletionPlugin)
    plugin = next(plugin for plugin in plugins if plugin.provides() == shell)
    # It completes the program that it finds here. For `python -m bench`, that would be every use of python.
    program, sys.argv[0] = sys.argv[0], _PROGRAM
    try:
        getattr(plugin(config_loader=None), action)()
    finally:
        sys.argv[0] = program


def candidates(line: str, commands: Collection[str]) -> list[str]:
    """Return the words that may complete the last one of a command line, which ends at the cursor."""
    *before, word = re.split(r"\s+", line.lstrip())[1:] or [""]
    found: list[str] = []
    with suppress(BadInput, OSError):  # a file or a folder that cannot be read
        found += _offers(before, word, commands)
    return sorted({offer for offer in found if offer.startswith(word) and _HARMLESS.fullmatch(offer)})


def _offers(before: list[str], word: str, commands: Collection[str]) -> Iterator[str]:
    command, _ = command_in(before, commands)
    flag = _LONG_FLAGS.get(before[-1], before[-1]) if before else ""
    folders = [Path(value) for name, value in pairwise(before) if name in _FOLDER_FLAGS]
    config_dir = folders[-1].expanduser() if folders else None
    values = _values_by_key(command, config_dir)
    key, equals, value = word.partition("=")
    prefix = key[: len(key) - len(key.lstrip("+~"))]
    if "--" in before or flag in _FOLDER_FLAGS:
        yield from _paths(word)
    elif flag in FLAG_CHOICES:
        yield from FLAG_CHOICES[flag]
    elif flag == "--package":
        yield from values
    elif flag == "--config-name":
        yield from (path.stem for path in (config_dir or Path()).glob("*.y*ml"))
    elif word.startswith("-"):
        yield from ("--help", "--json", *_FLAGS.get(command, ()))
    elif not values:
        yield from _paths(word)
    elif equals:
        earlier, comma, last = value.rpartition(",")  # of a sweep
        known = values.get(key.removeprefix(prefix))
        yield from (f"{key}={earlier}{comma}{one}" for one in known or (_paths(last) if last else ()))
    else:
        yield from (prefix + name + ("" if prefix == "~" else "=") for name in values)
        if first_plain_word(before) is None:
            yield from commands


def _values_by_key(command: str, config_dir: Path | None) -> dict[str, list[str]]:
    """Return each of a command's keys with its choices, if it has a fixed set."""
    if command in ("report", "compare"):
        return {}
    schema = {"check": CheckConfig, "predict": PredictConfig}.get(command, Config)
    values = {
        name: [as_typed(choice) for choice in rules.choices or ((True, False) if type(usual) is bool else ())]
        for name, rules, usual in keys(schema())
    }
    if command == "network":
        return {name: values[name] for name in NETWORK_KEYS}
    if schema is Config:
        values |= {group: list(group_options(group, config_dir)) for group in GROUPS}
        values |= {hydra_keys.RUN_DIR: [], hydra_keys.SWEEP_DIR: []}
    return values


def _paths(start: str) -> Iterator[str]:
    folder, slash, begun = start.rpartition("/")
    for path in Path(folder + slash).expanduser().iterdir():
        if begun or not path.name.startswith("."):
            yield f"{folder}{slash}{path.name}{'/' if path.is_dir() else ''}"
