"""Test a backend against the contract."""

from argparse import Namespace

from bench.cli import train
from bench.errors import Exit
from bench.system.signals import importing

USAGE = "contract [KEY=VALUE ...]"
add_arguments = train.add_arguments


def run(options: Namespace) -> Exit:
    config = train.read_request(options).config
    with importing():
        from bench.launch.contract import run_contract

    return run_contract(config)
