"""Does your script train what one process would?"""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from pathlib import Path

from bench.config.check import CheckConfig, read_check
from bench.config.help import key_lines
from bench.errors import Exit
from bench.launch.folder import refuse_if_taken
from bench.system.signals import importing

USAGE = "check [KEY=VALUE ...] -- SCRIPT"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.set_defaults(script=[])
    parser.usage = "%(prog)s [KEY=VALUE ...] -- SCRIPT [ARGUMENTS]   (or: -- -m MODULE [ARGUMENTS])"
    parser.formatter_class = RawDescriptionHelpFormatter
    parser.epilog = "\n".join(["keys, with their defaults:", *key_lines(CheckConfig())])


def run(options: Namespace) -> Exit:
    config = read_check(options.settings, options.script)
    refuse_if_taken(Path(config.out or "runs/new").expanduser())
    with importing():
        from bench.launch.script.check import check_script
        from bench.report.checks import format_check

    folder, record = check_script(config, options.script)
    print(format_check(record, folder))
    return record.exit_status
