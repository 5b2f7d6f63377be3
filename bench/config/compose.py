"""From command-line overrides to validated configs, through Hydra.

Hydra composes and parses; it does not run anything. A sweep is composed whole before its first
run, so one bad value costs no time, and workers receive a plain `Config`.
"""

import itertools
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from bench.config import hints
from bench.config.counts import value_in_digits
from bench.config.fields import TEXT, with_overrides
from bench.config.layout import resolve_layout
from bench.config.overrides import parse, reading, unknown_key, unquoted, wrong_type
from bench.config.schema import GROUPS, PLUGGABLE, Config, keys
from bench.config.user_files import plain_copy
from bench.config.validate import validate_keys, validate_size
from bench.errors import BadInput
from bench.records.aliases import current_key, with_current_references

MAX_RUNS = 2000

_PACKAGE = Path(__file__).parent.parent
# A wheel holds conf/ inside the package; a checkout has it beside.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_KEYS = [name for name, _, _ in keys(Config())]


@dataclass(frozen=True)
class Variant:
    config: Config
    # The overrides that tell this run from the others of its sweep.
    varied: tuple[str, ...] = ()


def compose(overrides: Sequence[str] = (), config_dir: Path | None = None) -> Config:
    """One validated config, for this machine."""
    return resolve_layout(single(overrides, config_dir).config)


def single(overrides: Sequence[str], config_dir: Path | None) -> Variant:
    for override in overrides:
        if len(values := _alternatives(override)) > 1:
            raise BadInput(
                f"{override} has {len(values)} values. Add -m to run each of them, or put a list in brackets."
            )
    return sweep(overrides, config_dir)[0]


def sweep(overrides: Sequence[str], config_dir: Path | None = None) -> list[Variant]:
    """Every combination of the overrides' values. A key given twice takes its last value.

    `resolve_layout` comes later, since a cluster's layout is known only when its ranks have met.
    """
    axes = [_alternatives(override) for override in {key_of(o): o for o in overrides}.values()]
    if math.prod(map(len, axes)) > MAX_RUNS:
        raise BadInput(f"This sweep has more than {MAX_RUNS} runs. Split it into several commands.")
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"), plain_copy(config_dir) as copy:
        return [
            Variant(
                _compose(_that_apply(chosen, axes), copy),
                tuple(value for value, axis in zip(chosen, axes, strict=True) if len(axis) > 1),
            )
            for chosen in itertools.product(*axes)
        ]


def is_sweep(overrides: Sequence[str]) -> bool:
    return any(len(_alternatives(override)) > 1 for override in overrides)


def _that_apply(chosen: Sequence[str], axes: Sequence[Sequence[str]]) -> list[str]:
    """In `-m backend=ddp,custom backend.hook=...`, the hook is for the custom runs alone."""
    swept = {value for axis in axes for value in axis} - set(chosen)
    others = [group for group in PLUGGABLE if f"{group}=custom" in swept]
    unused = {f"{group}.{key}" for group in others for key in ("factory", "hook", "args")}
    return [override for override in chosen if owner_of(key_of(override)) not in unused]


def study_variants(config: Config, overrides: Sequence[str], config_dir: Path | None) -> list[Variant]:
    """The runs that an experiment lists for its size. The user's overrides win over each line's."""
    typed = {key_of(override) for override in overrides}
    found = []
    for line in getattr(config.experiment, config.size):
        try:
            listed = [override for override in shlex.split(line) if key_of(override) not in typed]
        except ValueError as error:
            raise BadInput(
                f"The experiment's line {line!r} has an open quote. Quote it as for a shell."
            ) from error
        fixed = tuple(override for override in listed if len(_alternatives(override)) == 1)
        found += [Variant(v.config, v.varied + fixed) for v in sweep([*listed, *overrides], config_dir)]
    return found


def group_options(group: str, config_dir: Path | None = None) -> dict[str, str]:
    """A group's options, each with the first comment in its file."""
    folders = [CONF, config_dir] if config_dir else [CONF]
    files = sorted(path for folder in folders for path in (folder / group).glob("*.y*ml"))
    comment = re.compile(r"^# (?!@)(.*)", flags=re.MULTILINE)
    return {path.stem: [*comment.findall(path.read_text("utf-8", "replace")), ""][0] for path in files}


def key_of(override: str) -> str:
    """By its present name."""
    typed, equals, _ = override.lstrip("+").partition("=")
    if not equals:
        raise BadInput(f"'{override}' is not a setting. Write KEY=VALUE; python -m bench --help lists them.")
    if owner_of(name := current_key(typed)) not in _KEYS and name not in GROUPS:
        raise unknown_key(override, [*GROUPS, *_KEYS], "python -m bench")
    return name


