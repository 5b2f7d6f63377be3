"""The trainings and timings that `target_accuracy` makes of a command line."""

import pytest

from bench.cli.resume import request_to_resume, write_sweep
from bench.config.request import Kind, Request
from bench.config.target import usual_test_every
from bench.errors import BadInput

PACED = "launcher=emulated paced=true paced_speed=3000 target_accuracy=0.9"
SWEEP = f"backend=ddp,topk seed=1,2,3 link=2mbit,20mbit repeats=2 {PACED}"


def request(line, multirun=True, script=()):
    return Request.of(line.split(), multirun, None, script)


def split(line):
    configs = request(line).resolved().configs
    return [one for one in configs if not one.paced], [one for one in configs if one.paced]


def test_each_seed_trains_once_and_each_link_is_timed_once():
    trainings, timings = split(SWEEP)
    assert [(one.backend.name, one.seed, one.link, one.repeats) for one in trainings] == [
        (name, seed, None, 1) for name in ("ddp", "topk") for seed in (1, 2, 3)
    ]
    assert [(one.backend.name, one.link, one.repeats, one.target_accuracy) for one in timings] == [
        (name, link, 2, None) for name in ("ddp", "topk") for link in ("2mbit", "20mbit")
    ]


def test_keys_without_a_bearing_make_no_further_runs():
    trainings, timings = split(f"backend=ddp,topk backend.ratio=0.01,0.1 lr=0.1,0.2 link=2mbit {PACED}")
    assert (len(trainings), len(timings)) == (3 * 2, 3)


@pytest.mark.parametrize(
    ("method", "steps", "epochs"),
    [
        ("backend=ddp", 20, None),
        ("backend=local_sgd backend.period=64", 3 * 64, None),
        ("backend=local_sgd backend.period=3", 7 * 3, None),
        ("backend=custom backend.factory=mine:Method backend.lossy=true", None, 5),
    ],
)
def test_a_timing_has_whole_periods_or_else_the_whole_run(method, steps, epochs):
    (training,), (timing,) = split(f"{method} epochs=5 link=2mbit {PACED}")
    assert (training.epochs, timing.steps, timing.epochs) == (5, steps, epochs)


def test_a_single_config_becomes_a_sweep_only_if_it_is_paced():
    assert request(f"link=2mbit {PACED}", multirun=False).resolved().kind == Kind.SWEEP
    assert request("target_accuracy=0.9", multirun=False).resolved().kind == Kind.RUN


@pytest.mark.parametrize("typed", ["", SWEEP])
def test_a_resume_has_the_same_runs(tmp_path, typed):
    begun = request(SWEEP).resolved()
    write_sweep(tmp_path, begun)
    assert request_to_resume(request(f"{typed} resume={tmp_path}"), tmp_path, None).variants == begun.variants


@pytest.mark.parametrize(
    ("steps", "per_epoch", "every"), [(4690, 469, 0.1), (300, 100, 0.1), (60, 100, 0.02), (3, 10**6, 0.001)]
)
def test_readings_come_each_tenth_of_an_epoch_or_thirty_times_a_run(steps, per_epoch, every):
    assert usual_test_every(steps, per_epoch) == every


@pytest.mark.parametrize(
    ("line", "script", "said"),
    [
        ("target_accuracy=97", (), "Use target_accuracy=0.97"),
        (f"link=2mbit adaptive_batch=true {PACED}", (), "adaptive_batch=true does not go with"),
        ("target_accuracy=0.9", (__file__,), "not for a script's"),
    ],
)
def test_a_target_that_cannot_be_measured_is_refused(line, script, said):
    with pytest.raises(BadInput, match=said):
        request(line, script=script).resolved()
