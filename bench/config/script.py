"""The config of a run that trains the user's own script, and not one of our models in our loop.

The keys keep their meaning. One that only our own loop can honour is refused, since it would have no effect.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from bench.config.fields import differences, dotted, with_overrides
from bench.config.launch_line import read_line
from bench.config.schema import Config
from bench.errors import BadInput, as_typed

DEFAULT_STEPS = 30
NAME = "script"  # of the model, the data set, the loss and the optimizer, which are all the script's own
_OWN_GROUPS = ("model", "dataset", "loss", "optimizer")
# Besides those of the group `backend`.
_KEYS = {
    *("nodes", "nproc_per_node", "servers", "launcher", "link", "link_delay", "interface", "network"),
    *("paced", "paced_speed", "pace_changes", "time_scale", "device", "gpus", "transport", "threads"),
    *("steps", "seed", "reduction", "check", "expect", "tensorboard", "profile"),
    *("out", "label", "timeout", "resume", "replay", "repeats", "dry_run", "in_place", "script"),
}


def applies_to_scripts(key: str) -> bool:
    """Return whether a run of a script honours this dotted key."""
    return key in _KEYS or key.partition(".")[0] == "backend"


def script_name(words: Sequence[str]) -> str:
    """Return what titles and tables call the script in these words: its file's name, or how they begin."""
    parts = [part for word in words for part in word.split()]
    file = next((part for part in parts if part.endswith((".py", ".sh"))), None)
    return file.rpartition("/")[2] if file else " ".join(parts[:2])


def with_script(config: Config, words: Sequence[str], typed: Collection[str], usual: Config) -> Config:
    """Return the config of a run of `words`, which followed `--`. `usual` is what no keys would give."""
    read_line(words)
    changed = differences(dotted(config), dotted(usual))
    refuse_keys_of_our_loop(config, [*sorted(typed), *changed])
    config = with_overrides(config, {f"{group}.name": NAME for group in _OWN_GROUPS})
    return replace(config, script=list(words), steps=config.steps or DEFAULT_STEPS)


def refuse_keys_of_our_loop(config: Config, keys: Sequence[str]) -> None:
    values = dotted(config)
    for key in keys:
        if not applies_to_scripts(key):
            value = as_typed(values.get(key, values.get(f"{key}.name")))
            fix = "Use steps=N" if key == "epochs" else "Set it in the script, or by its arguments after --"
            raise BadInput(f"{key}={value} is for Lockstep's own training loop, not for a script's. {fix}.")
