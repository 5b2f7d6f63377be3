"""`bench.load` on the records of the release of commit 1a064ee."""

import json

from support import ROOT

import bench
from bench.errors import Exit

RELEASED = ROOT / "tests/fixtures/records/1a064ee"


SURFACE = json.loads((RELEASED / "surface.json").read_text())


def test_the_exit_statuses_keep_their_numbers():
    assert {name: Exit[name] for name in SURFACE["exit_statuses"]} == SURFACE["exit_statuses"]
    statuses = {name: bench.load(RELEASED / name).exit_status for name in ("paced", "sweep", "different")}
    assert statuses == {"paced": 0, "sweep": 1, "different": 3}


def test_load_has_every_column_that_it_had():
    results = bench.load(RELEASED)
    assert (len(results.runs), results.unreadable) == (6, {})
    assert set(SURFACE["columns"]["runs"]) <= set(results.runs)
    assert set(SURFACE["columns"]["steps"]) <= set(results.steps)
