"""The way back from a recorded config to the shortest command line that composes it.

A key is left out if it has the value that the schema, or the file of the chosen option, would give it. This
reads conf/ as plain YAML, since composing with Hydra would be too slow for a report on thousands of runs.
"""

import re
import shlex
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import yaml

from bench.config.fields import DEFAULTS, TEXT, Fields, flat
from bench.config.schema import CONF, GROUPS
from bench.config.script import applies_to_scripts
from bench.errors import as_typed

_BARE_WORD = re.compile(r"[\w./:-]+", re.ASCII)
_OTHER_TYPE = re.compile(r"true|false|null|inf|nan|[-+]?[\d_]*\.?[\d_]*(e[-+]?\d+)?", re.IGNORECASE)


def overrides_for(work: Fields) -> list[str]:
    """Return the overrides that give these dotted fields, and any script. They name backend and nodes."""
    overrides = []
    defaults = DEFAULTS | {"nodes": None}  # whose default depends on the launcher
    script = work.get("script")
    for group, usual in _usual_options().items():
        if script and not applies_to_scripts(group):
            continue
        option = _option_in(work, group)
        if option != usual or group == "backend":
            overrides.append(f"{group}={option}")
        defaults |= _set_by(group, option)
    for key, value in work.items():
        if key == "script" or (script and not applies_to_scripts(key)):
            continue
        if key.removesuffix(".name") not in GROUPS and value != defaults.get(key):
            overrides.append(f"{key}={value if key in TEXT else for_hydra(value)}")
    if work["dataset.name"] == "folder":
        overrides.append("data_dir=FOLDER")
    return [*overrides, "--", *script] if script else overrides


def defaults_for(work: Fields) -> Fields:
    """Return the value that each key has if nothing but the options of these dotted fields is typed."""
    defaults = DEFAULTS | {"nodes": None, "nproc_per_node": None}  # which depend on the launcher
    for group in _usual_options():
        defaults |= _set_by(group, _option_in(work, group))
    return defaults


def _option_in(work: Fields, group: str) -> str:
    is_custom = work.get(f"{group}.factory") or work.get(f"{group}.hook")
    return "custom" if is_custom else str(work[f"{group}.name"])


def command_for(work: Fields, launcher: str = "local", layout: Sequence[int] = (1,)) -> str:
    """Return the whole command, for `layout` ranks on each node. The user adds where the nodes meet."""
    nodes, ranks = len(layout), sum(layout)
    start = {
        "torchrun": f"torchrun --nnodes {nodes} --nproc-per-node {layout[0]}",
        "slurm": f"srun -N{nodes} -n{ranks} python",
        "mpirun": f"mpirun -n {ranks} python",
    }
    return f"{start.get(launcher, 'python')} -m bench {shlex.join(overrides_for(work))}"


@cache
def _usual_options() -> dict[str, str]:
    """Return the option that conf/config.yaml chooses for each group that has one by default."""
    entries = yaml.safe_load((CONF / "config.yaml").read_text())["defaults"]
    return {group: name for e in entries if isinstance(e, dict) for group, name in e.items() if name}


@cache
def _set_by(group: str, option: str) -> Fields:
    """Return the dotted keys that a built-in option's file sets."""
    path = CONF / group / f"{option}.yaml"
    if not (option.isidentifier() and path.exists()):
        return {}
    text = path.read_text()
    content = yaml.safe_load(text)
    return flat(content if text.startswith("# @package _global_") else {group: content})


def for_hydra(value: object) -> str:
    """Write a value so that Hydra reads back the same value, of the same type."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(for_hydra, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{for_hydra(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str | Path):
        return as_typed(value)
    text = str(value)
    if _BARE_WORD.fullmatch(text) and not _OTHER_TYPE.fullmatch(text):
        return text
    return "'" + text.replace("'", r"\'").replace("${", r"\${") + "'"
