"""Check this machine; --build also builds BytePS."""

import os
from argparse import ArgumentParser, Namespace

from bench.cli import train
from bench.errors import Exit
from bench.launch.cluster.membership import detect
from bench.system.signals import importing

USAGE = "doctor [--build] [KEY=VALUE ...]"


def add_arguments(parser: ArgumentParser) -> None:
    train.add_arguments(parser)
    parser.add_argument("--build", action="store_true")


def run(options: Namespace) -> Exit:
    request, membership = train.read_request(options), detect(os.environ)
    if options.cfg:
        return train.print_config(request)
    config = request.resolved().config
    with importing():
        from bench.launch.doctor import run_doctor

    return run_doctor(config, membership, options.build)
