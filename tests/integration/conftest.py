"""Integration tests start real processes, on the real libraries."""

import dataclasses
import itertools
import json
import shutil
import signal

import pytest
from checking import check, work  # noqa: F401 (fixtures)

from bench.cli import main
from bench.config.hydra_config import compose
from bench.launch import recording
from bench.launch.prepare import prepare
from bench.launch.run import execute
from bench.report.runs import Run

# Tests run beside each other, which must not cost their runs a rank. test_ranking.py brings the rule back.
recording.disturbance = lambda *_: 0.0


@pytest.fixture
def train(tmp_path):
    """A real run, without the seconds that a new interpreter needs to import torch."""
    numbers = itertools.count()

    def train(line="", fails=False, **changes):
        """With `changes`, such as an injected mistake, it is for the test to say how the run must end."""
        spec = prepare(compose(["dataset.test_samples=0", "timeout=120", *line.split()]))
        folder = tmp_path / f"run{next(numbers)}"
        record = execute(dataclasses.replace(spec, **changes), folder)
        if fails or not changes:
            assert (record.error is not None) == fails, record.error
        return Run(folder, record)

    return train


@pytest.fixture
def study(tmp_path, monkeypatch, capsys):
    def study(line):
        monkeypatch.setattr(signal, "signal", lambda *_: signal.SIG_DFL)
        status = main([*line.split(), f"out={tmp_path}", "dataset.test_samples=50"])
        return status, capsys.readouterr().out

    return study


@pytest.fixture
def own_lines(tmp_path):
    """The arguments for a packaged study with other runs."""

    def own_lines(name, *lines):
        (tmp_path / "experiment").mkdir()
        content = {"defaults": [name], "experiment": {"quick": list(lines)}}
        (tmp_path / "experiment/few.yaml").write_text(json.dumps(content))
        return f"--config-dir {tmp_path} experiment=few"

    return own_lines


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """A folder of short real runs, by name."""
    lines = {"ddp": "", "serial": "backend=serial nodes=1", "wrong": "fault=sum_not_mean", "failed": "lr=1e9"}
    lines |= {"three": "nodes=3 global_batch=64 batch_size=32 accumulate=1 dtype=float32", "seed": "seed=2"}
    lines |= {"lossy": "backend=ddp_fp16"}
    root = tmp_path_factory.mktemp("real")
    for name, line in lines.items():
        execute(
            prepare(compose(["steps=8", "device=cpu", "dataset.test_samples=0", *line.split()])), root / name
        )
    return root


@pytest.fixture
def launches(real, tmp_path):
    """Copies of a real run, with these speeds."""
    seconds = itertools.count(1)

    def launches(folder, speeds, of="ddp", backend=None, label=None, minutes=(), **environment):
        for speed, minute in itertools.zip_longest(speeds, minutes, fillvalue=0):
            copy = tmp_path / folder / str(len(list((tmp_path / folder).glob("*"))))
            record = json.loads((shutil.copytree(real / of, copy) / "run.json").read_text())
            record |= {"samples_per_second": speed, "step_seconds": 64 / speed}
            record |= {"sustained_samples_per_second": speed, "disturbance": 0.0}
            record |= {"started": f"2026-01-01T00:{minute:02}:00+00:00", "training_seconds": next(seconds)}
            record["config"] |= {"label": label}
            record["config"]["backend"]["name"] = backend or record["config"]["backend"]["name"]
            record["environment"] |= {"crowded": False} | environment
            (copy / "run.json").write_text(json.dumps(record))
        return copy

    return launches
