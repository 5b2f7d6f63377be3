"""A run's folder: run.json, steps.csv and the logs. docs/records.md describes the formats."""

from bench.records.files import (
    CHECKPOINT,
    DAMAGE,
    LOGS,
    MODEL,
    PLOT,
    RECORD,
    SAMPLES,
    STEPS,
    SWEEP,
    SWEEP_TABLE,
    TIMELINE,
    TRACE,
    read_text,
    write_atomically,
)
from bench.records.formats import as_json, read_json, write_json
from bench.records.run_file import read_record, write_record
from bench.records.schema import (
    PHASES,
    Basis,
    Cause,
    Decision,
    Finding,
    MeasuredLink,
    Reading,
    Record,
    Resumption,
    Shift,
    Status,
    StepRow,
    Straggler,
    Verdict,
)
from bench.records.steps import BadSteps, append_steps, keep_steps, read_steps, steps_text

__all__ = [
    "CHECKPOINT", "DAMAGE", "LOGS", "MODEL", "PHASES", "PLOT", "RECORD", "SAMPLES", "STEPS", "SWEEP",
    "SWEEP_TABLE", "TIMELINE", "TRACE", "BadSteps", "Basis", "Cause", "Decision", "Finding", "MeasuredLink",
    "Reading", "Record", "Resumption", "Shift", "Status", "StepRow", "Straggler", "Verdict", "append_steps",
    "as_json", "keep_steps", "read_json", "read_record", "read_steps", "read_text",
    "steps_text", "write_atomically", "write_json", "write_record",
]  # fmt: skip
