"""The command line."""

import argparse
import dataclasses
import gc
import io
import os
import re
import signal
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

import yaml

from bench import __version__
from bench.config.help import help_text
from bench.config.request import Request
from bench.errors import BadInput, Exit
from bench.launch.cluster.membership import detect, of_a_server
from bench.system.exit_status import run_and_report
from bench.system.progress import print_stderr
from bench.system.signals import importing
from bench.system.streams import unfailing_streams

# Thousands of records are millions of objects, which Python would search for cycles again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. Settings are written KEY=VALUE; python -m bench --help lists them.")


class _Plain(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. See {self.prog} --help.")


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
    command, rest = "".join(arguments[:1]), arguments[1:]
    if command == "predict":
        with importing():
            from bench.cli.predict import predict

        return predict(rest)
    if command in ("report", "compare"):
        return _report(rest) if command == "report" else _compare(rest)
    return _train(arguments)


def _report(arguments: Sequence[str]) -> Exit:
    with importing():
        from bench.report.publish import report

    parser = _Plain(
        "python -m bench report", description="Tables, plots and a page from all records under DIR."
    )
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    parser.add_argument("--out", type=Path, default=Path("report"), metavar="DIR", help="by default report/")
    options = parser.parse_intermixed_args(arguments)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    return report(options.folders, options.out.expanduser())


def _compare(arguments: Sequence[str]) -> Exit:
    with importing():
        from bench.report.compare import compare

    parser = _Plain(
        "python -m bench compare", description="Did A and B train the same model, and is one faster?"
    )
    for name in ("A", "B"):
        parser.add_argument(name, type=Path, help="the folder of a run, or of several")
    parser.add_argument("--threshold", help="such as 5%%: exit 4 if B is detectably slower by more than this")
    options = parser.parse_intermixed_args(arguments)
    if options.threshold is None:
        return compare(options.A, options.B, None)
    if not (percent := re.fullmatch(r"(\d\d?(?:\.\d+)?)%", options.threshold)):
        raise BadInput(
            f"--threshold {options.threshold} is not a percentage below 100. Write --threshold 5%, say."
        )
    return compare(options.A, options.B, float(percent[1]) / 100)


def _train(arguments: Sequence[str]) -> Exit:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("-cd", "--config-dir", type=Path)
    parser.add_argument("--version", action="store_true")
    parser.add_argument("--build", action="store_true")
    options = parser.parse_intermixed_args(arguments)
    overrides, config_dir = options.overrides, options.config_dir
    if config_dir and not config_dir.is_dir():
        raise BadInput(f"--config-dir {config_dir} is not a folder. Give the one that holds experiment/.")
    if options.help or options.version:
        print(help_text(config_dir) if options.help else f"Lockstep {__version__}")
        return Exit.DONE
    command = overrides.pop(0) if overrides[:1] in (["doctor"], ["server"], ["contract"]) else None
    if options.build and command != "doctor":
        raise BadInput("--build belongs to doctor. Run: python -m bench doctor --build")
    address = overrides.pop(0) if command == "server" and overrides and "=" not in overrides[0] else None
    request = Request.of(overrides, options.multirun, config_dir)
    if command == "contract":
        with importing():
            from bench.cli.contract import examine_contract

        return examine_contract(request.config)
    membership = of_a_server(address, os.environ) if command == "server" else detect(os.environ)
    if options.cfg:
        configs = [dataclasses.asdict(variant.config) for variant in request.settled().variants]
        print(yaml.safe_dump_all(configs, sort_keys=False), end="")
        return Exit.DONE
    if membership is None:
        request.settled()  # since importing torch takes seconds, and a mistake should not wait for it

    if command == "doctor":
        with importing():
            from bench.cli.doctor import examine

        return examine(request.settled().config, membership, options.build)
    with importing():
        from bench.cli.train import execute_request
        from bench.launch.cluster.joining import take_part
        from bench.launch.launcher import Launcher

    if membership:
        return take_part(membership, request, partial(execute_request, request))
    return execute_request(request, Launcher())
