"""Single KEY=VALUE settings: how one is read, checked against its key, and explained when it is wrong.

Values follow Hydra's grammar, and OmegaConf converts them to the type that the key declares. A run's config
goes on through hydra_config.py. `check`, `network` and `predict` have no groups and make no sweeps, so
`read_keys` is all that they need.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from bench.config.schema import key_types, keys
from bench.errors import BadInput, as_typed, did_you_mean, listed, near, not_one_of

parse = OverridesParser.create().parse_override

_TYPE_NAMES = {list: "a list", bool: "true or false", int: "a whole number", float: "a number", str: "a name"}
# These hold whole numbers too, though their keys' types do not say so.
_OTHER_COUNTS = {
    *("nodes", "nproc_per_node", "dataset.shape", "link_changes.step", "link_changes.host"),
    *("pace_changes.step", "pace_changes.rank", "decisions.step", "decisions.global_batch"),
}

# Lockstep's names for what the users of other tools ask for, which no likeness of letters would find.
_KEYS_MEANT = {
    **dict.fromkeys(("world_size", "rank", "ranks", "nnodes", "num_nodes"), "nodes"),
    **dict.fromkeys(("amp", "precision", "mixed_precision"), "autocast"),
    **dict.fromkeys(("bandwidth", "rate"), "link"),
    **dict.fromkeys(("delay", "latency"), "link_delay"),
    **dict.fromkeys(("schedule", "lr_schedule", "lr_scheduler"), "decay"),
    **dict.fromkeys(("output", "hydra.run.dir", "hydra.sweep.dir"), "out"),
    "dataset.size": "dataset.samples",
    "model.size": "model.mb",
    "learning_rate": "lr",
    "num_workers": "loader_workers",
    "speed": "paced_speed",
    "zero_stage": "backend.stage",
}
_SETTINGS_MEANT = {
    "backend=diloco": "backend=local_sgd backend.outer_lr=0.7 backend.outer_momentum=0.9",
    **dict.fromkeys(("dtype=bfloat16", "dtype=bf16", "autocast=bf16"), "autocast=bfloat16"),
    **dict.fromkeys(("dtype=float16", "dtype=fp16", "dtype=half", "autocast=fp16"), "autocast=float16"),
    **{f"backend=zero{stage}": f"backend=deepspeed backend.stage={stage}" for stage in (1, 2, 3)},
    **{f"backend={name}": f"transport={name}" for name in ("gloo", "nccl", "mpi")},
    "backend.compression=bfloat16": "backend.compression=bf16",
    "backend.compression=float16": "backend.compression=fp16",
    "device=gpu": "device=cuda",
    "dtype=double": "dtype=float64",
}


def read_keys(
    schema: type, arguments: Sequence[str], command: str, only: Collection[str] = ()
) -> tuple[dict[str, Any], list[Path]]:
    """Return the checked value of each key that was typed, and the other arguments as paths.

    A key of type `str` is taken letter for letter. With `only`, the command takes just those keys.
    """
    types = dict(key_types(schema))
    values, paths = {}, []
    for argument in arguments:
        name, equals, text = argument.lstrip("+").partition("=")
        if only and not (equals and name in only):
            raise BadInput(f"{command} takes only KEY=VALUE for {listed(only)}. Leave {name} out.")
        if equals and types.get(name) is str:
            values[name] = unquoted(text) or getattr(schema, name)
        elif equals and name in types:
            values[name] = _converted(schema, name, text)
        elif not equals or "/" in name or Path(argument).expanduser().exists():  # such as runs/000_seed=1
            paths.append(Path(argument).expanduser())
        else:
            raise unknown_key(argument, list(types), f"python -m bench {command}")
    validate_keys(schema(**values))
    return values, paths


def _converted(schema: type, name: str, text: str) -> Any:
    """Parse one value, and convert it to the type of its key."""
    try:
        parsed = parse(f"{name}={text}")
        if parsed.is_sweep_override():
            raise ValueError("this command makes no sweep")
        node = OmegaConf.structured(schema)
        with read_write(node):
            node[name] = counts_as_ints(name, parsed.value(), dict(key_types(schema)))
        return getattr(OmegaConf.to_object(node), name)
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise wrong_type(schema, name, text, error) from error


def unquoted(text: str) -> str | None:
    """Return the value of a key that is taken letter for letter, without any quotes around all of it."""
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"" and text[0] not in text[1:-1]:
        return text[1:-1]
    return None if text in ("", "null") else text


def counts_as_ints(key: str, value: Any, types: Mapping[str, type]) -> Any:
    """Convert whole floats, as which Hydra and YAML read 1e4, wherever the dotted `key` has a count."""
    if isinstance(value, dict):
        return {name: counts_as_ints(f"{key}.{name}".lstrip("."), v, types) for name, v in value.items()}
    if isinstance(value, list):
        return [counts_as_ints(key, item, types) for item in value]
    is_count = types.get(key) is int or key in _OTHER_COUNTS
    return int(value) if is_count and isinstance(value, float) and value.is_integer() else value


def validate_keys(settings: object) -> None:
    """Refuse a value that is not among its key's choices, or is out of its range."""
    for name, rules, value in keys(settings):
        if value is None:
            continue
        # The types are compared too, since 1 == True.
        if rules.choices and not any(value == c and type(value) is type(c) for c in rules.choices):
            raise unavailable(name, value, map(as_typed, rules.choices))
        if isinstance(value, float) and not math.isfinite(value):
            raise BadInput(f"{name}={value} is not a finite number. Use one, or leave {name} out.")
        if rules.least is not None and value < rules.least:
            raise BadInput(f"{name}={value} is too small. Use {name}={rules.least} or more.")
        if name == "target_accuracy" and 1 < value <= 100:
            raise BadInput(f"{name}={value:g} must be a share, not a percentage. Use {name}={value / 100:g}.")
        if rules.most is not None and value > rules.most:
            raise BadInput(f"{name}={value} is too large. Use {name}={rules.most} or less.")


def unavailable(name: str, value: object, choices: Iterable[str]) -> BadInput:
    """Return the error for a value that is none of the choices, with a guess at the setting meant."""
    return not_one_of(name, value, choices, _SETTINGS_MEANT.get(f"{name}={value}".lower()))


def unknown_key(override: str, known: Sequence[str], command: str) -> BadInput:
    """Return the error for an unknown key. It offers our word for it, or another group's, or one like it."""
    name = override.lstrip("+~").partition("=")[0]
    group, dot, last = name.rpartition(".")
    meant = [key for key in known if key == _KEYS_MEANT.get(name)]
    elsewhere = [key for key in known if key.rpartition(".")[2] == last]
    # Compare without the group's name, which would make all its keys look alike.
    siblings = [key.removeprefix(group + dot) for key in known if key.startswith(group + dot)]
    guess = did_you_mean(meant or elsewhere or [group + dot + key for key in near(last, siblings)])
    return BadInput(f"{override}: there is no key '{name}'.{guess} {command} --help lists the keys.")


def wrong_type(schema: type, name: str, value: str, error: BaseException) -> BadInput:
    """Return the error for a value that could not be converted to its key's type."""
    choices = next(rules.choices for key, rules, _ in keys(schema()) if key == name)
    if choices:
        wanted = f"one of: {', '.join(map(as_typed, choices))}"
    else:
        wanted = _TYPE_NAMES.get(dict(key_types(schema))[name], "one value, or a list in brackets")
    return BadInput(f"{name}={value}: {first_line(error)}. Use {wanted}.")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
