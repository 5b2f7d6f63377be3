"""The parser of a command's arguments, and the text of `--help`, which lists the schema's keys."""

import textwrap
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NoReturn

from bench import __version__
from bench.config.hydra_config import compose, group_options
from bench.config.own_files import PRIMARY, config_file
from bench.config.schema import GROUPS, keys
from bench.errors import BadInput, as_typed

FLAGS_WITH_VALUES = (
    *("-c", "--cfg", "-p", "--package", "-i", "--info"),
    *("-cd", "--config-dir", "-cp", "--config-path", "-cn", "--config-name"),
)
FLAG_CHOICES = {
    "--cfg": ("job", "hydra", "all"),
    "--info": ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath"),
}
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
  --json              with any command: print one JSON document, and all else to standard error
  --cfg job           print the whole config, or with -p KEY one part of it, and stop
  --info [TOPIC]      print how Hydra composes it, and stop
  --config-dir DIR    also look in DIR for files such as experiment/NAME.yaml
  --config-name NAME  start from your own NAME.yaml, in that DIR or here
  -sc install=bash    tab completion, as in: eval "$(lockstep -sc install=bash)"; also zsh and fish
  --version

`lockstep` is short for `python -m bench`. ~KEY, hydra.run.dir and hydra.sweep.dir work as in Hydra.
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
            f"%(prog)s [--json] {usage.replace('%', '%%')}",
            description,
            formatter_class=RawDescriptionHelpFormatter,
            conflict_handler="resolve",
        )

    def error(self, message: str) -> NoReturn:
        if "--build" in message.split():
            raise BadInput("--build belongs to doctor. Run: python -m bench doctor --build")
        if "--experimental-rerun" in message:
            raise BadInput(
                "--experimental-rerun takes a pickle of Hydra's. Use replay=DIR with a run's folder."
            )
        hint = " Settings are written KEY=VALUE." if "KEY=VALUE" in self.format_usage() else ""
        raise BadInput(f"{message}.{hint} See {self.prog} --help.")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise Answered

    def parse_run(self, arguments: list[str]) -> Namespace:
        """Parse a run's keys, as `overrides`, the flags that Hydra's users know, and any `script`."""
        arguments, script = split_at_script(arguments)
        self.allow_abbrev = False
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
        self.add_argument("-h", "--help", "--hydra-help", action="store_true")
        self.add_argument("-m", "--multirun", action="store_true")
        self.add_argument("-r", "--run", action="store_false", dest="multirun", default=False)
        self.add_argument("-c", "--cfg", choices=FLAG_CHOICES["--cfg"])
        self.add_argument("--resolve", action="store_true")
        self.add_argument("-p", "--package")
        self.add_argument("-i", "--info", choices=FLAG_CHOICES["--info"])
        self.add_argument("-cd", "--config-dir", type=Path)
        self.add_argument("-cp", "--config-path", type=Path)
        self.add_argument("-cn", "--config-name")
        self.add_argument("-sc", "--shell-completion", action="store_true")
        self.add_argument("--version", action="version", version=f"Lockstep {__version__}")
        options = self.parse_intermixed_args(arguments, Namespace(script=script))
        if (options.resolve or options.package) and not (options.cfg or options.help):
            flag = "--resolve" if options.resolve else "--package"
            raise BadInput(f"{flag} says how the config is printed. Add --cfg job, or leave it out.")
        options.config_dir, options.config_name = _own_files(options)
        return options

    def parse_settings(self, arguments: list[str], defaults: object, only: Collection[str] = ()) -> list[str]:
        """Return the KEY=VALUE arguments of a command with keys of its own, which its `--help` lists."""
        self.add_argument("settings", nargs="*", metavar="KEY=VALUE")
        self.epilog = "\n".join(["keys, with their defaults:", *_key_lines(defaults, only)])
        return list(self.parse_intermixed_args(arguments).settings)


def _own_files(options: Namespace) -> tuple[Path | None, str | None]:
    """Return the folder of the user's config files, and the name of their primary config if they have one."""
    folder, name = options.config_dir or options.config_path, options.config_name
    if options.config_path and folder != options.config_path:
        raise BadInput("--config-dir and --config-path name two folders. Keep your files in one.")
    if folder and not folder.is_dir():
        raise BadInput(f"{folder} is not a folder. Give --config-dir one with experiment/.")
    if name is None:
        return folder, PRIMARY if options.config_path and config_file(folder, PRIMARY) else None
    found = config_file(folder or Path(), name)
    if found and folder and found.is_relative_to(folder) and not Path(name).is_absolute():
        return folder, name
    if found:
        return found.parent, found.name
    if name.removesuffix(".yaml") == PRIMARY:
        return folder, None
    where = folder or "the working folder"
    raise BadInput(
        f"--config-name {name}: {where} has no such YAML file. Give its folder as --config-dir DIR."
    )


def command_in(arguments: Sequence[str], commands: Collection[str]) -> tuple[str, list[str]]:
    """Return the command, and the other words. It is the first that is neither a flag nor a flag's value."""
    index = first_plain_word(arguments)
    if index is None or not arguments[index] or arguments[index] not in commands:
        return "", list(arguments)
    return arguments[index], [*arguments[:index], *arguments[index + 1 :]]


def first_plain_word(arguments: Sequence[str]) -> int | None:
    pairs = enumerate(pairwise(["", *_ours(arguments)]))
    return next(
        (n for n, (before, word) in pairs if word[:1] != "-" and before not in FLAGS_WITH_VALUES), None
    )


def without_flag(flag: str, arguments: Sequence[str]) -> list[str]:
    ours = _ours(arguments)
    return [*(word for word in ours if word != flag), *arguments[len(ours) :]]


def _ours(arguments: Sequence[str]) -> list[str]:
    """Return the words before any `--`. Those after it are a script's, whatever they look like."""
    return list(takewhile(lambda word: word != "--", arguments))


def with_info_topic(arguments: Sequence[str]) -> list[str]:
    """Give a bare `--info` its topic, so that the next word may be a command or a setting."""
    words = list(arguments)
    for index, word in enumerate(_ours(arguments)):
        following = "".join(arguments[index + 1 : index + 2])
        if word in ("-i", "--info") and following not in FLAG_CHOICES["--info"]:
            words[index] = "--info=all"
    return words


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
