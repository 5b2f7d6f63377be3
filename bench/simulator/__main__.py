"""`python -m bench.simulator N COMMAND...` runs a command as if this machine had N GPUs."""

import os
import signal
import sys
from pathlib import Path

from bench import simulator
from bench.errors import BadInput
from bench.simulator.building import prepare

_SITE = Path(__file__).with_name("site")
_USAGE = (
    f"Give a number of GPUs from 1 to {simulator.MOST_GPUS}, and then a command, as in: "
    "python -m bench.simulator 2 torchrun --nproc-per-node 2 train.py"
)


def main(arguments: list[str]) -> int:
    """Become the command. Return an exit status only if it cannot be started."""
    if arguments[:1] in (["-h"], ["--help"]):
        print(f"Runs a command on simulated GPUs. {_USAGE}")
        return 0
    try:
        if len(arguments) < 2 or not (
            arguments[0].isdecimal() and 0 < int(arguments[0]) <= simulator.MOST_GPUS
        ):
            raise BadInput(_USAGE)
        variables = os.environ | prepare() | simulator.showing(int(arguments[0]))
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")]))
        # Python ignores these, and the command would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execvpe(arguments[1], arguments[1:], variables)
        except OSError as error:
            raise BadInput(f"Cannot run {arguments[1]}: {error.strerror}. {_USAGE}") from error
    except BadInput as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
