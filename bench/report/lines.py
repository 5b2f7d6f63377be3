"""What the summaries of a run and of a check share."""

import re
from collections.abc import Sequence

from bench.errors import plural
from bench.records import LOGS, Record, Status


def format_lines(labelled: Sequence[tuple[str, str]]) -> str:
    return "\n".join(["", *(f"{label:<9} {text}" for label, text in labelled)])


def describe_failure(record: Record) -> str:
    if record.status == Status.DIVERGED:
        return f"diverged: the loss or the weights were not finite at step {record.steps - 1}. Lower lr."
    error = f": {record.error}" if record.error else ""
    return f"{record.status} after {plural(record.steps, 'step')}{error}"


def without_paths(error: str) -> str:
    return re.sub(rf"(Its log is |The logs are in ).*/(?={LOGS}\b)", r"\1", error)
