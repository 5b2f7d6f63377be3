"""Every file that Lockstep stores, and how it is written and read back. docs/records.md has the formats.

schema.py declares what a run's record holds, and formats.py stamps and migrates the JSON files. privacy.py
keeps secrets and the user's name out of all files. Most other modules are each about one kind of file.
The names that most of the project needs can be imported from here.
"""

# ruff: noqa: F401
# mypy: implicit-reexport

from bench.records.files import (
    CHECKPOINT,
    CLAIMS,
    LOGS,
    MODEL,
    NETWORK,
    NETWORK_PLOT,
    PLOT,
    PROFILE,
    READ_ERRORS,
    RECORD,
    SAMPLES,
    SCALING_PLOT,
    STEPS,
    SWEEP,
    SWEEP_TABLE,
    TIMELINE,
    TRACE,
    write_atomically,
)
from bench.records.formats import as_json, read_json, read_record, write_json, write_record
from bench.records.schema import (
    PHASES,
    Basis,
    Cause,
    Comparison,
    CrossBarrier,
    Decision,
    Finding,
    MeasuredLink,
    Memory,
    Outlier,
    Reading,
    Record,
    Resumption,
    ScriptCheck,
    ScriptLoop,
    Shift,
    Status,
    StepRow,
    Straggler,
    Verdict,
    WholeBatch,
    backend_kind,
    is_own_backend,
    may_drift,
)
from bench.records.steps import BadSteps, append_steps, read_steps, truncate_steps
