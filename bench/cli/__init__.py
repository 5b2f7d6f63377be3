"""The command line. `main` picks the command, parses its arguments, and turns its errors into a status.

- commands.py has the table of commands, and all of them but `predict`, which is in predict.py.
- execute.py carries out a request to train. sweep.py launches its runs, and study_lines.py those lines of a
  study that are not runs. resume.py rebuilds the request from a folder.
- help.py writes `--help`.

Help and bad input must not wait for torch or pandas. So a command imports those only once it has read its
arguments, and does so under `importing()`, where Ctrl-C ends the process cleanly.
"""

import argparse
import io
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from bench import __version__
from bench.cli.commands import COMMANDS, FLAGS_WITH_VALUES
from bench.cli.help import help_text
from bench.errors import BadInput, Exit
from bench.system.console import print_stderr, run_and_report, unfailing_streams


class _Parser(argparse.ArgumentParser):
    """A parser whose errors are bad input like any other, of one line that names the fix."""

    def error(self, message: str) -> NoReturn:
        if "--build" in message.split():
            raise BadInput("--build belongs to doctor. Run: python -m bench doctor --build")
        hint = " Settings are written KEY=VALUE." if "KEY=VALUE" in self.format_usage() else ""
        raise BadInput(f"{message}.{hint} See {self.prog} --help.")


def main(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit status."""
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # as it is under nohup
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
    parser = _Parser(
        f"python -m bench {name}".strip(),
        description=command.run.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        conflict_handler="resolve",
    )
    command.add_arguments(parser)
    if command.takes_script:
        end = arguments.index("--") if "--" in arguments else len(arguments)
        parser.set_defaults(script=arguments[end + 1 :])
        del arguments[end:]
    try:
        options = parser.parse_intermixed_args(arguments)
    except SystemExit:  # argparse has printed the command's help
        return Exit.DONE
    if getattr(options, "help", False):
        usages = (f"python -m bench {each.usage:<36}{each.run.__doc__}" for each in COMMANDS.values())
        print("usage: " + "\n       ".join(usages), help_text(options.config_dir), sep="\n\n")
        return Exit.DONE
    if getattr(options, "version", False):
        print(f"Lockstep {__version__}")
        return Exit.DONE
    return Exit(command.run(options))


def _pop_command(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """Split off the command's name, which is the first word that is neither a flag nor a flag's value."""
    for index, (previous, word) in enumerate(zip(["", *arguments], arguments, strict=False)):
        if not word.startswith("-") and previous not in FLAGS_WITH_VALUES:
            if word and word in COMMANDS:
                return word, [*arguments[:index], *arguments[index + 1 :]]
            break
    return "", list(arguments)
