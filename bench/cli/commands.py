"""The table of commands, and for most of them their arguments and what they do. The nameless one trains.

To add a command, write its two functions, and give it a row in `COMMANDS`.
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
from typing import TYPE_CHECKING

import yaml

from bench.cli import predict
from bench.cli.help import add_keys
from bench.config.check import CheckConfig, read_check
from bench.config.fields import with_overrides
from bench.config.hydra_config import Variant, single
from bench.config.overrides import read_keys
from bench.config.request import Kind, Request
from bench.config.schema import NETWORK_KEYS, Config
from bench.errors import BadInput, Exit, plural
from bench.launch.cluster.membership import Membership, detect, server_membership
from bench.launch.folder import new_folder, refuse_if_taken
from bench.records.privacy import hide_arguments
from bench.system.console import print_stderr
from bench.system.signals import importing

if TYPE_CHECKING:
    from bench.launch.deployment import Launcher

_NETWORK_PLOT = "network.png"
FLAGS_WITH_VALUES = ("-c", "--cfg", "-cd", "--config-dir")
# Thousands of records are millions of objects, which Python would search for cycles again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000


@dataclass(frozen=True)
class Command:
    """One command of `python -m bench`."""

    run: Callable[[Namespace], Exit]  # its docstring describes the command in `--help`
    usage: str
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


def _launch(request: Request, membership: Membership | None, work: Callable[["Launcher"], Exit]) -> Exit:
    """Do `work` on this machine, or join the cluster's job, whose lead then does it."""
    with importing():
        from bench.launch.cluster.joining import join_job
        from bench.launch.deployment import Launcher

    return join_job(membership, request, work) if membership else work(Launcher())


def _train(options: Namespace) -> Exit:
    """Train: a run, a sweep or a study."""
    return _train_as(detect(os.environ), options)


def _server(options: Namespace) -> Exit:
    """Be a BytePS server of a job on a cluster."""
    has_address = options.overrides and "=" not in options.overrides[0]
    address = options.overrides.pop(0) if has_address else None
    return _train_as(server_membership(address, os.environ), options)


def _train_as(membership: Membership | None, options: Namespace) -> Exit:
    request = _request(options)
    if options.cfg:
        return _print_configs(request)
    if membership is None:
        request.resolved()  # since importing torch takes seconds, and a mistake should not wait for it
    with importing():
        from bench.cli.execute import execute_request

    return _launch(request, membership, partial(execute_request, request))


def _add_network_arguments(parser: ArgumentParser) -> None:
    parser.description = (
        f"{parser.description}\n"
        "Start it as you would a run: under torchrun, srun or compose, or with launcher=emulated.\n"
        "The exit status is 4 if a host stands out, or else 3 if a collective's result was wrong."
    )
    add_keys(parser, Config(), NETWORK_KEYS)


def _network(options: Namespace) -> Exit:
    """Measure a cluster, and name the hosts that stand out."""
    values, _ = read_keys(Config, options.settings, "network", only=NETWORK_KEYS)
    hide_arguments([values])
    # The ranks are placed and joined as for a run of the plainest backend.
    config = with_overrides(single(["backend=allreduce"], None).config, values)
    request = Request(Kind.RUN, [Variant(config)], frozenset(values))
    membership = detect(os.environ)
    if membership is None:
        request.resolved()  # so that a mistake does not wait for torch
    return _launch(request, membership, partial(_measure_network, request))


def _measure_network(request: Request, launcher: "Launcher") -> Exit:
    """Measure the cluster, and print what was found. On a cluster only the lead runs this."""
    from bench.launch.network_test import run_network_test
    from bench.report import network
    from bench.report.table import print_table

    config = request.resolved(launcher.allocation).config
    if config.world_size == 1:
        raise BadInput("network needs two ranks or more. Start more, or use nodes=4 launcher=emulated.")
    refuse_if_taken(Path(config.out or "runs/new").expanduser())
    spec = launcher.prepare(config)
    folder = new_folder(config.out, "network")
    size = f"{plural(config.world_size, 'rank')} on {plural(len(spec.hosts), 'host')}"
    print_stderr(f"Measuring {size} over {spec.placement.transport}, into {folder}")
    record = run_network_test(spec, folder, launcher)
    print("", *network.conclusions(record), sep="\n")
    print_table(network.hosts_table(record))
    print_table(network.collectives_table(record))
    drawn = ""
    if len(record.hosts) > 1:
        network.draw_matrices(record, folder / _NETWORK_PLOT)
        drawn = f" {_NETWORK_PLOT} there shows every pair of hosts."
    print(f"{size} ({record.origin}, {record.transport}). The record is in {folder}.{drawn}")
    return record.exit_status


def _contract(options: Namespace) -> Exit:
    """Test a backend against the contract."""
    config = _request(options).config
    with importing():
        from bench.launch.contract import run_contract

    return run_contract(config)


def _add_doctor_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--build", action="store_true")


def _doctor(options: Namespace) -> Exit:
    """Check this machine; --build also builds BytePS."""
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
    """Does your script train what one process would?"""
    config = read_check(options.settings, options.script)
    refuse_if_taken(Path(config.out or "runs/new").expanduser())
    with importing():
        from bench.launch.check.launches import check_script
        from bench.report.checks import format_check

    folder, record = check_script(config, options.script)
    print(format_check(record, folder))
    return record.exit_status


def _add_report_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="all records under it are read")
    parser.add_argument("--out", type=Path, default=Path("report"), metavar="DIR", help="by default report/")


def _report(options: Namespace) -> Exit:
    """Make tables, plots and a page from records."""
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
    """Did A and B train the same model? Is one faster?"""
    with importing():
        from bench.report.compare import compare

    return compare(options.A, options.B, options.threshold)


COMMANDS = {
    "": Command(_train, "[-m] [KEY=VALUE ...]", add_run_arguments),
    "check": Command(_check, "check [KEY=VALUE ...] -- SCRIPT", _add_check_arguments, takes_script=True),
    "report": Command(_report, "report DIR... [--out DIR]", _add_report_arguments),
    "compare": Command(_compare, "compare A B [--threshold 5%]", _add_compare_arguments),
    "network": Command(_network, "network [KEY=VALUE ...]", _add_network_arguments),
    "predict": Command(predict.run, "predict [RUN] KEY=VALUE ...", predict.add_arguments),
    "contract": Command(_contract, "contract [KEY=VALUE ...]", add_run_arguments),
    "doctor": Command(_doctor, "doctor [--build] [KEY=VALUE ...]", _add_doctor_arguments),
    "server": Command(_server, "server [HOST:PORT] [KEY=VALUE ...]", add_run_arguments),
}
