"""Runs of a user's script. What each must end in is worked out in one process, in timed_script.py."""

import json
import shutil

import pytest
import timed_script
from support import ROOT, exhaustive, run_command
from timed_script import BATCH, PARAMETER_BYTES, as_one_process

from bench import records
from bench.report.runs import Run


@pytest.fixture
def run(tmp_path):
    """Gives the run, if it has left a record, and all that was printed."""
    shutil.copy(timed_script.__file__, tmp_path / "train.py")
    (tmp_path / "checkpoint").write_text("precious")

    def run(line, status=0):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        found, printed = run_command("out=out", "steps=6", *line.split(), cwd=tmp_path)
        assert found == status, printed
        assert (tmp_path / "checkpoint").read_text() == "precious"
        has_record = (tmp_path / "out" / records.RECORD).exists()
        return Run(tmp_path / "out", records.read_record(tmp_path / "out")) if has_record else None, printed

    return run


def test_a_script_for_gpus_trains_the_same_model_on_the_cluster_that_was_asked_for(run):
    cluster = "launcher=emulated link=40gbit paced=true paced_speed=400 time_scale=8"
    found, _ = run(f"backend=bucketed {cluster} steps=9 profile=1 -- train.py cuda accumulates slow_loader")
    record, steps = found.record, found.steps
    weights, losses = as_one_process(ranks=2, steps=9, passes=2)
    assert (record.verdict, record.weights_sha256) == ("consistent", weights)
    assert list(steps["loss"]) == pytest.approx(losses)
    assert set(steps["samples"]) == {2 * 2 * BATCH}
    assert list(steps["checked"]) == [1, 0, 0, 0, 0, 0, 0, 0, 1]
    assert not steps["timed"][6:].any()  # from the traced one on
    assert (record.loop.strategy, record.loop.passes, record.loop.exchanges) == ("DDP", 2, 1)
    assert (record.time_scale, record.links[0].bits_per_second) == (8, 40e9)
    # A wait can only take longer than it should. Both are in the real cluster's time.
    assert min((steps["forward"] + steps["backward"])[1:]) >= 0.99 * 2 * BATCH / 400
    assert min(steps["data"][1:]) >= 0.99 * 2 * (0.02 + 0.01)
    assert record.basis.bytes_needed == 2 * PARAMETER_BYTES
    assert record.basis.bytes_sent == pytest.approx(2 * PARAMETER_BYTES, rel=0.1)
    assert record.memory_needed == records.Memory(*[PARAMETER_BYTES] * 3)
    events = json.loads((found.folder / records.PROFILE).read_text())["traceEvents"]
    assert sum(event["name"] == "aten::tanh" for event in events) == 2


def test_a_script_that_exchanges_by_hand_refuses_a_backend(run):
    found, printed = run("backend=bucketed -- train.py by_hand", status=2)
    assert found is None
    assert "exchanges its gradients without DDP, so backend=bucketed has no DDP" in printed


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "keys",
    [
        *(
            f"backend={name}"
            for name in ("ddp", "allreduce", "byteps", "horovod", "ddp backend.bucket_mb=0.1")
        ),
        *(f"backend={name} nodes=3 reduction=ordered" for name in ("ddp", "allreduce", "bucketed")),
        "backend=byteps nodes=3 launcher=emulated link=1gbit",
        "backend=horovod launcher=emulated link=1gbit",
        "backend=bucketed nodes=1",
    ],
)
def test_lossless_backends_end_in_the_weights_of_one_process(run, keys):
    found, _ = run(f"{keys} -- train.py")
    assert found.record.weights_sha256 == as_one_process(found.ranks, 6)[0]
    assert found.record.verdict == ("consistent" if found.ranks > 1 else "unchecked")
    assert found.record.steps_timed


