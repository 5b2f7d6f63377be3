"""The notes below a table of runs."""

import dataclasses
from pathlib import Path

from bench.records import (
    Shift,
    read_record,
)
from bench.report import summary
from bench.report.compare import same_model
from bench.report.runs import Repeats, Run, conflicts


def test_a_note_on_one_launch_of_several_names_it(stored):
    record = dataclasses.replace(read_record(stored / "ddp"), notes=["Of all."], shift=None, straggler=None)
    old = dataclasses.replace(record, shift=Shift(5, "network", None, 1, 2))  # as 1a064ee wrote on loopback
    runs = [Run(Path(f"00{n}"), launch) for n, launch in enumerate([record, old, record])]
    of_all, of_one = summary.notes(runs)
    assert (of_all, of_one.splitlines()[0], "network" in of_one) == (
        "ddp\n  Of all.",
        "ddp (only 001)",
        False,
    )


def test_identical_runs_of_one_workload_with_other_weights_are_never_shown_in_silence(stored):
    ddp, seed = (Run(stored / name, read_record(stored / name)) for name in ("ddp", "seed"))
    config = ddp.record.config | {"backend": ddp.record.config["backend"] | {"name": "serial"}}
    same, other = (
        Run(ddp.folder, dataclasses.replace(ddp.record, config=config, weights_sha256=digest))
        for digest in (ddp.record.weights_sha256, "0" * 64)
    )
    assert not conflicts([ddp, seed, same])
    assert f"ddp; serial\n  {summary.CONFLICT}" in summary.notes([ddp, other])
    assert not same_model(Repeats([ddp]), Repeats([other]))[0]
