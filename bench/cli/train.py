"""Train: a run, a sweep or a study."""

import dataclasses
import os
from argparse import SUPPRESS, ArgumentParser, Namespace
from functools import partial
from pathlib import Path

import yaml

from bench.config.request import Request
from bench.errors import BadInput, Exit
from bench.launch.cluster.membership import Membership, detect
from bench.system.signals import importing

USAGE = "[-m] [KEY=VALUE ...]"
FLAGS_WITH_VALUES = ("-c", "--cfg", "-cd", "--config-dir")


def add_arguments(parser: ArgumentParser) -> None:
    """Also those of every other command that takes a run's keys."""
    parser.allow_abbrev = False
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("-cd", "--config-dir", type=_config_dir)
    parser.add_argument("--version", action="store_true")
    parser.add_argument("--build", dest="stray_build", action="store_true", help=SUPPRESS)


def run(options: Namespace) -> Exit:
    return launch(options, detect(os.environ))


def launch(options: Namespace, membership: Membership | None) -> Exit:
    request = read_request(options)
    if options.cfg:
        return print_config(request)
    if membership is None:
        request.resolved()  # since importing torch takes seconds, and a mistake should not wait for it
    with importing():
        from bench.cli.execute import execute_request
        from bench.launch.cluster.joining import join_job
        from bench.launch.launcher import Launcher

    if membership:
        return join_job(membership, request, partial(execute_request, request))
    return execute_request(request, Launcher())


def read_request(options: Namespace) -> Request:
    if getattr(options, "stray_build", False):
        raise BadInput("--build belongs to doctor. Run: python -m bench doctor --build")
    return Request.of(options.overrides, options.multirun, options.config_dir)


def print_config(request: Request) -> Exit:
    configs = [dataclasses.asdict(variant.config) for variant in request.resolved().variants]
    print(yaml.safe_dump_all(configs, sort_keys=False), end="")
    return Exit.DONE


def _config_dir(text: str) -> Path:
    if not Path(text).is_dir():
        raise BadInput(f"--config-dir {text} is not a folder. Give the one that holds experiment/.")
    return Path(text)
