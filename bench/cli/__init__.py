"""The command line. `main` picks the command from commands.py, and turns its errors into an exit status.

Help and bad input must not wait for torch or pandas. So a command imports those only once it has read its
arguments, and does so under `importing()`, where Ctrl-C ends the process cleanly.
"""

import io
import signal
import sys
from collections.abc import Sequence

from bench.cli.commands import COMMANDS
from bench.cli.parser import FLAGS_WITH_VALUES, Answered, Parser
from bench.errors import Exit
from bench.system.console import print_stderr, run_and_report, unfailing_streams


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
    """Run the command that is named by the first word that is neither a flag nor a flag's value."""
    name, rest = "", list(arguments)
    for index, (previous, word) in enumerate(zip(["", *arguments], arguments, strict=False)):
        if word == "--":
            break
        if not word.startswith("-") and previous not in FLAGS_WITH_VALUES:
            if word and word in COMMANDS:
                name = rest.pop(index)
            break
    usage, command = COMMANDS[name]
    try:
        return command(Parser(name, usage, command.__doc__), rest)
    except Answered:
        return Exit.DONE
