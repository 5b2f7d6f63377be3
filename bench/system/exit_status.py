"""From what a command raises to what the user reads, and the exit status."""

import sys
from collections.abc import Callable

from bench.errors import BadInput, Exit, RunFailure, in_words
from bench.system.progress import tell


def ending(command: Callable[[], Exit]) -> tuple[Exit, str | None]:
    """The status, and the error if there was one, which has been printed."""
    try:
        status = command()
        sys.stdout.flush()
        return status, None
    except KeyboardInterrupt:
        tell("Interrupted.")
        return Exit.FAILED, "It was interrupted."
    except (BadInput, RunFailure, OSError, MemoryError) as error:
        tell(f"error: {in_words(error)}")
        return Exit.BAD_INPUT if isinstance(error, BadInput) else Exit.FAILED, in_words(error)
