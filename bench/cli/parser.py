"""The parser of a command's arguments, and the text of `--help`, which lists the schema's keys."""

import textwrap
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NoReturn

from bench import __version__
from bench.config.hydra_config import compose, group_options
from bench.config.schema import GROUPS, keys
from bench.errors import BadInput, as_typed

FLAGS_WITH_VALUES = ("-c", "--cfg", "-cd", "--config-dir")
_OPENING = """\
Lockstep trains one model under a data-parallel backend, and tells you whether it is the same model
that one process would train from the same micro-batches, and how fast that went.

  python -m bench                                         two DDP ranks on real MNIST digits
  python -m bench backend=byteps nodes=2                  the same under BytePS, built on first use
  python -m bench -m backend=allreduce,ddp nodes=1,2,4    a sweep, ending in one table
  python -m bench -m backend=ddp,bucketed -- train.py     your own script, as it is, under each backend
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


class Answered(Exception):
    """Ends a command with status 0, since a flag such as `--help` has printed all that was asked for."""


class Parser(ArgumentParser):
    """A parser whose errors are bad input like any other, of one line that names the fix."""

    def __init__(self, command: str, usage: str, description: str | None) -> None:
        super().__init__(
            f"python -m bench {command}".strip(),
            f"%(prog)s {usage.replace('%', '%%')}",
            description,
            formatter_class=RawDescriptionHelpFormatter,
            conflict_handler="resolve",
        )

    def error(self, message: str) -> NoReturn:
        if "--build" in message.split():
            raise BadInput("--build belongs to doctor. Run: python -m bench doctor --build")
        hint = " Settings are written KEY=VALUE." if "KEY=VALUE" in self.format_usage() else ""
        raise BadInput(f"{message}.{hint} See {self.prog} --help.")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise Answered

    def parse_run(self, arguments: list[str]) -> Namespace:
        """Parse a run's keys, as `overrides`, the flags that Hydra's users know, and any `script`."""
        arguments, script = split_at_script(arguments)
        self.allow_abbrev = False
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
        self.add_argument("-h", "--help", action="store_true")
        self.add_argument("-m", "--multirun", action="store_true")
        self.add_argument("-c", "--cfg", choices=["job"])
        self.add_argument("-cd", "--config-dir", type=Path)
        self.add_argument("--version", action="version", version=f"Lockstep {__version__}")
        options = self.parse_intermixed_args(arguments, Namespace(script=script))
        if options.config_dir and not options.config_dir.is_dir():
            raise BadInput(f"{options.config_dir} is not a folder. Give --config-dir one with experiment/.")
        return options

    def parse_settings(self, arguments: list[str], defaults: object, only: Collection[str] = ()) -> list[str]:
        """Return the KEY=VALUE arguments of a command with keys of its own, which its `--help` lists."""
        self.add_argument("settings", nargs="*", metavar="KEY=VALUE")
        self.epilog = "\n".join(["keys, with their defaults:", *_key_lines(defaults, only)])
        return list(self.parse_intermixed_args(arguments).settings)


def split_at_script(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the words before `--`, which are Lockstep's, and those after it, which are a script's."""
    if "--" not in arguments:
        return arguments, []
    end = arguments.index("--")
    if not arguments[end + 1 :]:
        raise BadInput("Nothing follows --. Give a script and its arguments there, as in: -- train.py")
    return arguments[:end], arguments[end + 1 :]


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


def _key_lines(defaults: object, only: Collection[str] = ()) -> Iterator[str]:
    for name, rules, value in keys(defaults):
        if only and name not in only:
            continue
        choices = f" ({', '.join(map(as_typed, rules.choices))})" if len(rules.choices) > 1 else ""
        left = f"  {name}={as_typed(value)}".ljust(31) + " "
        yield textwrap.fill(rules.help + choices, 100, initial_indent=left, subsequent_indent=" " * 32)
