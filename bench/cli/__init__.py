"""The command line. A command is a module with `USAGE`, `add_arguments(parser)` and `run(options)`.

These modules import torch only inside `run`, under `importing()`: help and bad input must not wait for it.
A command that sets the default `script=[]` gets there, unparsed, all that follows `--`.
"""

import argparse
import io
import signal
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from bench import __version__
from bench.cli import check, compare, contract, doctor, network, predict, report, server, train
from bench.config.help import help_text
from bench.errors import BadInput, Exit
from bench.system.exit_status import run_and_report
from bench.system.progress import print_stderr
from bench.system.streams import unfailing_streams

COMMANDS: dict[str, ModuleType] = {
    "": train,
    "check": check,
    "report": report,
    "compare": compare,
    "network": network,
    "predict": predict,
    "contract": contract,
    "doctor": doctor,
    "server": server,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        hint = " Settings are written KEY=VALUE." if "KEY=VALUE" in self.format_usage() else ""
        raise BadInput(f"{message}.{hint} See {self.prog} --help.")


def main(arguments: Sequence[str]) -> int:
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label may have letters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    with unfailing_streams() as output:
        status, _ = run_and_report(lambda: _run(arguments))
        output.flush()
        # A reader that has left wanted no more, but a file that is cut short must not pass for whole.
        if output.error and not isinstance(output.error, BrokenPipeError):
            print_stderr(f"error: standard output could not be written: {output.error.strerror}.")
            return status or Exit.FAILED
    return status


def _run(arguments: Sequence[str]) -> Exit:
    name, arguments = _pop_command(arguments)
    command = COMMANDS[name]
    prog = f"python -m bench {name}".strip()
    parser = _Parser(prog, description=command.__doc__, conflict_handler="resolve")
    command.add_arguments(parser)
    if parser.get_default("script") is not None and "--" in arguments:
        end = arguments.index("--")
        parser.set_defaults(script=arguments[end + 1 :])
        del arguments[end:]
    try:
        options = parser.parse_intermixed_args(arguments)
    except SystemExit:  # argparse has printed the command's help
        return Exit.DONE
    if getattr(options, "help", False):
        print(_usage(), help_text(options.config_dir), sep="\n\n")
    elif getattr(options, "version", False):
        print(f"Lockstep {__version__}")
    else:
        return Exit(command.run(options))
    return Exit.DONE


def _pop_command(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """The command is the first word that is neither a flag nor a flag's value."""
    for index, (previous, word) in enumerate(zip(["", *arguments], arguments, strict=False)):
        if not word.startswith("-") and previous not in train.FLAGS_WITH_VALUES:
            if word and word in COMMANDS:
                return word, [*arguments[:index], *arguments[index + 1 :]]
            break
    return "", list(arguments)


def _usage() -> str:
    lines = (f"python -m bench {module.USAGE:<36}{module.__doc__}" for module in COMMANDS.values())
    return "usage: " + "\n       ".join(lines)
