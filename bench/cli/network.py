"""Measure a cluster, and name the hosts that stand out."""

import os
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from bench.config.compose import key_of
from bench.config.fields import TEXT
from bench.config.help import key_lines
from bench.config.request import Request
from bench.config.schema import NETWORK_KEYS, Config
from bench.errors import BadInput, Exit, listed, plural
from bench.launch.cluster.membership import detect
from bench.system.progress import print_stderr
from bench.system.signals import importing

if TYPE_CHECKING:
    from bench.launch.launcher import Launcher

USAGE = "network [KEY=VALUE ...]"
_PLOT = "network.png"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.formatter_class = RawDescriptionHelpFormatter
    parser.epilog = "\n".join(
        [
            "Start it as you would a run: under torchrun, srun or compose, or with launcher=emulated.",
            "The exit status is 4 if a host stands out, or else 3 if a collective's result was wrong.",
            "\nkeys, with their defaults:",
            *key_lines(Config(), NETWORK_KEYS),
        ]
    )


def run(options: Namespace) -> Exit:
    if others := [key for key in map(key_of, options.overrides) if key not in NETWORK_KEYS]:
        raise BadInput(f"network takes only {listed(NETWORK_KEYS)}. Leave {others[0]} out.")
    if swept := [
        word for word in options.overrides if "," in word and "[" not in word and key_of(word) not in TEXT
    ]:
        raise BadInput(f"network makes one test. Give {swept[0]} one value, or a list by host in brackets.")
    # The ranks are placed and joined as for a run of the plainest backend.
    request = Request.of(["backend=allreduce", *options.overrides], multirun=False, config_dir=None)
    if (membership := detect(os.environ)) is None:
        request.resolved()
    with importing():
        from bench.launch.cluster.joining import join_job
        from bench.launch.launcher import Launcher

    command = partial(_test, request)
    return join_job(membership, request, command) if membership else command(Launcher())


def _test(request: Request, launcher: "Launcher") -> Exit:
    from bench.launch.folder import new_folder, refuse_if_taken
    from bench.launch.network_test import run_network_test
    from bench.report import network
    from bench.report.formats import print_table

    config = request.resolved(launcher.allocation).config
    if config.world_size == 1:
        raise BadInput("network needs two ranks or more. Start more, or use nodes=4 launcher=emulated.")
    refuse_if_taken(Path(config.out or "runs/new").expanduser())
    spec, folder = launcher.prepare(config), new_folder(config.out, "network")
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
