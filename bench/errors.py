"""How a command ends: its exit statuses, the errors that lead to them, and the wording that messages share.

The command line prints an error of these classes as one line. Any other is a bug, and gets its traceback.
"""

import difflib
import errno
import re
from collections.abc import Iterable, Sequence
from enum import IntEnum

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_MOST_GUESSES = 4


class Exit(IntEnum):
    """A command's exit status. docs/interface.md says when each is given."""

    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    DIFFERENT = 3
    CLAIM_FAILED = 4
    UNCHECKED = 5


# The numbers are public, and so cannot be put in this order.
_BY_SERIOUSNESS = (Exit.DONE, Exit.UNCHECKED, Exit.CLAIM_FAILED, Exit.FAILED, Exit.BAD_INPUT, Exit.DIFFERENT)


def most_serious(statuses: Iterable[Exit]) -> Exit:
    """Return the status for a command with several outcomes. A lack of checks never hides a finding."""
    return max(statuses, key=_BY_SERIOUSNESS.index, default=Exit.DONE)


class BadInput(Exception):
    """Something the user can put right. The message names the key, the value and the fix."""


class Inapplicable(BadInput):
    """Values that are each valid but cannot go together. A study leaves such a run out, and says so."""


class RunFailure(Exception):
    """A run cannot go on, for a reason that the message gives in full, without a traceback."""


class RankExiting(RunFailure):
    """An exchange is given up, because an error of another kind is ending this process."""


def format_error(error: BaseException) -> str:
    """Return one line that describes an error that ended a run."""
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        where = f" that holds {error.filename}" if error.filename else ""
        return f"the disk{where} is full. Make room on it"
    if isinstance(error, MemoryError):
        return f"memory ran out. {error}".rstrip(". ")
    if isinstance(error, RunFailure | BadInput):
        return str(error)
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0]


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 rank", "2 ranks" or "2 launches"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count} {noun}es" if noun.endswith(("s", "x", "ch", "sh")) else f"{count} {noun}s"


def listed(items: Iterable[object]) -> str:
    """Return one item or more as in a sentence, such as "a, b and c"."""
    *rest, last = map(str, items)
    return f"{', '.join(rest)} and {last}" if rest else last


def not_one_of(key: str, value: object, choices: Iterable[str], meant: str | None = None) -> BadInput:
    """Return the error for a value that is none of the choices. It suggests `meant`, or a choice like it."""
    options = [str(choice) for choice in choices]
    guess = did_you_mean([meant] if meant else [f"{key}={name}" for name in near(str(value), options)])
    return BadInput(f"{key}={value} is not available.{guess} Use one of: {', '.join(options)}.")


def near(word: str, names: Iterable[str]) -> list[str]:
    """Return the names of which `word` may be a slip or a part.

    A word with other digits or another first letter is another thing: float16, ddp_bf16, kmnist.
    """
    word, names = word.lower(), list(names)
    numbers = re.compile(r"(?:bf|fp)?\d+").findall
    alike = [name for name in names if name[:1] == word[:1] and numbers(word) in ([], numbers(name))]
    parts = [name for name in names if word in re.split(r"[._]", name)]
    return difflib.get_close_matches(word, alike, n=1, cutoff=0.8) or parts


def did_you_mean(guesses: Sequence[str]) -> str:
    """Return the sentence that offers a few guesses, or "" if there are none or too many to help."""
    return f" Did you mean {' or '.join(guesses)}?" if 0 < len(guesses) <= _MOST_GUESSES else ""


def as_typed(value: object) -> str:
    """Return a value as it would be written on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(as_typed, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_typed(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str):
        return repr(value) if value.isdigit() else value
    return "null" if value is None else str(value).lower()
