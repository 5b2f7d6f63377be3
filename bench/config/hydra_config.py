"""Composes each run's `Config` with Hydra, from conf/, the user's own files and the typed overrides.

Hydra only composes and parses. Its launcher is not used, since it would compose each run of a sweep when
its turn came. Here a sweep is composed whole before its first run, so one bad value costs no time, and
workers receive a plain `Config`.
"""

import io
import itertools
import logging
import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from bench.config import deletions, settings
from bench.config.command import for_hydra
from bench.config.fields import DEFAULTS, TEXT, TYPES, with_overrides
from bench.config.own_files import ReadableCopy, readable_copy
from bench.config.schema import CONF, GROUPS, METHOD_KEYS, PLUGGABLE, SIZES, Config, keys
from bench.config.validate import resolve_layout
from bench.errors import BadInput
from bench.records.files import text_of

MAX_RUNS = 2000
_KEYS = [name for name, _, _ in keys(Config())]
_NO_FOLDERS = (
    "unnamed"  # an option of hydra/output, under which a folder has a name only if the user gave one
)


@dataclass(frozen=True)
class Variant:
    """One run of a request."""

    config: Config
    varied: tuple[str, ...] = ()  # the overrides that tell it from the other runs of its sweep


def compose(
    overrides: Sequence[str] = (), config_dir: Path | None = None, config_name: str | None = None
) -> Config:
    """Return one validated config, laid out for this machine. `config_name` is the user's primary config."""
    return resolve_layout(single(overrides, config_dir, config_name).config)


def single(overrides: Sequence[str], config_dir: Path | None, config_name: str | None = None) -> Variant:
    """Return the one run that the overrides describe, and refuse a sweep."""
    for override in overrides:
        count = len(alternatives(override))
        if count > 1:
            raise BadInput(
                f"{override} has {count} values. Add -m to run each of them, or put a list in brackets."
            )
    return sweep(overrides, config_dir, config_name)[0]


def sweep(
    overrides: Sequence[str], config_dir: Path | None = None, config_name: str | None = None
) -> list[Variant]:
    """Return a run for every combination of the overrides' values. A key given twice takes its last value.

    The caller must still apply `resolve_layout`, since a cluster's layout is known only once its ranks meet.
    """
    axes = [alternatives(override) for override in {key_of(o): o for o in overrides}.values()]
    if math.prod(map(len, axes)) > MAX_RUNS:
        raise BadInput(f"This sweep has more than {MAX_RUNS} runs. Split it into several commands.")
    swept = {override for axis in axes if len(axis) > 1 for override in axis}
    variants = []
    with _started(config_dir, config_name) as files:
        for chosen in itertools.product(*axes):
            config = _compose(_without_unused_code(chosen, swept), files)
            variants.append(Variant(config, tuple(override for override in chosen if override in swept)))
    return variants


def study_variants(
    config: Config, overrides: Sequence[str], config_dir: Path | None, config_name: str | None = None
) -> list[Variant]:
    """Return the runs that an experiment lists for its size. The typed overrides win over each line's."""
    typed = {key_of(override) for override in overrides}
    found = []
    for line in getattr(config.experiment, config.size):
        listed = [override for override in words_of(line) if key_of(override) not in typed]
        fixed = tuple(override for override in listed if len(alternatives(override)) == 1)
        variants = sweep([*listed, *overrides], config_dir, config_name)
        found += [Variant(variant.config, variant.varied + fixed) for variant in variants]
    return found


def hydra_node(overrides: Sequence[str], config_dir: Path | None, config_name: str | None) -> dict[str, Any]:
    """Return Hydra's own part of the first run's config, as the files set it, and unresolved."""
    with _started(config_dir, config_name) as files:
        given, _ = _values([alternatives(override)[0] for override in overrides], files.folder)
        with _errors_explained(given, files):
            words = _for_hydra(given, overrides, files)
            node = hydra.compose(files.primary, words, return_hydra_config=True).hydra
            node.job.config_name = config_name or files.primary
            return cast(dict[str, Any], OmegaConf.to_container(node, enum_to_str=True))


def hydra_info(topic: str, overrides: Sequence[str], config_dir: Path | None, config_name: str | None) -> str:
    """Return what Hydra's `--info` says on one topic about the first run."""
    with _started(config_dir, config_name) as files, redirect_stdout(io.StringIO()) as text:
        given, _ = _values([alternatives(override)[0] for override in overrides], files.folder)
        running = GlobalHydra.instance().hydra
        assert running
        # Hydra prints through the root logger, and leaves it pointing at `text`.
        root = logging.getLogger()
        handlers, level = root.handlers[:], root.level
        try:
            running.show_info(topic, files.primary, _for_hydra(given, overrides, files))
        finally:
            root.handlers = handlers
            root.setLevel(level)
    return (
        text.getvalue().replace(str(files.folder), str(config_dir.absolute()))
        if config_dir
        else text.getvalue()
    )


