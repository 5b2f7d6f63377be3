"""The keys under `hydra`, with which Hydra's users say where a job writes and how it is launched.

Those that name a folder become `out`. Hydra runs no job here, so of the others only the values that describe
what Lockstep does anyway are accepted. Any other is refused with what to use instead.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any, cast

from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bench.config import settings
from bench.config.schema import Config
from bench.config.validate import resolve_layout
from bench.errors import BadInput, as_typed
from bench.records.privacy import each_text, in_a_name, without_secrets

RUN_DIR, SWEEP_DIR = "hydra.run.dir", "hydra.sweep.dir"
_DIRNAME = "hydra.job.config.override_dirname"
_TEXT = (RUN_DIR, SWEEP_DIR, "hydra.job.name", f"{_DIRNAME}.kv_sep", f"{_DIRNAME}.item_sep")
HONOURED = (*_TEXT, f"{_DIRNAME}.exclude_keys")

_LAUNCH = "Start the command under torchrun, srun or mpirun, or use launcher=emulated"
_SWEEP = "Use -m with a list or a range, as in -m lr=0.1,0.01 seed=range(3)"
_LOGS = "Each process's output is in logs/ in the run's folder"
# By the start of a key: the values that ask for what Lockstep does anyway, and what to do in place of others.
_INSTEAD = {
    "hydra/launcher": (("basic",), _LAUNCH),
    "hydra.launcher": ((), _LAUNCH),
    "hydra/sweeper": (("basic",), _SWEEP),
    "hydra.sweeper": ((), _SWEEP),
    "hydra.mode": (("run", "null"), _SWEEP),
    "hydra.job.chdir": (("false", "null"), "A run stays in the working folder. Use out=DIR for its files"),
    "hydra.job.env_": ((), "Set the variable in the shell, from which every rank inherits it"),
    "hydra.sweep.subdir": ((), f"Runs are named after their number and overrides. Use {SWEEP_DIR} alone"),
    "hydra.output_subdir": (("null",), "A run's config is in its run.json"),
    "hydra.searchpath": ((), "Use --config-dir DIR"),
    "hydra.verbose": (("false",), f"{_LOGS}, and --info shows how the config is composed"),
    **dict.fromkeys(("hydra/job_logging", "hydra/hydra_logging"), (("default", "disabled", "none"), _LOGS)),
    **dict.fromkeys(("hydra.job_logging", "hydra.hydra_logging"), ((), _LOGS)),
}
# What a primary config may have set, and a run would silently go without.
_ASKED_IN_FILES = ("mode", "job.chdir", "job.env_set", "sweeper.params")


def is_for_hydra(override: str) -> bool:
    return override.lstrip("+~").startswith(("hydra.", "hydra/"))


def refuse_unless_honoured(key: str, value: str) -> None:
    if key in HONOURED:
        return
    others = (), f"Use {RUN_DIR} or {SWEEP_DIR} for the folder, and leave this out"
    usual, instead = next((row for start, row in _INSTEAD.items() if key.startswith(start)), others)
    if value.lower() not in usual:
        raise BadInput(f"{key}={value} cannot be honoured, since Hydra only composes the config. {instead}.")


def refuse_in_files(composed: dict[str, Any]) -> None:
    """Refuse what the files have put into Hydra's `composed` node, if it cannot be honoured."""
    node = OmegaConf.create(composed)
    for key in _ASKED_IN_FILES:
        value = OmegaConf.select(node, key)
        if value:
            refuse_unless_honoured(f"hydra.{key}", as_typed(value))


def typed_values(overrides: Sequence[str]) -> dict[str, Any]:
    """Return the honoured keys among the overrides. Like `out`, a folder needs no quotes but the shell's."""
    values: dict[str, Any] = {}
    for override in filter(is_for_hydra, overrides):
        key, equals, text = override.lstrip("+~").partition("=")
        if override.startswith("~") or not equals:
            raise BadInput(f"'{override}' is not a setting. Write {key}=VALUE, or leave it out.")
        refuse_unless_honoured(key, text)
        if key in _TEXT:
            values[key] = settings.unquoted(text) or ""
        elif key in HONOURED:
            values[key] = re.findall(r"[\w.]+", text)
    return values


