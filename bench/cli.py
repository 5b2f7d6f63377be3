"""The command line."""

import argparse
import dataclasses
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import yaml

from bench import __version__
from bench.config.compose import Variant, compose, study_variants, sweep
from bench.config.help import help_text
from bench.errors import BadInput, Exit
from bench.progress import tell


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. Settings are written KEY=VALUE; python -m bench --help lists them.")


def main(arguments: Sequence[str]) -> int:
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, signal.default_int_handler)
    try:
        status = _run(arguments)
        sys.stdout.flush()
        return status
    except BadInput as error:
        tell(f"error: {error}")
        return Exit.BAD_INPUT
    except KeyboardInterrupt:
        tell("Interrupted.")
        return Exit.FAILED
    except BrokenPipeError:  # as in `python -m bench --help | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.FAILED


def _run(arguments: Sequence[str]) -> Exit:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("-cd", "--config-dir", type=Path)
    parser.add_argument("--version", action="store_true")
    options = parser.parse_intermixed_args(arguments)
    overrides, config_dir = options.overrides, options.config_dir
    if config_dir and not config_dir.is_dir():
        raise BadInput(f"--config-dir {config_dir} is not a folder. Give the one that holds experiment/.")
    if options.help or options.version:
        print(help_text(config_dir) if options.help else f"Lockstep {__version__}")
        return Exit.DONE

    variants = sweep(overrides, config_dir) if options.multirun else [Variant(compose(overrides, config_dir))]
    config = variants[0].config
    if options.cfg:
        print(yaml.safe_dump_all([dataclasses.asdict(v.config) for v in variants], sort_keys=False), end="")
        return Exit.DONE
    studied = {v.config.experiment.name for v in variants if getattr(v.config.experiment, v.config.size)}
    if studied:
        if len({(v.config.experiment.name, v.config.size) for v in variants}) > 1:
            raise BadInput("An experiment is a sweep of its own. Give one experiment and size at a time.")
        variants = study_variants(config, overrides, config_dir)

    # Only now, since importing torch takes seconds and a mistyped key should not wait for it.
    from bench import commands

    if studied:
        return commands.run_study(variants)
    return commands.run_sweep(variants) if options.multirun else commands.run_one(config)
