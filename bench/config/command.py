"""From a recorded config back to the shortest command that gives it."""

import re
import shlex
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import yaml

from bench.config.compose import CONF
from bench.config.fields import TEXT, Fields, flat, to_fields
from bench.config.schema import GROUPS, Config
from bench.errors import as_typed

_USUAL = {
    "backend": "ddp",
    "model": "convnet",
    "dataset": "mnist_sample",
    "loss": "cross_entropy",
    "optimizer": "sgd",
}
_SCHEMA = flat(to_fields(Config())) | {"nodes": None}  # the default depends on the launcher


def overrides_for(work: Fields) -> list[str]:
    overrides, defaults = [], dict(_SCHEMA)
    for group, usual in _USUAL.items():
        option = (
            "custom" if work.get(f"{group}.factory") or work.get(f"{group}.hook") else work[f"{group}.name"]
        )
        if option != usual or group == "backend":
            overrides.append(f"{group}={option}")
        defaults |= _set_by(group, option)
    names = {f"{group}.name" for group in GROUPS}
    for key, value in work.items():
        if key not in names and value != defaults.get(key):
            overrides.append(f"{key}={value if key in TEXT else for_hydra(value)}")
    if work["dataset.name"] == "folder":
        overrides.append("data_dir=FOLDER")
    return overrides


def command_for(work: Fields, launcher: str = "local", layout: Sequence[int] = (1,)) -> str:
    """`layout` is the ranks on each node. Where the nodes meet is for the cluster's own flags to say."""
    nodes, ranks = len(layout), sum(layout)
    start = {
        "torchrun": f"torchrun --nnodes {nodes} --nproc-per-node {layout[0]}",
        "slurm": f"srun -N{nodes} -n{ranks} python",
        "mpirun": f"mpirun -n {ranks} python",
    }
    return f"{start.get(launcher, 'python')} -m bench {shlex.join(overrides_for(work))}"


@cache
def _set_by(group: str, option: str) -> Fields:
    path = CONF / group / f"{option}.yaml"
    if not (option.isidentifier() and path.exists()):
        return {}
    text = path.read_text()
    return flat(
        yaml.safe_load(text) if text.startswith("# @package _global_") else {group: yaml.safe_load(text)}
    )


def for_hydra(value: object) -> str:
    value = str(value) if isinstance(value, Path) else value
    if isinstance(value, list | tuple):
        return f"[{','.join(map(for_hydra, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{for_hydra(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return as_typed(value)
    return value if _is_plain(value) else "'" + value.replace("'", r"\'").replace("${", r"\${") + "'"


def _is_plain(text: str) -> bool:
    is_other = re.fullmatch(r"true|false|null|inf|nan|[-+]?[\d_]*\.?[\d_]*(e[-+]?\d+)?", text, re.IGNORECASE)
    return bool(re.fullmatch(r"[\w./:-]+", text, re.ASCII)) and not is_other
