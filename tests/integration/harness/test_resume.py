"""A run that is killed and carried on is the run that was never interrupted."""

import dataclasses
import random
import shutil
import time

import plain
import pytest
import torch
from support import (
    ROOT,
    at,
    carried_on,
    first_of,
    has_steps,
    killed_at,
    resume,
    run_command,
    start_command,
    until,
)

from bench import records
from bench.cli.resume import request_to_replay, request_to_resume
from bench.config.hydra_config import compose
from bench.config.request import Request
from bench.harness import checkpoint

HARD = "model=branchnet optimizer=adamw decay=cosine augment=crop dataset.samples=300 batch_size=8 steps=20"


@pytest.mark.parametrize(
    ("line", "step"),
    first_of(
        [
            # With three ranks the order of a sum depends on DDP's buckets, which it rebuilds after one step.
            ("backend=ddp nodes=3 optimizer.momentum=0.9 backend.bucket_mb=0.01 steps=12", 9),
            ("backend=ddp_powersgd model=branchnet steps=12", 9),
            (
                "model=custom model.factory=theirs:Awkward steps=9 "
                "dataset=custom dataset.factory=theirs:Noisy",
                5,
            ),
            (f"{HARD} backend=serial nodes=3", 9),
            (f"{HARD} backend=bucketed nodes=3 loader_workers=1", 14),
            (f"{HARD} backend=byteps", 14),
            (f"{HARD} backend=byteps_optimizer", 5),
            (f"{HARD} backend=byteps_ddp", 2),
        ],
        3,
    ),
)
def test_a_resumed_run_has_the_same_weights_losses_and_verdict(train, line, step):
    whole = train(line)
    cut = train(f"{line} checkpoint_every=4", inject=killed_at(step))
    assert (cut.record.status, checkpoint.first_step(cut.folder)) == ("failed", step // 4 * 4)
    record = carried_on(line, cut.folder)
    assert (record.weights_sha256, record.verdict) == (whole.record.weights_sha256, whole.record.verdict)
    assert cut.steps[["step", "loss", "lr"]].equals(whole.steps[["step", "loss", "lr"]])
    assert record.basis.steps_watched == record.steps == whole.record.steps
    assert [resumption.step for resumption in record.resumed] == [step // 4 * 4]


@pytest.mark.exhaustive
def test_a_launcher_killed_at_any_moment_loses_nothing(train, tmp_path):
    line = "steps=80 optimizer.momentum=0.9 dataset.test_samples=0"
    arguments, out, moments = f"{line} checkpoint_every=1 out=out".split(), tmp_path / "out", random.Random(0)
    for steps in (0, 10, 20, 30):
        with (tmp_path / "printed").open("a") as printed:
            run = start_command(*arguments, cwd=tmp_path, output=printed.fileno())
        until(lambda steps=steps: (out / "run.json").exists() and has_steps(out, steps))
        time.sleep(moments.uniform(0, 0.03))  # most of a step is now spent on its checkpoint
        run.kill()
        run.join()
        arguments = ["resume=out"]
    assert resume(out)[0] == 0
    record, whole = records.read_record(out), train(line)
    assert (record.weights_sha256, record.verdict) == (whole.record.weights_sha256, "identical")
    assert records.read_steps(out)["loss"].equals(whole.steps["loss"])


def test_the_saved_model_is_a_plain_state_dict(train):
    run = train("model=resnet18 batch_size=2 steps=1 nodes=1 check=none save_model=true")
    model = plain.resnet18()
    model.load_state_dict(torch.load(run.folder / "model.pt", weights_only=True))
    assert plain.sha256(model) == run.record.weights_sha256
    assert model.bn1.num_batches_tracked == 1


def test_an_exact_run_resumes_on_another_backend_and_number_of_ranks(train):
    line = f"{HARD} reduction=exact accumulate=2"
    cut = train(f"{line} checkpoint_every=6", inject=killed_at(7))
    status, printed = resume(cut.folder, "backend=byteps nodes=3")
    record = records.read_record(cut.folder)
    assert (status, record.verdict, record.world_size) == (0, "identical", 3), printed
    assert record.weights_sha256 == train(line).record.weights_sha256
    assert dataclasses.astuple(record.resumed[0])[2:] == ("ddp", 2)


@pytest.mark.quick
def test_a_finding_outlives_a_resume(train):
    def spoil_then_die(spec):
        return killed_at(7)(at(2, [0, 1], lambda gradients, _: gradients[0].mul_(2))(spec))

    cut = train("steps=9 checkpoint_every=6", inject=spoil_then_die)
    record = carried_on("steps=9", cut.folder)
    assert (record.status, record.verdict, record.finding) == ("ok", "different", cut.record.finding)


def test_samples_drawn_before_a_resume_still_count_as_drawn(train):
    """A DistributedSampler pads 100 samples to 102, in the last of three steps."""
    line = "sampler=distributed nodes=3 dataset.samples=100 batch_size=16 epochs=1"
    record = carried_on(line, train(f"{line} checkpoint_every=2", inject=killed_at(2)).folder)
    assert (record.resumed[0].step, record.finding.cause, record.finding.step) == (2, "duplicate_samples", 2)
    assert record.finding == train(line).record.finding


def test_a_resume_that_would_train_another_model_is_refused_and_changes_nothing(train, tmp_path):
    digits = shutil.copytree(ROOT / "bench/harness/workloads/mnist_sample", tmp_path / "digits")
    other = shutil.copytree(digits, tmp_path / "other")
    for kind in ("images-idx3", "labels-idx1"):
        shutil.copy(other / f"t10k-{kind}-ubyte.gz", other / f"train-{kind}-ubyte.gz")
    folder = train(f"steps=9 checkpoint_every=4 dataset=mnist data_dir={digits}", inject=killed_at(5)).folder
    saved = folder / "checkpoint.safetensors"

    def refused(line=""):
        before = {path: path.read_bytes() for path in folder.glob("*.*")}
        status, printed = resume(folder, line)
        assert (status, {path: path.read_bytes() for path in folder.glob("*.*")}) == (2, before), printed
        return printed

    assert "this run has lr=0.05" in refused("lr=0.1")
    assert "unless it was started with reduction=exact" in refused("nodes=3")
    assert "not a sweep" in refused("-m seed=1,2")
    assert "not what this run began with" in refused(f"data_dir={other}")
    content = saved.read_bytes()
    for damaged in (content[:-9], content[:9000] + bytes([content[9000] ^ 1]) + content[9001:]):
        saved.write_bytes(damaged)
        assert "is damaged" in refused()
    saved.write_bytes(content)
    assert resume(folder, "backend=ddp nodes=2 steps=9")[0] == 0


def test_a_running_run_cannot_be_resumed(tmp_path):
    with (tmp_path / "printed").open("w") as printed:
        run = start_command("steps=1000000", "nodes=1", "out=out", cwd=tmp_path, output=printed.fileno())
    try:
        until(lambda: has_steps(tmp_path / "out", 1))
        status, printed = resume(tmp_path / "out")
    finally:
        run.kill()
    assert status == 2
    assert "still running" in printed


def test_a_resumed_sweep_skips_what_finished_and_keeps_its_timeline(tmp_path):
    line = "-m nodes=1,2 paced=true paced_speed=1000 steps=30 checkpoint_every=5 dataset.test_samples=0"
    out = tmp_path / "out"
    with (tmp_path / "printed").open("w") as printed:
        run = start_command(*line.split(), "out=out", cwd=tmp_path, output=printed.fileno())
    until((out / "001_nodes=2/checkpoint.safetensors").exists)
    run.kill()
    run.join()
    first = (out / "000_nodes=1/run.json").read_bytes()
    assert "another sweep" in resume(out, "-m nodes=1,3")[1]
    status, printed = resume(out, f"{line} timeout=99 tensorboard=true")
    assert status == 0, printed
    assert (out / "000_nodes=1/run.json").read_bytes() == first
    assert [records.read_record(folder).steps for folder in sorted(out.glob("00*"))] == [30] * 3
    assert (out / "002_backend=serial_nodes=1").exists()
    assert len(list(out.glob("*/*tfevents*"))) == 3
    assert printed.index("\nscaling ") < printed.index("verdict")
    assert len({path.read_bytes() for path in out.glob("*/timeline.json")}) == 1
    assert len((out / "summary.csv").read_text().splitlines()) == 4


def test_a_models_attributes_are_read_from_a_checkpoint_of_format_1(tmp_path):
    """It was taken after 5 of 9 steps, with the model's count of its calls."""
    folder = shutil.copytree(ROOT / "tests/fixtures/records/checkpoint1_attributes", tmp_path / "run")
    status, printed = resume(folder, "checkpoint_every=7")
    taken = checkpoint.Checkpoint.from_bytes((folder / "checkpoint.safetensors").read_bytes())
    assert (status, records.read_record(folder).verdict) == (0, "identical"), printed
    assert taken.states["attributes"] == [{"model": {"calls": 7}}] * 2
    assert not any("format 1" in note for note in records.read_record(folder).notes)


@pytest.mark.parametrize("line", first_of(["backend=serial", "reduction=exact"]))
def test_attributes_that_format_1_kept_otherwise_are_noted(tmp_path, line):
    """The run's two parts then follow different rules, and its weights are those of neither."""
    folder = shutil.copytree(ROOT / "tests/fixtures/records/checkpoint1_attributes", tmp_path / "run")
    model = "model=custom model.factory=theirs:Awkward dataset=custom dataset.factory=theirs:Noisy"
    record = carried_on(f"{model} batch_size=4 steps=9 {line}", folder)
    assert (record.error, sum("format 1" in note for note in record.notes)) == (None, 1)


def test_a_checkpoint_of_format_1_is_carried_on(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/records/checkpoint1", tmp_path / "run")
    before = records.read_steps(folder)["loss"][:4].tolist()
    status, printed = resume(folder)
    record = records.read_record(folder)
    assert (status, record.verdict, record.resumed[0].step, record.basis.steps_watched) == (
        0,
        "identical",
        4,
        8,
    ), printed
    assert records.read_steps(folder)["loss"][:4].tolist() == before


def test_what_a_folder_cannot_give_is_refused_and_an_empty_one_is_free(train, tmp_path):
    cut = train("adaptive_batch=true nodes=1 steps=5", inject=killed_at(1))
    assert "Finish it with resume=" in run_command(f"replay={cut.folder}", cwd=tmp_path)[1]
    (tmp_path / "out").mkdir()
    (tmp_path / "out/steps.csv").touch()
    assert run_command("out=out", "steps=1", "nodes=1", "dataset.test_samples=0", cwd=tmp_path)[0] == 0
    assert "Use replay=" in resume(tmp_path / "out", "save_model=true")[1]


@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_a_typed_tilde_comes_back_as_typed_and_a_real_path_as_it_was(tmp_path, monkeypatch, flags):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "tilde.py").write_text(
        "from torch.nn import *\nf = lambda **_: Sequential(Flatten(), Linear(784, 10))\n"
    )
    line = f"label=~ model=custom model.factory={tmp_path}/tilde.py:f model.args={{a:'~',b:'/{{user}}'}}"
    arguments = [*line.split(), "steps=1", "nodes=1", "dataset.test_samples=0", "out=out"]
    assert run_command(*flags, *arguments, cwd=tmp_path)[0] == 0
    (record,) = (tmp_path / "out").rglob("run.json")
    assert not any(str(tmp_path) in path.read_text() for path in (tmp_path / "out").rglob("*.json"))
    nothing, typed = Request.of([], False, None), compose(arguments)
    assert request_to_resume(nothing, tmp_path / "out", None).config == typed
    assert dataclasses.replace(request_to_replay(nothing, record.parent).config, out="out") == typed