def owner_of(name: str) -> str:
    """The schema's key: `model.args` for `model.args.width`."""
    return re.sub(r"(?<=\.args)(\.\w+)+$", "", name)


def _alternatives(override: str) -> list[str]:
    """One override for each value. The key stays as typed, since a sweep's folders are named after it."""
    name, (typed, _, value) = key_of(override), override.lstrip("+").partition("=")
    if name in TEXT:
        return [f"{typed}={value}"]
    override = f"{typed}={value_in_digits(name, value)}"
    with reading(override):
        parsed = parse(override)
        if not parsed.is_sweep_override():
            return [override]
        values = list(itertools.islice(parsed.sweep_string_iterator(), MAX_RUNS + 1))
    if not values:
        raise BadInput(f"{override} has no values. Give at least one.")
    return [_with_plain_colons(f"{typed}={value}") for value in values]


def _with_plain_colons(override: str) -> str:
    """Hydra writes a sweep's `module:name` with a backslash, which it needs only in a dict's key."""
    plain = override.replace(r"\:", ":")
    with suppress(HydraException):
        if plain != override and parse(plain).value() == parse(override).value():
            return plain
    return override


def _compose(overrides: Sequence[str], config_dir: Path | None) -> Config:
    given = {key_of(override): override.partition("=")[2] for override in overrides}
    options = {group: given[group].strip("'\"") for group in GROUPS if group in given}
    names = {}
    for group, option in options.items():
        if option not in (known := group_options(group, config_dir)):
            if group != "model" or not option.isidentifier():
                raise hints.unavailable(group, given[group], known)
            given["model"], names["model.name"] = "custom", option  # only torchvision knows its names
    for_hydra = [_for_hydra(name, value) for name, value in given.items() if name not in TEXT]
    if config_dir:
        for_hydra.append(f"hydra.searchpath=['file://{config_dir.absolute()}']")
    try:
        composed = hydra.compose("config", for_hydra, return_hydra_config=True)
        with open_dict(composed):
            chosen = dict(composed.pop("hydra").runtime.choices)
        _refuse_variables_in_args(composed)
        config = cast(Config, OmegaConf.to_object(composed))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        raise _explained(error, given, config_dir) from error
    config = with_overrides(config, {name: unquoted(value) for name, value in given.items() if name in TEXT})
    names = _names_of_files(config, chosen) | names
    validate_keys(config := with_overrides(config, names))
    validate_size(config)
    return config


def _names_of_files(config: Config, chosen: Mapping[str, str | None]) -> dict[str, str]:
    """An option is called as its file is, unless the file names it or extends a built-in one."""
    names = {}
    for group in PLUGGABLE:
        section = getattr(config, group)
        is_own = section.name == "custom" and (section.factory or getattr(section, "hook", None))
        if (option := chosen.get(group)) and (is_own or section.name == getattr(Config(), group).name):
            names[f"{group}.name"] = option
    return names


def _for_hydra(name: str, value: str) -> str:
    override = f"{name}={with_current_references(value)}"
    return f"++{override}" if owner_of(name).endswith(".args") else override  # no schema has their names


def _refuse_variables_in_args(composed: DictConfig) -> None:
    for group in PLUGGABLE:
        arguments = cast(dict[str, object], OmegaConf.to_container(composed[group]))["args"]
        for name, value in arguments.items() if isinstance(arguments, dict) else ():
            if "oc.env" in str(value):
                raise BadInput(
                    f"{group}.args.{name}={value} would write what may be a secret into the record. "
                    "Have your code read the variable itself."
                )


def _explained(error: BaseException, given: dict[str, str], copy: Path | None) -> BadInput:
    cause = error.__cause__ or error
    name = getattr(cause, "full_key", None)
    if name in given and name in _KEYS:
        return wrong_type(Config, name, given[name], cause)
    detail = " ".join(re.sub(r"(full_key|reference_type|object_type).*", "", str(error)).split()).rstrip(".")
    if copy:  # of the user's folder, and gone by the time that they read this
        detail = detail.replace(f"{copy}/", "")
    fix = "python -m bench --help lists the keys"
    if group := re.search(r"is not a subclass of (\w+)Config", detail):
        fix = f"To choose an option in a file, write: defaults: [override /{group[1].lower()}: NAME]"
    return BadInput(f"Cannot compose the config: {detail}. {fix}")


def _register_schema() -> None:
    schema = OmegaConf.structured(Config)
    # OmegaConf makes frozen dataclasses read-only, which would refuse every override.
    for node in (schema, *(schema[group] for group in GROUPS)):
        OmegaConf.set_readonly(node, False)
    schema.nodes = schema.nproc_per_node = None  # so that `resolve_layout` can tell whether they were given
    ConfigStore.instance().store("schema", schema)


_register_schema()