def words_of(line: str) -> list[str]:
    """Split a line of an experiment as a shell would."""
    try:
        return shlex.split(line)
    except ValueError as error:
        raise BadInput(f"The experiment's line {line!r} has an open quote. Quote as for a shell.") from error


def group_options(group: str, config_dir: Path | None = None) -> dict[str, str]:
    """Return the options of a group, each with the first comment in its file, which describes it."""
    options = {}
    for name, path in _option_files(group, config_dir).items():
        comment = re.search(r"^# (?!@)(.*)", text_of(path, str(path)), re.MULTILINE)
        options[name] = comment[1] if comment else ""
    return options


def _option_files(group: str, config_dir: Path | None) -> dict[str, Path]:
    folders = [CONF, config_dir] if config_dir else [CONF]
    files = sorted(path for folder in folders for path in (folder / group).glob("*.y*ml"))
    return {path.stem: path for path in files}


def key_of(override: str) -> str:
    """Return the key that an override sets or deletes, and refuse one that does not exist."""
    deletes = override.startswith("~")
    name, equals, _ = (override[1:] if deletes else override.lstrip("+")).partition("=")
    if deletes and name in GROUPS and name not in deletions.OPTIONAL_GROUPS:
        raise BadInput(f"{override} would leave the run without a {name}. Choose another with {name}=NAME.")
    if not (equals or deletes):
        if override.endswith((".py", ".sh")) or override in ("python", "torchrun", "accelerate", "deepspeed"):
            fix = f"A script goes after --, as in: python -m bench -- {override}"
            raise BadInput(f"'{override}' is not a setting. {fix}")
        raise BadInput(f"'{override}' is not a setting. Write KEY=VALUE; python -m bench --help lists them.")
    if owner_of(name) not in _KEYS and name not in GROUPS:
        raise settings.unknown_key(override, [*GROUPS, *_KEYS], "python -m bench")
    return name


def owner_of(name: str) -> str:
    """Return the schema's key that holds this one, such as `model.args` for `model.args.width`."""
    return re.sub(r"(?<=\.args)(\.\w+)+$", "", name)


def alternatives(override: str) -> list[str]:
    """Return one override for each of its values, such as `seed=0` and `seed=1` for `seed=range(2)`."""
    name, text = key_of(override), override.partition("=")[2]
    if override.startswith("~"):
        return [override]
    if name in TEXT:
        return [f"{name}={text}"]
    try:
        parsed = settings.parse(f"{name}={text}")
        texts = parsed.sweep_string_iterator() if parsed.is_sweep_override() else [text]
        found = [_respelled(name, text) for text in itertools.islice(texts, MAX_RUNS + 1)]
    except (HydraException, ValueError) as error:
        raise BadInput(
            f"Cannot read {override}: {settings.first_line(error)}. "
            "Write a value, a list such as [4,3], or a sweep such as 1,2,4 or range(1,5)."
        ) from error
    if not found:
        raise BadInput(f"{override} has no values. Give at least one.")
    return found


def _respelled(name: str, text: str) -> str:
    """Return an override with counts in digits, and without the backslash of Hydra's swept `module:name`."""
    value = settings.parse(f"{name}={text}").value()
    whole = settings.counts_as_ints(name, value, TYPES)
    if repr(whole) != repr(value):
        return f"{name}={for_hydra(whole)}"
    plain = text.replace(r"\:", ":")
    with suppress(HydraException):
        if plain != text and settings.parse(f"{name}={plain}").value() == value:
            return f"{name}={plain}"
    return f"{name}={text}"


def _without_unused_code(chosen: Sequence[str], swept: set[str]) -> list[str]:
    """Keep the hook of `-m backend=ddp,custom backend.hook=...`, and its like, for the custom runs alone."""
    built_in = [group for group in PLUGGABLE if f"{group}=custom" in swept.difference(chosen)]
    unused = {f"{group}.{key}" for group in built_in for key in ("factory", "hook", "args", "lossy")}
    if "backend=custom" in chosen:  # and those of a method for that method's runs
        unused |= {key for key, reader in METHOD_KEYS.items() if f"backend={reader}" in swept}
    return [override for override in chosen if owner_of(key_of(override)) not in unused]


@contextmanager
def _started(config_dir: Path | None, config_name: str | None) -> Iterator[ReadableCopy]:
    """Start Hydra on conf/ and on a copy of the user's files, and yield that."""
    with (
        readable_copy(config_dir, config_name) as files,
        hydra.initialize_config_dir(str(files.search_path[0]), job_name="lockstep", version_base="1.3"),
    ):
        yield files


def _compose(overrides: Sequence[str], files: ReadableCopy) -> Config:
    """Compose one config from overrides that have one value each, and check each key by itself."""
    given, verbatim = _values(overrides, files.folder)
    deleted = [override for override in overrides if override.startswith("~")]
    config = with_overrides(_through_hydra(given, deleted, files), verbatim)
    for override in deleted:
        if key_of(override) not in GROUPS:
            config = deletions.without(config, override)
    settings.validate_keys(config)
    sizes = [size for size in SIZES if getattr(config.experiment, size)]
    if config.size not in (sizes or ["quick"]):
        fix = f"Use size={sizes[0]}" if sizes else "Add an experiment, such as experiment=faults"
        raise BadInput(f"size={config.size} selects no runs here. {fix}.")
    return config


