"""Records for these tests: edited copies of some that a release stored."""

import itertools
import json
import shutil
from contextlib import nullcontext

import pytest
from reporting import edit
from support import ROOT

from bench.records import read_record
from bench.report import publish


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """A folder of short runs, by name."""
    root, released = tmp_path_factory.mktemp("stored"), ROOT / "tests/fixtures/records/1a064ee"
    shutil.copytree(released / "different", root / "wrong")
    for name in ("ddp", "serial", "seed", "failed"):
        shutil.copytree(released / "sweep/000_backend=ddp_clip=0.25", root / name)
    record = read_record(root / "ddp")
    config = record.config | {"backend": record.config["backend"] | {"name": "serial"}, "nodes": 1}
    edit(
        root / "serial", config=config, world_size=1, environment=record.environment | {"ranks_per_node": [1]}
    )
    edit(root / "seed", config=record.config | {"seed": 2, "clip": None}, weights_sha256="2" * 64)
    edit(root / "failed", config=record.config | {"lr": 1e9}, status="diverged", verdict="unchecked")
    return root


@pytest.fixture
def launches(stored, tmp_path):
    """Copy a stored run into a folder, once for each of these speeds. Return the last copy."""
    seconds = itertools.count(1)

    def launches(folder, speeds, of="ddp", backend=None, label=None, minutes=(), **environment):
        for rate, minute in itertools.zip_longest(speeds, minutes, fillvalue=0):
            copy = tmp_path / folder / str(len(list((tmp_path / folder).glob("*"))))
            record = json.loads((shutil.copytree(stored / of, copy) / "run.json").read_text())
            record |= {"samples_per_second": rate, "step_seconds": 64 / rate}
            record |= {"sustained_samples_per_second": rate, "disturbance": 0.0}
            record |= {"started": f"2026-01-01T00:{minute:02}:00+00:00", "training_seconds": next(seconds)}
            record["config"]["label"] = label
            record["config"]["backend"]["name"] = backend or record["config"]["backend"]["name"]
            record["environment"] |= environment
            (copy / "run.json").write_text(json.dumps(record))
        return copy

    return launches


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Report on the folder `in`, into `report`. Return the rows of each table, as its JSON has them."""

    def report(plots=False, vectors=False):
        with monkeypatch.context() as patch:
            if not vectors:
                patch.setattr(publish.plots, "also_as_vectors", nullcontext)
            if not plots:
                patch.setattr(publish, "draw_plots", lambda *_: [])
            assert publish.report([tmp_path / "in"], tmp_path / "report") == 0
        return {path.stem: json.loads(path.read_text()) for path in (tmp_path / "report").glob("*.json")}

    return report
