"""The entry point of `python -m bench`. Ctrl-C is handled from before the first slow import."""

import sys

from bench.system.signals import ignore_stop_signals, importing

if __name__ == "__main__":
    with importing():
        from bench.cli import main

    status = main(sys.argv[1:])
    ignore_stop_signals()
    sys.exit(status)
