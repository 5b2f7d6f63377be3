"""The answer that opens a sweep, on made-up runs. One process takes 100 ms for 10 samples."""

import json
import shlex
from dataclasses import asdict, replace

import pytest
from made_up_runs import BY_HAND, MadeUpSweep

from bench.config.request import Request
from bench.records import Cause, Finding, ScriptLoop, Straggler, Verdict
from bench.report import summary
from bench.report.answer import edits
from bench.report.answer.diagnosis import answers
from bench.report.answer.text import format_answers
from bench.report.runs import by_config


@pytest.fixture
def sweep(tmp_path):
    return MadeUpSweep(tmp_path / "sweep")


def answer_to(sweep):
    (answer,) = answers(by_config(sweep.runs))
    return answer


def code_of(answer):
    return [line for advice in answer.advice for edit in advice.edits for line in edit.code]


def test_it_gives_the_efficiency_the_bottleneck_and_the_lines_with_their_gain(sweep):
    sweep.add("nodes=1")
    sweep.add("nodes=2", exchange=25)
    sweep.add("nodes=4", exchange=100, origin="emulated")
    sweep.add("nodes=4 backend=bucketed backend.bucket_mb=2", exchange=25, origin="emulated")
    assert format_answers([answer_to(sweep)]).splitlines() == [
        "",
        "answer    train.py, under ddp on 4 ranks (emulated)",
        "scaling   efficiency 0.80 on 2 ranks and 0.50 on 4 ranks, which is 2.00 times one process's speed, "
        "with a batch that grows with the ranks (40 samples counted in a step on 4 ranks)",
        "limit     the exchange takes 50% of a step",
        "change    backend=bucketed backend.bucket_mb=2.0 ran 1.60 times as fast as ddp "
        "(emulated). That rests on only 1 launch each, so confirm it with repeats=3 or more",
        "edit      At the top of the script:",
        "            import bench",
        '            bench.replace_ddp(backend="bucketed", bucket_mb=2.0)',
        "edit      Or else, in place of the DDP at train.py:31, once the optimizer is made:",
        "            import bench",
        "            model, optimizer = bench.parallelize(model, optimizer, "
        'backend="bucketed", bucket_mb=2.0)',
    ]
    assert json.loads(json.dumps(asdict(answer_to(sweep))))["advice"][0]["gain"]["times"] == pytest.approx(
        1.6
    )


def test_a_script_that_keeps_its_global_batch_scales_strongly(sweep):
    sweep.add("nodes=1", compute=399, samples=40)
    sweep.add("nodes=4", exchange=25, samples=40)
    scaling = answer_to(sweep).scaling
    assert (scaling.kind, scaling.efficiency) == ("strong", {4: pytest.approx(400 / (4 * 125))})


@pytest.mark.parametrize(
    "flaw",
    [
        {
            "verdict": Verdict.DIFFERENT,
            "finding": Finding(Cause.NOT_REDUCED, 0, 0, None, "It sends nothing."),
        },
        {"verdict": Verdict.UNCHECKED},
        {"status": "failed"},
        {"disturbance": 0.5},
        {"emulation_fell_short": True},
    ],
)
def test_a_faster_run_with_a_flaw_is_never_recommended(sweep, flaw):
    sweep.add("nodes=2", exchange=100)
    sweep.add("nodes=2 backend=bucketed", **flaw)
    (advice,) = answer_to(sweep).advice
    assert (advice.text.partition(":")[0], advice.gain, advice.edits) == ("not judged for bucketed", None, [])


def test_a_lossy_backend_of_our_loop_comes_with_the_command_that_judges_it(tmp_path):
    sweep = MadeUpSweep(tmp_path / "sweep", script=())
    sweep.add("nodes=2", exchange=100, test_accuracy=0.9)
    sweep.add("nodes=2 backend=topk backend.ratio=0.1", exchange=20, verdict=Verdict.APPROXIMATE)
    command = answer_to(sweep).advice[0].command
    assert command.endswith("backend=ddp,topk target_accuracy=0.85 seed=1,2,3,4,5 backend.ratio=0.1")


def test_a_script_gets_the_lines_that_try_a_lossy_method(sweep):
    sweep.add("nodes=2", exchange=100)
    sweep.add("nodes=2 backend=local_sgd backend.period=4", verdict=Verdict.APPROXIMATE)
    assert 'bench.replace_ddp(backend="local_sgd", period=4)' in code_of(answer_to(sweep))


def test_a_lossy_backend_comes_second_and_is_not_recommended_by_its_step(sweep):
    sweep.add("nodes=2 backend=ddp_fp16", exchange=20, verdict=Verdict.APPROXIMATE)
    sweep.add("nodes=2", exchange=100)
    sweep.add("nodes=2 backend=bucketed", exchange=60)
    lossless, lossy = answer_to(sweep).advice
    assert (lossless.settings, lossless.is_lossy, lossy.is_lossy) == ("backend=bucketed", False, True)
    assert (lossy.text.startswith("none yet"), "lossy" in lossy.text) == (True, True)
    assert lossy.edits[0].code[-1] == "model.register_comm_hook(None, default_hooks.fp16_compress_hook)"


