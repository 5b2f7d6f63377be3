"""Every file that Lockstep stores, and how it is written and read back. docs/records.md has the formats.

- files.py names the files of a run's folder, and schema.py declares what run.json and steps.csv hold.
- formats.py reads and writes the JSON files, and migrates those of earlier releases.
- steps.py and predictions.py read CSV files that a spreadsheet may have saved, through csv_files.py.
- network.py, timeline.py and benchmark.py each declare one further file.
- privacy.py keeps secrets and the user's name out of all of them, and credentials.py recognises the secrets.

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
    PLOT,
    READ_ERRORS,
    RECORD,
    SAMPLES,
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
    Shift,
    Status,
    StepRow,
    Straggler,
    Verdict,
    WholeBatch,
    is_own_backend,
)
from bench.records.steps import BadSteps, append_steps, read_steps, truncate_steps
