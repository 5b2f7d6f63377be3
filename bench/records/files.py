"""The names of the files in a run's folder, and how any file is read as text or written safely."""

import os
import re
from pathlib import Path

import charset_normalizer
import msgspec

from bench.errors import BadInput

RECORD = "run.json"
STEPS = "steps.csv"
LOGS = "logs"
PLOT = "loss.png"
SCALING_PLOT, NETWORK_PLOT = "scaling.png", "network.png"
PROFILE = "profile.json"
TRACE = "trace.json"
TIMELINE = "timeline.json"
CHECKPOINT = "checkpoint.safetensors"
MODEL = "model.pt"
SAMPLES = "samples.csv"
SWEEP = "sweep.json"
SWEEP_TABLE = "summary.csv"
CLAIMS = "claims.json"
NETWORK = "network.json"

# Reading a file that is cut short, or was edited wrongly, may raise any of these.
READ_ERRORS = (
    *(OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError),
    msgspec.MsgspecError,
)
# Editors and spreadsheets save text in these. A wider choice would be a guess on a short file.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def read_text(path: Path) -> str:
    """Return a file's text, with Unix line ends, in whichever usual encoding it was saved."""
    text = charset_normalizer.from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=100).best()
    if text is None:
        raise UnicodeError("it is not text in UTF-8, UTF-16 or Windows-1252")
    return str(text).replace("\r\n", "\n").replace("\r", "\n")


def text_of(path: Path, named: str, most_mib: int = 4) -> str:
    """Return the text of a file that the user gave, or raise `BadInput`, which calls the file `named`."""
    try:
        if path.stat().st_size > most_mib * 2**20:
            raise BadInput(f"{named} is larger than {most_mib} MiB. Keep only the lines that matter.")
        return read_text(path)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadInput(f"{named} cannot be read: {reason}. Give a text file, saved as UTF-8.") from error


def _header(text: str, column: str) -> re.Match[str] | None:
    """Find the first line of CSV text that has a cell which names `column`."""
    cell = rf'[ "]*{column.replace("_", "[_ ]")}[ "]*'
    return re.search(rf"^(?:{cell}[,;\t].*|.*[,;\t]{cell}(?:[,;\t].*)?)$", text, re.I | re.M)


def has_column(text: str, column: str) -> bool:
    return _header(text, column) is not None


def find_table(text: str, column: str) -> tuple[str, str, int]:
    """Return CSV text from the header that names `column` on, its separator, and the lines before it.

    A spreadsheet may have put titles above the header, and semicolons or tabs between the cells.
    """
    header = _header(text, column)
    if header is None:
        raise ValueError(f"no line names its columns, such as {column}, between commas, semicolons or tabs")
    return text[header.start() :], max(",;\t", key=header[0].count), text.count("\n", 0, header.start())


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file in one step, so that a reader, or a crash, finds either the old one or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