@pytest.mark.parametrize(
    ("of_ddp", "of_bucketed", "jitter", "noise"),
    [
        ([100], [80], 30, "steps"),
        ([100, 60, 140], [80, 50, 120], 0, "repeats"),
        ([100, 101, 102], [80, 81, 82], 30, None),
    ],
)
def test_a_gain_within_the_noise_gets_no_lines(sweep, of_ddp, of_bucketed, jitter, noise):
    for slow, fast in zip(of_ddp, of_bucketed, strict=True):
        sweep.add("nodes=2", exchange=slow, jitter=jitter)
        sweep.add("nodes=2 backend=bucketed", exchange=fast, jitter=jitter)
    advice = answer_to(sweep).advice[0]
    assert advice.gain.is_clear == bool(advice.edits) == (noise is None)
    assert (f"within the noise of the {noise}" in advice.text) == bool(noise)


def test_runs_of_two_sweeps_give_no_gain(sweep, tmp_path):
    other = MadeUpSweep(tmp_path / "other")
    sweep.add("nodes=2", exchange=100)
    sweep.runs.append(other.add("nodes=2 backend=bucketed"))
    assert not any(advice.gain for advice in answer_to(sweep).advice)


def test_what_was_not_measured_comes_with_a_command_that_is_valid(sweep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    sweep.add("nodes=4 steps=9", exchange=100)
    answer = answer_to(sweep)
    expected = {
        answer.scaling.command: [("ddp", 1), ("ddp", 4)],
        answer.advice[0].command: [("ddp", 4), ("bucketed", 4)],
    }
    for command, runs in expected.items():
        keys, _, script = command.removeprefix("python -m bench -m ").partition(" -- ")
        configs = Request.of(shlex.split(keys), True, None, shlex.split(script)).resolved().configs
        assert [(config.backend.name, config.world_size) for config in configs] == runs
        assert {(config.steps, *config.script) for config in configs} == {(9, *sweep.script)}


@pytest.mark.parametrize(
    ("run", "culprit", "code"),
    [
        ({"exchange": 5}, "nothing", []),
        ({"compute": 199}, "unknown", []),
        ({"data": 50, "exchange": 20}, "data", ["num_workers=2"]),
        (
            {"data": 50, "loop": ScriptLoop("DDP", "Trainer", loader_workers=4)},
            "data",
            ["dataloader_num_workers=8"],
        ),
        ({"data": 50, "loop": ScriptLoop("DDP")}, "data", []),
        ({"exchange": 50, "straggler": Straggler(1, "node1", 2.0)}, "straggler", []),
        ({"exchange": 50, "environment": {"crowded": True}}, "unknown", []),
        (
            {"exchange": 50, "loop": replace(BY_HAND, passes=4, exchanges=4)},
            "exchange",
            [
                "import contextlib",
                "with contextlib.nullcontext() if is_last_micro_batch else model.no_sync():",
            ],
        ),
        ({"exchange": 50, "loop": replace(BY_HAND, models=2, passes=3, exchanges=3)}, "exchange", []),
    ],
)
def test_each_bottleneck_has_its_remedy(sweep, run, culprit, code):
    sweep.add("nodes=1")
    sweep.add("nodes=2", **run)
    answer = answer_to(sweep)
    assert (answer.bottleneck.culprit, code_of(answer)) == (culprit, code)


def test_a_layout_that_crowded_the_cores_gives_way_to_a_smaller_one(sweep):
    sweep.add("nodes=1")
    sweep.add("nodes=2", exchange=25)
    sweep.add("nodes=16", exchange=900, environment={"crowded": True})
    answer = answer_to(sweep)
    assert (answer.ranks, list(answer.scaling.efficiency)) == (2, [2])
    assert "Not known on 16 ranks: more ranks than cores" in answer.scaling.text


def test_a_script_that_shards_is_offered_no_backend(sweep):
    sweep.add("nodes=2", exchange=100, loop=ScriptLoop("FSDP"))
    answer = answer_to(sweep)
    assert (answer.present, answer.advice) == ("FSDP", [])


def test_a_script_that_ran_without_its_own_ddp_is_told_to_add_it(sweep):
    sweep.add("nodes=2 backend=bucketed")
    assert "backend=ddp,bucketed" in answer_to(sweep).advice[0].command


def test_built_in_models_get_an_answer_for_each_workload_but_not_for_each_seed(tmp_path):
    sweep = MadeUpSweep(tmp_path / "sweep", script=None)
    for size in (16, 64):
        for seed in (1, 2):
            sweep.add(f"batch_size={size} seed={seed}", data=50)
    found = answers(by_config(sweep.runs))
    assert [answer.workload.split()[-1] for answer in found] == ["batch_size=16", "batch_size=64"]
    assert "loader_workers=0,2" in found[0].advice[0].command


@pytest.mark.parametrize(
    ("line", "fields", "last"),
    [
        ("backend=bucketed", {"loop": ScriptLoop("DDP", "Trainer")}, 'bench.replace_ddp(backend="bucketed")'),
        ("backend.bucket_mb=5", {"loop": ScriptLoop("DDP", "Trainer")}, "ddp_bucket_cap_mb=5"),
        ("backend=byteps", {"environment": {"server_hosts": [0, 1]}}, 'backend="byteps")'),
        ("backend=byteps", {"environment": {"server_hosts": [2]}}, 'backend="byteps", colocate=False)'),
        # No lines give a script a host that only serves, nor Horovod.
        ("backend=byteps", {"environment": {"server_hosts": [2]}, "origin": "emulated"}, None),
        ("backend=horovod", {}, None),
    ],
)
def test_the_lines_give_the_script_what_was_measured_or_there_are_none(sweep, line, fields, last):
    found = edits.for_backend(sweep.add(line, **fields))
    assert found[-1].code[-1].endswith(last) if last else found == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("framework", [None, "Trainer", "Accelerate", "Lightning"])
@pytest.mark.parametrize("line", ["backend.bucket_mb=5", "backend=ddp_fp16", "backend=ddp_powersgd"])
def test_the_installed_frameworks_take_the_lines_for_ddp(sweep, framework, line):
    from types import SimpleNamespace
    from unittest.mock import Mock

    from accelerate.utils import DistributedDataParallelKwargs
    from transformers import TrainingArguments

    model, handler = Mock(), DistributedDataParallelKwargs()
    made = []
    names = {
        "model": model,
        "trainer": SimpleNamespace(accelerator=SimpleNamespace(ddp_handler=handler)),
        "Accelerator": lambda kwargs_handlers: made.extend(kwargs_handlers),
        "Trainer": lambda strategy: made.append(strategy),
    }
    (edit,) = edits.for_backend(sweep.add(line, loop=ScriptLoop("DDP", framework)))
    exec("\n".join(edit.code), names)
    if "bucket_mb" in line:
        assert "ddp_bucket_cap_mb" in TrainingArguments.__dataclass_fields__
        given = names if not made else vars(made[0]).get("_ddp_kwargs", vars(made[0]))
        assert given["ddp_bucket_cap_mb" if framework == "Trainer" else "bucket_cap_mb"] == 5
        return
    if framework == "Lightning":
        model.register_comm_hook(made[0]._ddp_comm_state, made[0]._ddp_comm_hook)
    elif framework:
        (made or [handler])[0].register_comm_hook(model)
    call = model.register_comm_hook.call_args
    state, hook = call.args or call.kwargs.values()
    assert hook.__name__ == ("fp16_compress_hook" if "fp16" in line else "powerSGD_hook")
    assert "fp16" in line or state.start_powerSGD_iter == 2


@pytest.mark.parametrize("phase", ["data", "exchange"])
def test_a_stall_on_every_fourth_step_is_the_bottleneck(sweep, phase):
    run = sweep.add("nodes=2", data=0, compute=100)
    steps = run.steps
    steps.loc[steps["step"] % 4 == 0, [phase, "seconds"]] += 0.4
    steps.to_csv(run.folder / "steps.csv", index=False)
    bottleneck = answer_to(sweep).bottleneck
    assert (bottleneck.culprit, bottleneck.share) == (phase, pytest.approx(0.5))


def test_the_edits_reach_every_model(sweep):
    loop = replace(BY_HAND, models=2)
    (edit,) = edits.for_backend(sweep.add("backend=bucketed", loop=loop))
    assert edit.code[-1] == 'bench.replace_ddp(backend="bucketed")'
    (edit,) = edits.for_backend(sweep.add("backend=ddp_fp16", loop=loop))
    assert "every other DDP" in edit.where


def test_a_straggler_that_loads_slowly_is_not_said_to_compute_longer(sweep):
    run = sweep.add("nodes=2", data=75, compute=25, straggler=Straggler(0, "node0", 4.0))
    answer = answer_to(sweep)
    for text in (answer.bottleneck.text, summary.format_run(run)):
        assert "to load and compute, 75% of it in `data`" in text
    assert "loader" in answer.advice[0].text


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"loop": ScriptLoop("by hand")}, "under its own exchange on 2 ranks"),
        ({"loop": ScriptLoop("parallelize")}, "under its own choice of our backends on 2 ranks"),
        ({"status": "interrupted"}, "not known: it was interrupted"),
    ],
)
def test_the_answer_says_how_the_script_ran(sweep, fields, words):
    sweep.add("nodes=2", **fields)
    assert words in format_answers([answer_to(sweep)])