def honoured_part(composed: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return what has a meaning here of Hydra's `composed` node, with the typed keys laid over it."""
    job = {key: composed["job"][key] for key in ("name", "config_name", "config")}
    choices = {group: name for group, name in composed["runtime"]["choices"].items() if "/" not in group}
    node = {
        "run": {"dir": composed["run"]["dir"]},
        "sweep": {"dir": composed["sweep"]["dir"]},
        "job": job,
        "runtime": {"cwd": composed["runtime"]["cwd"], "choices": choices},
    }
    for key, value in typed_values(overrides).items():
        *parents, last = key.split(".")[1:]
        section = node
        for parent in parents:
            section = section[parent]
        section[last] = value
    job["override_dirname"] = _override_dirname(overrides, **job["config"]["override_dirname"])
    return node


def _override_dirname(overrides: Sequence[str], kv_sep: str, item_sep: str, exclude_keys: list[str]) -> str:
    """Join the overrides as Hydra does. Its own would show secrets, and lack the keys that it never sees."""
    own = [word for word in overrides if not is_for_hydra(word)]
    kept = [word for word in own if word.lstrip("+~").partition("=")[0] not in exclude_keys]
    # The mask's brackets have no place in a folder's name.
    masked = [
        was if was == now else in_a_name(now) for was, now in zip(kept, without_secrets(kept), strict=True)
    ]
    return _escaped(item_sep.join(sorted(word.replace("=", kv_sep) for word in masked)))


def resolved(node: dict[str, Any], config: Config) -> dict[str, Any]:
    """Return the node with its interpolations resolved, such as `${now:%H-%M}` and `${backend.name}`."""
    with suppress(BadInput):  # a cluster's layout is not known yet
        config = resolve_layout(config)
    # `${hydra:KEY}` works only inside a job that Hydra runs, and means the same as this.
    own = each_text(lambda text: text.replace("${hydra:", "${hydra."), node)
    try:
        root = OmegaConf.create(each_text(_escaped, without_secrets(asdict(config))) | {"hydra": own})
        return cast(dict[str, Any], OmegaConf.to_container(root.hydra, resolve=True))
    except (HydraException, OmegaConfBaseException) as error:
        key = getattr(error, "full_key", None) or "A key under hydra"
        raise BadInput(
            f"{key} cannot be resolved: {settings.first_line(error)}. "
            "Write ${now:%Y-%m-%d}, or a key as in ${backend.name}, between single quotes for the shell."
        ) from error


def folder_of(node: dict[str, Any], typed: Sequence[str], multirun: bool, is_one_run: bool) -> str | None:
    """Return the folder that a resolved node names, if any. `typed` are the keys from the command line.

    As in Hydra, `-m` chooses the sweep's. Repeats and studies are sweeps without `-m`, so they take either.
    """
    folders = {RUN_DIR: node["run"]["dir"], SWEEP_DIR: node["sweep"]["dir"]}
    usable = [SWEEP_DIR, RUN_DIR]
    if multirun or is_one_run:
        usable = [SWEEP_DIR if multirun else RUN_DIR]
    named = [key for key in usable if key in typed] or [key for key in usable if folders[key]]
    idle = [key for key in folders if key in typed and key not in usable]
    if idle and not named:
        what = "a sweep" if multirun else "one run"
        raise BadInput(f"{idle[0]} would have no effect on {what}. Use {usable[0]}, or out.")
    return next((str(folders[key]) for key in named if folders[key]), None)


def _escaped(text: str) -> str:
    return text.replace("${", r"\${")
