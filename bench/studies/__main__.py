"""`python -m bench.studies COMMAND` maintains what Lockstep publishes. The Makefile calls it."""

import argparse
import sys
from pkgutil import resolve_name

from bench.errors import Exit
from bench.studies import checkout
from bench.system.console import run_and_report

# Each function takes its command's arguments and the checkout's root.
COMMANDS = {
    "bench": "publish.results:run_benchmarks",
    "results": "publish.results:main",
    "tables": "publish.tables:main",
    "layers": "publish.layers:main",
    "pollux": "real_runs.pollux:main",
    "build-kit": "kit.build:main",
    "run-kit": "kit.running:main",
}


def main() -> Exit:
    parser = argparse.ArgumentParser(prog="python -m bench.studies", description=__doc__)
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see COMMAND --help")
    options, root = parser.parse_args(), checkout()
    return Exit(resolve_name(f"bench.studies.{COMMANDS[options.command]}")(options.arguments, root))


if __name__ == "__main__":
    sys.exit(run_and_report(main)[0])
