"""The entry points of `python -m bench` and `lockstep`. Ctrl-C is handled from before any slow import."""

import os
import sys
from contextlib import suppress

from bench.system.signals import ignore_stop_signals, importing


def run() -> int:
    """Run this process's command line, and return its exit status."""
    with importing():
        from bench.cli import main

    status = main(sys.argv[1:])
    ignore_stop_signals()
    return status


def console_script() -> int:
    """Run with the path that `python -m` gives, on which the user's factories are found.

    This package is imported by now, so a bench.py in the working folder cannot take its place.
    """
    if not sys.flags.safe_path:
        with suppress(FileNotFoundError):  # the folder was deleted
            sys.path[0] = os.getcwd()  # noqa: PTH109 (pathlib is a slow import)
    return run()


if __name__ == "__main__":
    sys.exit(run())
