"""Runs that go wrong, and what their records then say."""

import dataclasses
import json
import os
import shutil
import signal
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil
import pytest
from support import ROOT

from bench import records
from bench.config.compose import compose
from bench.errors import BadInput
from bench.launch.job import prepare
from bench.launch.run import execute


def on_rank_1_at_step_4(act):
    def inject(parts):
        def rate(step):
            if step == 4 and 1 in parts.wiring.ranks:
                act()
            return parts.rate(step)

        return dataclasses.replace(parts, rate=rate)

    return inject


@pytest.mark.parametrize("backend", ["ddp", "byteps"])
def test_the_rank_that_raised_is_named_and_not_its_victims(train, backend):
    before = set(psutil.Process().children(recursive=True))
    run = train(f"backend={backend} nodes=3", inject=on_rank_1_at_step_4(lambda: 1 / 0))
    assert (run.record.status, run.record.verdict, run.record.exit_status) == ("failed", "unchecked", 1)
    assert run.record.error.startswith("rank1 failed: ZeroDivisionError")
    assert "Traceback" in (run.folder / "logs/rank1.log").read_text()
    assert records.read_record(run.folder) == run.record
    assert set(psutil.Process().children(recursive=True)) == before


def test_a_frozen_rank_is_ended_by_the_timeout(train):
    freeze = on_rank_1_at_step_4(lambda: os.kill(os.getpid(), signal.SIGSTOP))
    assert "timeout=8 seconds. rank1 was stopped" in train("timeout=8", inject=freeze).record.error


@pytest.mark.parametrize("choice", ["backend=ddp", "backend=byteps", "backend=ddp_fp16", "check=none"])
def test_a_loss_that_is_not_finite_is_divergence_and_never_agreement(train, choice):
    run = train(f"{choice} lr=1e9 steps=5000")
    assert (run.record.status, run.record.verdict, run.record.exit_status) == ("diverged", "unchecked", 1)
    *before, last = run.steps["loss"]
    assert all(abs(loss) < float("inf") for loss in before)
    assert not abs(last) < float("inf")
    json.loads((run.folder / "run.json").read_text(), parse_constant=pytest.fail)


def test_weights_that_overflow_in_the_last_update_are_divergence(train):
    run = train(
        "optimizer.weight_decay=1e12 steps=1 check=none",
        inject=lambda parts: dataclasses.replace(parts, rate=lambda step: 1e38),
    )
    assert run.record.status == "diverged"


def run_byteps(folder):
    return execute(prepare(compose(["backend=byteps", "steps=60", "dataset.test_samples=0"])), folder)


def test_two_byteps_runs_at_once_do_not_meet(tmp_path):
    with ProcessPoolExecutor(2, get_context("fork")) as pool:
        first, second = pool.map(run_byteps, [tmp_path / "a", tmp_path / "b"])
    assert first.verdict == second.verdict == "identical"
    assert first.weights_sha256 == second.weights_sha256


def test_a_record_holds_tuning_settings_but_no_secret_or_home(train, monkeypatch, tmp_path):
    for name, value in {"NCCL_ALGO": "Ring", "BYTEPS_TOKEN": "hunter2", "HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    shutil.copytree(ROOT / "bench/workloads/mnist_sample", tmp_path / "data")
    run = train(f"steps=1 dataset=mnist data_dir={tmp_path}/data")
    assert run.record.environment["settings"]["NCCL_ALGO"] == "Ring"
    assert run["data_dir"] == "~/data"
    assert "hunter2" not in (run.folder / "run.json").read_text()


def test_a_record_of_format_1_opens_whole():
    folder = Path(__file__).parent / "records/format1"
    written = json.loads((folder / "run.json").read_text())
    read = {"format_version": 1} | dataclasses.asdict(records.read_record(folder))
    for key, value in written.items():
        assert read[key] == (read[key] | value if isinstance(value, dict) else value)
    assert records.read_steps(folder)["step"].tolist() == list(range(written["steps"]))


def test_a_newer_or_damaged_record_is_named(tmp_path):
    for content, said in (
        ('{"format_version": 99}', "newer Lockstep"),
        ('{"format_ver', "not a whole run record"),
    ):
        (tmp_path / "run.json").write_text(content)
        with pytest.raises(BadInput, match=said):
            records.read_record(tmp_path)
