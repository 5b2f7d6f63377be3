"""Be a BytePS server of a job on a cluster."""

import os
from argparse import Namespace

from bench.cli import train
from bench.errors import Exit
from bench.launch.cluster.membership import server_membership

USAGE = "server [HOST:PORT] [KEY=VALUE ...]"
add_arguments = train.add_arguments


def run(options: Namespace) -> Exit:
    address = options.overrides.pop(0) if options.overrides and "=" not in options.overrides[0] else None
    return train.launch(options, server_membership(address, os.environ))
