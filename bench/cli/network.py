"""The command `network`. Its ranks are placed and joined as for a run, and measure in place of training."""

import os
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from bench.cli.help import add_keys
from bench.config.fields import with_overrides
from bench.config.hydra_config import Variant, single
from bench.config.overrides import read_keys
from bench.config.request import Kind, Request
from bench.config.schema import NETWORK_KEYS, Config
from bench.errors import BadInput, Exit, plural
from bench.launch.cluster.membership import detect
from bench.records.privacy import hide_arguments
from bench.system.progress import print_stderr
from bench.system.signals import importing

if TYPE_CHECKING:
    from bench.launch.launcher import Launcher

_PLOT = "network.png"
_DESCRIPTION = """
Start it as you would a run: under torchrun, srun or compose, or with launcher=emulated.
The exit status is 4 if a host stands out, or else 3 if a collective's result was wrong."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.description = f"{parser.description}{_DESCRIPTION}"
    add_keys(parser, Config(), NETWORK_KEYS)


def run(options: Namespace) -> Exit:
    values, _ = read_keys(Config, options.settings, "network", only=NETWORK_KEYS)
    hide_arguments([values])
    # The plainest backend needs nothing but its ranks.
    config = with_overrides(single(["backend=allreduce"], None).config, values)
    request = Request(Kind.RUN, [Variant(config)], frozenset(values))
    membership = detect(os.environ)
    if membership is None:
        request.resolved()  # so that a mistake does not wait for torch
    with importing():
        from bench.launch.cluster.joining import join_job
        from bench.launch.launcher import Launcher

    command = partial(_test, request)
    return join_job(membership, request, command) if membership else command(Launcher())


def _test(request: Request, launcher: "Launcher") -> Exit:
    """Measure the cluster, and print what was found. On a cluster only the lead runs this."""
    from bench.launch.folder import new_folder, refuse_if_taken
    from bench.launch.network_test import run_network_test
    from bench.report import network
    from bench.report.formats import print_table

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
        network.draw_matrices(record, folder / _PLOT)
        drawn = f" {_PLOT} there shows every pair of hosts."
    print(f"{size} ({record.origin}, {record.transport}). The record is in {folder}.{drawn}")
    return record.exit_status
