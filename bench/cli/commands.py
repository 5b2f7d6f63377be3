"""The table of commands, and for most of them their arguments and what they do. The nameless one trains.

To add a command, write its two functions, and give it a row in `COMMANDS` and one in help.py's `USAGES`.
"""

import dataclasses
import gc
import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import yaml

from bench.cli import network, predict
from bench.cli.help import add_keys
from bench.config.check import CheckConfig, read_check
from bench.config.request import Request
from bench.errors import BadInput, Exit
from bench.launch.cluster.membership import Membership, detect, server_membership
from bench.launch.folder import refuse_if_taken
from bench.system.signals import importing

FLAGS_WITH_VALUES = ("-c", "--cfg", "-cd", "--config-dir")
# Thousands of records are millions of objects, which Python would search for cycles again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000


@dataclass(frozen=True)
class Command:
    """One command of `python -m bench`."""

    run: Callable[[Namespace], Exit]
    add_arguments: Callable[[ArgumentParser], None]
    takes_script: bool = False  # if so, `options.script` gets all that follows `--`, unparsed


def add_run_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of a command that takes a run's keys, and the flags that Hydra's users know."""
    parser.allow_abbrev = False
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("-cd", "--config-dir", type=_config_dir)
    parser.add_argument("--version", action="store_true")


def _config_dir(text: str) -> Path:
    if not Path(text).is_dir():
        raise BadInput(f"--config-dir {text} is not a folder. Give the one that holds experiment/.")
    return Path(text)


def _request(options: Namespace) -> Request:
    return Request.of(options.overrides, options.multirun, options.config_dir)


def _print_configs(request: Request) -> Exit:
    configs = [dataclasses.asdict(variant.config) for variant in request.resolved().variants]
    print(yaml.safe_dump_all(configs, sort_keys=False), end="")
    return Exit.DONE


def _train(options: Namespace) -> Exit:
    return _launch(options, detect(os.environ))


def _server(options: Namespace) -> Exit:
    has_address = options.overrides and "=" not in options.overrides[0]
    return _launch(options, server_membership(options.overrides.pop(0) if has_address else None, os.environ))


def _launch(options: Namespace, membership: Membership | None) -> Exit:
    """Carry out a request to train, alone or as this member of a job on a cluster."""
    request = _request(options)
    if options.cfg:
        return _print_configs(request)
    if membership is None:
        request.resolved()  # since importing torch takes seconds, and a mistake should not wait for it
    with importing():
        from bench.cli.execute import execute_request
        from bench.launch.cluster.joining import join_job
        from bench.launch.launcher import Launcher

    if membership:
        return join_job(membership, request, partial(execute_request, request))
    return execute_request(request, Launcher())


def _contract(options: Namespace) -> Exit:
    config = _request(options).config
    with importing():
        from bench.launch.contract import run_contract

    return run_contract(config)


def _add_doctor_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--build", action="store_true")


def _doctor(options: Namespace) -> Exit:
    request = _request(options)
    membership = detect(os.environ)
    if options.cfg:
        return _print_configs(request)
    config = request.resolved().config
    with importing():
        from bench.launch.doctor import run_doctor

    return run_doctor(config, membership, options.build)


def _add_check_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [KEY=VALUE ...] -- SCRIPT [ARGUMENTS]   (or: -- -m MODULE [ARGUMENTS])"
    add_keys(parser, CheckConfig())


def _check(options: Namespace) -> Exit:
    config = read_check(options.settings, options.script)
    refuse_if_taken(Path(config.out or "runs/new").expanduser())
    with importing():
        from bench.launch.script.check import check_script
        from bench.report.checks import format_check

    folder, record = check_script(config, options.script)
    print(format_check(record, folder))
    return record.exit_status


def _add_report_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="all records under it are read")
    parser.add_argument("--out", type=Path, default=Path("report"), metavar="DIR", help="by default report/")


def _report(options: Namespace) -> Exit:
    with importing():
        from bench.report.publish import report

    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    return report(options.folders, options.out.expanduser())


def _add_compare_arguments(parser: ArgumentParser) -> None:
    for name in ("A", "B"):
        parser.add_argument(name, type=Path, help="the folder of a run, or of several")
    gate = "such as 5%%: exit 4 if B is detectably slower by more than this"
    parser.add_argument("--threshold", type=_threshold, help=gate)


def _threshold(text: str) -> float:
    if not re.fullmatch(r"\d\d?(\.\d+)?%", text):
        raise BadInput(f"--threshold {text} is not a percentage below 100. Write --threshold 5%, say.")
    return float(text.removesuffix("%")) / 100


def _compare(options: Namespace) -> Exit:
    with importing():
        from bench.report.compare import compare

    return compare(options.A, options.B, options.threshold)


COMMANDS = {
    "": Command(_train, add_run_arguments),
    "check": Command(_check, _add_check_arguments, takes_script=True),
    "report": Command(_report, _add_report_arguments),
    "compare": Command(_compare, _add_compare_arguments),
    "network": Command(network.run, network.add_arguments),
    "predict": Command(predict.run, predict.add_arguments),
    "contract": Command(_contract, add_run_arguments),
    "doctor": Command(_doctor, _add_doctor_arguments),
    "server": Command(_server, add_run_arguments),
}
