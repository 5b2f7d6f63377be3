"""The command line. `main` picks the command from commands.py, and turns its errors into an exit status.

Help and bad input must not wait for torch or pandas. So a command imports those only once it has read its
arguments, and does so under `importing()`, where Ctrl-C ends the process cleanly.
"""

import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress

from bench.cli import document
from bench.cli.commands import COMMANDS
from bench.cli.parser import Answered, Parser, command_in, with_info_topic, without_flag
from bench.errors import BadInput, Exit, format_error
from bench.records.formats import Json
from bench.records.privacy import hide_words
from bench.system.console import UnfailingStream, print_stderr, run_and_report, unfailing_streams
from bench.system.membership import detect
from bench.system.signals import last_words, stop_signals_deferred


def main(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit status."""
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(stop, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label may have letters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    words = without_flag(document.FLAG, arguments)
    name, rest = command_in(with_info_topic(words), COMMANDS)
    document.begin()
    with unfailing_streams() as output:
        if len(words) < len(arguments):
            with document.take_standard_output() as taken, redirect_stdout(sys.stderr):
                output = UnfailingStream(taken)
                status = _run_for_programs(name, rest, output)
        else:
            status = _run(name, rest)
            output.flush()
        # A reader that has left wanted no more, but a file that is cut short must not pass for whole.
        if output.error and not isinstance(output.error, BrokenPipeError):
            print_stderr(f"error: standard output could not be written: {output.error.strerror}.")
            return status or Exit.FAILED
    return status


def _run(name: str, arguments: list[str]) -> Exit:
    """Run a command, and print any error that ends it."""
    usage, command = COMMANDS[name]

    def run() -> Exit:
        with document.noting_errors(), suppress(Answered):
            return command(Parser(name, usage, command.__doc__), arguments)
        return Exit.DONE

    return run_and_report(run)[0]


def _run_for_programs(name: str, arguments: list[str], output: UnfailingStream) -> Exit:
    """Run a command, and write its document to `output` however it ends."""

    def write(status: Exit, fields: Json) -> None:
        if not _is_follower(name):
            output.write(document.as_text(name or "run", status, fields))
            output.flush()

    hide_words(arguments)  # an error may quote them before any config is composed
    status = Exit.FAILED
    try:
        with last_words(lambda: write(Exit.FAILED, {"error": document.INTERRUPTED})):
            status = _run(name, arguments)
        with suppress(KeyboardInterrupt), stop_signals_deferred():  # the work is done, and its status stands
            write(status, document.collected())
    except Exception as bug:
        traceback.print_exc()
        status = status or Exit.FAILED
        write(status, {"error": format_error(bug)})
    return status


def _is_follower(name: str) -> bool:
    """Return whether rank 0 prints this job's document. A launcher joins the output of all ranks."""
    with suppress(BadInput):
        membership = detect(os.environ)
        return name in ("", "network") and bool(membership and membership.index)
    return False