def _values(
    overrides: Sequence[str], config_dir: Path | None
) -> tuple[dict[str, str], dict[str, str | None]]:
    """Return the typed values by key: those for Hydra, and those to which its grammar does not apply."""
    given = {key_of(o): o.partition("=")[2] for o in overrides if not o.startswith("~")}
    verbatim = {name: settings.unquoted(given.pop(name)) for name in TEXT.intersection(given)}
    for group in [name for name in given if name in GROUPS]:
        option = given[group].strip("'\"")
        known = _option_files(group, config_dir)
        if option in known:
            continue
        if group != "model" or not option.isidentifier():
            raise settings.unavailable(group, given[group], known)
        # It may be one of torchvision's models, whose names are not known until torch is imported.
        given["model"] = "custom"
        verbatim["model.name"] = option
    return given, verbatim


def _for_hydra(given: Mapping[str, str], overrides: Sequence[str], files: ReadableCopy) -> list[str]:
    """Return the overrides that Hydra gets: the `given` values, and any group that `overrides` delete."""
    # `++` adds a key that the schema lacks, as it does the names of a factory's arguments.
    words = [
        f"++{name}={text}" if owner_of(name).endswith(".args") else f"{name}={text}"
        for name, text in given.items()
    ]
    words += [override for override in overrides if override.startswith("~") and key_of(override) in GROUPS]
    if files.folder:
        words.append(f"hydra.searchpath=['file://{files.search_path[1]}']")
    return [*words, f"hydra/output={_NO_FOLDERS}"]


def _through_hydra(given: Mapping[str, str], deleted: Sequence[str], files: ReadableCopy) -> Config:
    """Return the config that Hydra composes, with each of the user's own options named after its file."""
    with _errors_explained(given, files):
        composed = hydra.compose(files.primary, _for_hydra(given, deleted, files), return_hydra_config=True)
        with open_dict(composed):
            chosen = dict(composed.pop("hydra").runtime.choices)
        _refuse_variables_in_args(composed)
        config = cast(Config, OmegaConf.to_object(composed))
    for group in filter(chosen.get, PLUGGABLE):
        # A file that gives a name keeps it, as does one that extends a built-in option.
        section = getattr(config, group)
        is_own = section.name == "custom" and (section.factory or getattr(section, "hook", None))
        if is_own or section.name == DEFAULTS[f"{group}.name"]:
            config = with_overrides(config, {f"{group}.name": chosen[group]})
    return config


def _refuse_variables_in_args(composed: DictConfig) -> None:
    for group in PLUGGABLE:
        arguments = cast(dict[str, object], OmegaConf.to_container(composed[group]))["args"]
        for name, value in arguments.items() if isinstance(arguments, dict) else ():
            if "oc.env" in str(value):
                raise BadInput(
                    f"{group}.args.{name}={value} would write what may be a secret into the record. "
                    "Have your code read the variable itself."
                )


@contextmanager
def _errors_explained(given: Mapping[str, str], files: ReadableCopy) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        raise _explained(error, given, files.folder) from error


def _explained(error: BaseException, given: Mapping[str, str], copy: Path | None) -> BadInput:
    """Turn an error of Hydra's, OmegaConf's or YAML's into one line that names the fix."""
    cause = error.__cause__ or error
    name = getattr(cause, "full_key", "")
    if name in given and name in _KEYS:
        return settings.wrong_type(Config, name, given[name], cause)
    detail = " ".join(re.sub(r"(full_key|reference_type|object_type).*", "", str(error)).split()).rstrip(".")
    detail = detail.partition(" Config search path:")[0].rstrip(".")
    if copy:  # which is gone by the time that the user reads this
        detail = detail.replace(f"{copy}/", "")
    fix = "python -m bench --help lists the keys"
    group = re.search(r"is not a subclass of (\w+)Config", detail)
    if group:
        fix = f"To choose an option in a file, write: defaults: [override /{group[1].lower()}: NAME]"
    return BadInput(f"Cannot compose the config: {detail}. {fix}")


def _register_schema() -> None:
    """Store the schema under the name by which conf/config.yaml includes it."""
    schema = OmegaConf.structured(Config)
    # OmegaConf makes frozen dataclasses read-only, which would refuse every override.
    for node in (schema, *(schema[group] for group in GROUPS)):
        OmegaConf.set_readonly(node, False)
    schema.nodes = schema.nproc_per_node = None  # so that `resolve_layout` can tell whether they were given
    ConfigStore.instance().store("schema", schema)
    unnamed = {"run": {"dir": ""}, "sweep": {"dir": ""}}
    ConfigStore.instance().store(_NO_FOLDERS, unnamed, group="hydra/output", package="hydra")


_register_schema()
