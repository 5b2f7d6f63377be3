"""The text of `--help`. The lists of keys and options are written from the schema and from conf/."""

import textwrap
from argparse import ArgumentParser
from collections.abc import Collection, Iterator
from pathlib import Path

from bench.config.hydra_config import compose, group_options
from bench.config.schema import GROUPS, keys
from bench.errors import as_typed

_OPENING = """\
Lockstep trains one model under a data-parallel backend, and tells you whether it is the same model
that one process would train from the same micro-batches, and how fast that went.

  python -m bench                                         two DDP ranks on real MNIST digits
  python -m bench backend=byteps nodes=2                  the same under BytePS, built on first use
  python -m bench -m backend=allreduce,ddp nodes=1,2,4    a sweep, ending in one table
  python -m bench model=resnet18 dataset=cifar10 steps=50
  python -m bench model=custom model.factory=my_models:build
  python -m bench fault=sum_not_mean                      see a mistake caught
  python -m bench experiment=faults                       a packaged study
  python -m bench resume=runs/NAME                        resume a run or a sweep that was stopped
  torchrun --nnodes 2 ... -m bench backend=byteps         or srun: the layout is the launcher's

  -m, --multirun      run every combination of comma-separated values
  --cfg job           print the whole config, and stop
  --config-dir DIR    also look in DIR for files such as experiment/NAME.yaml
  --version
"""

_CLOSING = """\
A run's folder holds run.json, steps.csv, loss.png and a log for each process.
Exit status: 0 done, 1 a run failed, diverged or was interrupted, 2 bad input,
3 the verdict is `different`, 4 a study's claim failed, compare found B slower, or network an outlier,
5 the verdict is `unchecked`."""


def help_text(config_dir: Path | None) -> str:
    """Return the main help: some examples, each group's options, and all other keys."""
    lines = [_OPENING]
    config = compose()
    for group in GROUPS:
        default = getattr(config, group).name
        lines.append(f"{group}=" + (f"  (default {default})" if default else ""))
        lines += [f"  {name:<20}{text}" for name, text in group_options(group, config_dir).items()]
    lines.append("\nOther keys, with their defaults:")
    return "\n".join([*lines, *_key_lines(config), "", _CLOSING])


def add_keys(parser: ArgumentParser, defaults: object, only: Collection[str] = ()) -> None:
    """Let a command take KEY=VALUE arguments, as `options.settings`, and list the keys in its help."""
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.epilog = "\n".join(["keys, with their defaults:", *_key_lines(defaults, only)])


def _key_lines(defaults: object, only: Collection[str] = ()) -> Iterator[str]:
    for name, rules, value in keys(defaults):
        if only and name not in only:
            continue
        choices = f" ({', '.join(map(as_typed, rules.choices))})" if len(rules.choices) > 1 else ""
        left = f"  {name}={as_typed(value)}".ljust(31) + " "
        yield textwrap.fill(rules.help + choices, 100, initial_indent=left, subsequent_indent=" " * 32)