@pytest.mark.exhaustive
@pytest.mark.parametrize(("backend", "most_error"), [("ddp_fp16", 1e-2), ("ddp_powersgd", 1)])
def test_a_lossy_backend_is_approximate_and_sends_less(run, backend, most_error):
    record = run(f"backend={backend} -- train.py")[0].record
    assert record.verdict == "approximate"
    assert 0 < record.basis.gradient_error < most_error
    assert record.basis.bytes_sent < 0.55 * record.basis.bytes_needed


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("words", "strategy"),
    [
        ("-- train.py by_hand", "by hand"),
        ("-- train.py fsdp", "FSDP"),
        ("backend=bucketed -- train.py spawns", "DDP"),
        ("backend=bucketed -- torchrun --nproc-per-node 8 train.py", "DDP"),
        ("backend=bucketed device=simulated -- train.py cuda", "DDP"),
    ],
)
def test_a_script_is_timed_however_it_starts_and_exchanges(run, words, strategy):
    record = run(words)[0].record
    assert (record.loop.strategy, record.verdict) == (strategy, "consistent")
    assert record.weights_sha256 == as_one_process(2, 6)[0]


@pytest.mark.exhaustive
def test_the_verdicts_checks_do_not_keep_the_other_steps_from_crossing(run):
    keys = "backend=bucketed backend.cross_barrier=true launcher=emulated link=100mbit steps=12"
    record = run(f"{keys} -- train.py")[0].record
    assert record.cross_barrier.steps >= 6
    assert record.weights_sha256 == as_one_process(2, 12)[0]


@pytest.mark.exhaustive
def test_a_rank_that_is_slow_within_its_pace_is_named(run):
    keys = "launcher=emulated link=1gbit paced=true paced_speed=100 time_scale=4"
    record = run(f"{keys} -- train.py straggles")[0].record
    assert record.straggler.rank == 1
    assert any("pace_changes" in note for note in record.notes)


@pytest.mark.exhaustive
def test_one_rank_is_timed_on_the_same_steps_as_several(run):
    alone, several = (list(run(f"nodes={n} steps=10 -- train.py")[0].steps["timed"]) for n in (1, 2))
    assert alone == several == [0, 0, 0, 1, 1, 1, 1, 1, 0, 0]


@pytest.mark.exhaustive
def test_a_scripts_own_choice_of_our_backend_is_timed_as_it_is(run):
    record = run("launcher=emulated link=20mbit steps=10 -- train.py replaces")[0].record
    assert (record.loop.strategy, record.cross_barrier.crossed) == ("parallelize", True)
    # Its gradient cannot cross the link in less, and the passes hide next to none of that.
    assert record.phases["exchange"]["p50"] >= 0.7 * 8 * PARAMETER_BYTES / 20e6


@pytest.mark.exhaustive
def test_a_script_may_end_by_itself(run):
    record = run("backend=bucketed steps=30 -- train.py short")[0].record
    assert (record.steps, record.verdict, record.weights_sha256) == (6, "consistent", as_one_process(2, 6)[0])
    assert "The script ended by itself, after 6 steps." in record.notes


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        exhaustive("-- train.py sums", 3, "gradient_scale"),
        exhaustive("-- train.py alone", 2, "each of the 2 ranks would train alone"),
        exhaustive("-- train.py fails", 1, "rank1 failed: ValueError: a bad batch"),
        exhaustive("backend=allreduce -- train.py fsdp", 2, "shards its model with FSDP"),
        exhaustive("-- python -c pass", 1, "neither started ranks nor trained"),
        ("batch_size=8 -- train.py", 2, "batch_size=8 is for Lockstep's own training loop"),
        ("backend=fsdp -- train.py", 2, "backend=fsdp shards the optimizer"),
        ("launcher=emulated link=1gbit network=true -- train.py", 2, "hosts reach only each other"),
    ],
)
def test_what_goes_wrong_is_named(run, words, status, said):
    assert said in run(words, status)[1]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("script", "framework"),
    [
        ("trainer_tokens.py", "Trainer"),
        ("accelerate_schedule.py", "Accelerate"),
        ("lightning_gpus.py", "Lightning"),
    ],
)
def test_a_frameworks_ddp_gets_the_backend(run, script, framework):
    path = ROOT / "examples/scripts" / script
    own, ours = (run(f"backend={name} -- {path}")[0].record for name in ("ddp", "bucketed"))
    assert (ours.loop.strategy, ours.loop.framework, ours.verdict) == ("DDP", framework, "consistent")
    assert ours.weights_sha256 == own.weights_sha256
    assert ours.cross_barrier
