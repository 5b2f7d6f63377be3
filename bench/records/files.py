"""The files of a run's folder, and how any of them is read and written."""

import os
from pathlib import Path

import charset_normalizer
import msgspec

RECORD, STEPS, LOGS, PLOT = "run.json", "steps.csv", "logs", "loss.png"
TRACE, TIMELINE, SWEEP_TABLE = "trace.json", "timeline.json", "summary.csv"
CHECKPOINT, MODEL, SWEEP = "checkpoint.safetensors", "model.pt", "sweep.json"
SAMPLES, NETWORK, CLAIMS = "samples.csv", "network.json", "claims.json"

# What reading a file that is cut short or edited wrongly may raise.
READ_ERRORS = (
    *(OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError),
    msgspec.MsgspecError,
)


def read_text(path: Path) -> str:
    """As editors and spreadsheets save it. A wider choice of encodings would be a guess on a short file."""
    encodings = ["utf_8", "utf_16", "utf_32", "cp1252"]
    matches = charset_normalizer.from_bytes(path.read_bytes(), cp_isolation=encodings, threshold=100)
    if not matches:
        raise UnicodeError("it is not text in UTF-8, UTF-16 or Windows-1252")
    return str(matches.best()).replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: Path, content: bytes) -> None:
    """A reader, or a crash, finds the old file or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
