"""From what a command raises to what the user reads, and the exit status."""

import sys
from collections.abc import Callable

from bench.errors import BadInput, Exit, RunFailure, format_error
from bench.system.progress import print_stderr


def run_and_report(command: Callable[[], Exit]) -> tuple[Exit, str | None]:
    """The status, and the error if there was one, which has been printed."""
    try:
        status = command()
        sys.stdout.flush()
        return status, None
    except KeyboardInterrupt:
        print_stderr("Interrupted.")
        return Exit.FAILED, "It was interrupted."
    except (BadInput, RunFailure, OSError, MemoryError) as error:
        print_stderr(f"error: {format_error(error)}")
        return Exit.BAD_INPUT if isinstance(error, BadInput) else Exit.FAILED, format_error(error)
