"""Crossing the barrier between steps changes no bit, and the checks cover the steps that overlap."""

import functools
import itertools
import json
import random

import crossing
import features
import pytest
import torch
from any_model import EVEN, IDLE, UNEVEN, model, plain_weights, work
from support import carried_on, exhaustive, first_of, killed_at

from bench.config.hydra_config import compose
from bench.errors import BadInput
from bench.launch.prepare import prepare
from bench.parallel.bucketed import Bucket
from bench.parallel.wrapper.driven import WrappedEngine
from bench.report.summary import format_run
from bench.system.patching import around

CROSSING = "backend.cross_barrier=true backend.bucket_mb=0.004"
NETWORK = "launcher=emulated link=1gbit"


def ours(name):
    return f"model=custom model.factory=crossing:{name}"


def outcome(record):
    return record.verdict, record.finding and record.finding.message, record.weights_sha256


@pytest.mark.parametrize(
    ("line", "steps"),
    [
        ("backend=bucketed check=every_step", IDLE),
        (f"backend=byteps {NETWORK}", UNEVEN),
        exhaustive(f"backend=bucketed {NETWORK} check=none", EVEN),
        exhaustive("backend=byteps nodes=1 nproc_per_node=2", IDLE),
    ],
)
def test_a_model_that_uses_its_weights_in_any_way_trains_as_in_a_plain_loop(train, line, steps):
    record = train(f"{ours('Roundabout')} {work(steps)} {CROSSING} {line}").record
    assert record.weights_sha256 == plain_weights(crossing.Roundabout, steps)
    assert record.verdict == ("unchecked" if "check=none" in line else "identical")
    assert record.cross_barrier.steps == record.steps - 3  # all but the first two and the last


# These write to a weight, or are TorchScript, and so keep the barrier.
CROSSABLE = [name for name in features.FEATURES if name not in ("teacher", "constrained", "scripted")]


@pytest.mark.parametrize("part", first_of(range(4)))
def test_a_composed_model_crosses_with_the_plain_loops_bits(train, part):
    names = random.Random(0).sample(CROSSABLE, len(CROSSABLE))[part::4]
    steps = EVEN if features.NEED_EVEN_STEPS & set(names) else UNEVEN
    record = train(f"{model(*names)} {work(steps)} backend=bucketed {CROSSING}").record
    assert outcome(record) == (
        "identical",
        None,
        plain_weights(functools.partial(features.build, names), steps),
    )


@pytest.mark.parametrize(
    "line",
    first_of(
        [
            "model=branchnet optimizer=adamw decay=cosine autocast=bfloat16 accumulate=2",
            "model=transformer dataset=text optimizer=adamw warmup_steps=3",
            "model=resnet18 optimizer.momentum=0.9 optimizer.nesterov=true lr=0.01",
            "model=branchnet optimizer=adamw backend.compression=fp16",
            "model=custom model.factory=text:gpt2 dataset=custom dataset.factory=text:Masked optimizer=adamw",
            "optimizer=custom optimizer.factory=theirs:two_groups",
            "model=resnet18 paced=true paced_speed=200",
            "model=transformer dataset=text compile=true",
        ]
    ),
)
def test_the_weights_and_losses_are_those_with_the_barrier(train, line):
    line = f"backend=bucketed batch_size=4 steps=6 {line}"
    kept, crossed = train(f"{line} backend.cross_barrier=false"), train(f"{line} {CROSSING}")
    assert (kept.record.cross_barrier.crossed, crossed.record.cross_barrier.crossed) == (False, True)
    assert outcome(crossed.record) == outcome(kept.record)
    assert crossed.record.agrees
    assert crossed.steps["loss"].equals(kept.steps["loss"])


def test_beyond_two_ranks_the_clock_changes_no_bit(train):
    line = f"backend=bucketed backend.bucket_mb=0.05 model=branchnet nodes=[2,1,1] {NETWORK} steps=8"
    kept, crossed = (train(f"{line} backend.cross_barrier={on}").record for on in ("false", "true"))
    assert outcome(crossed) == ("identical", None, kept.weights_sha256)


def test_tests_and_checkpoints_see_whole_updates_and_only_steps_with_like_ends_are_timed(train):
    line = "backend=bucketed model=branchnet dataset.test_samples=64 dataset.samples=1280 steps=18"
    line += " test_every=0.7 checkpoint_every=7"
    kept, crossed = train(f"{line} backend.cross_barrier=false"), train(f"{line} {CROSSING}")
    assert outcome(crossed.record) == outcome(kept.record)
    assert [r.test_accuracy for r in crossed.record.readings] == [
        r.test_accuracy for r in kept.record.readings
    ]
    # The barrier follows steps 6, 13 and 17. Step 2 is replayed, and its checks give step 3 a start.
    assert list(crossed.steps.query("timed == 1")["step"]) == [4, 5, 8, 9, 10, 11, 12, 15, 16]
    assert "crossed by 13 steps" in format_run(crossed)


@pytest.mark.quick
def test_the_steps_times_leave_no_gap_in_which_the_exchange_could_go_on(train):
    run = train(f"backend=bucketed steps=9 {CROSSING}")
    events = json.loads((run.folder / "trace.json").read_text())["traceEvents"]
    steps = [event for event in events if event["pid"] == 1 and event["name"].startswith("step ")]
    gaps = [after["ts"] - before["ts"] - before["dur"] for before, after in itertools.pairwise(steps)]
    assert [abs(gap) <= 1 for gap in gaps] == [False] * 2 + [True] * 6  # but for rounding to microseconds
    for step, row in zip(steps, run.steps.itertuples(), strict=True):
        assert not row.timed or row.seconds >= step["dur"] / 1e6 - 2e-6


def test_a_run_that_was_killed_while_steps_overlapped_resumes_to_the_same_bits(train):
    line = "backend=bucketed model=branchnet optimizer=adamw steps=12"
    cut = train(f"{line} {CROSSING} checkpoint_every=5", inject=killed_at(8))
    record = carried_on(f"{line} {CROSSING}", cut.folder)
    assert outcome(record) == outcome(train(f"{line} backend=ddp").record)
    assert (record.resumed[0].step, record.cross_barrier.steps) == (5, 4)


def test_a_run_that_diverges_ends_as_it_does_with_the_barrier(train):
    record = train(f"backend=bucketed steps=40 lr=30 {CROSSING}").record
    assert (record.status, record.verdict, record.cross_barrier.crossed) == ("diverged", "unchecked", True)


@pytest.mark.parametrize(
    ("line", "step", "tensor"),
    [
        # Step 3 is not replayed, but torch's layers are known to use their weights.
        ("backend=bucketed", 3, "conv1.weight"),
        (f"backend=bucketed {ours('own_layers')}", 7, "0.matrix"),
        exhaustive("backend=byteps nodes=3 model=branchnet accumulate=2 check=every_step", 3, "conv.weight"),
    ],
)
def test_a_layer_that_runs_before_its_update_is_named(train, line, step, tensor):
    finding = train(f"{line} steps=8 fault=early_layer {CROSSING}").record.finding
    assert (finding.cause, finding.step, finding.rank, finding.tensor) == ("stale_weights", step, 0, tensor)


@pytest.mark.parametrize("name", first_of(["Taught", "SelfTaught", "Threaded", "Tangent"]))
def test_a_teachers_weights_fused_attention_threads_and_torch_func_all_cross(train, name):
    record = train(f"backend=bucketed {ours(name)} steps=6 {CROSSING}").record
    assert (record.verdict, record.cross_barrier.crossed) == ("identical", True)


def test_a_stale_read_that_the_trial_could_not_see_is_caught_by_the_replay(train):
    finding = train(
        f"backend=bucketed {ours('Viewing')} model.args.after=5 steps=8 {CROSSING}"
    ).record.finding
    assert (finding.cause, finding.step) == ("local_gradient", 7)
    assert "backend.cross_barrier=false" in finding.message


def in_late_updates(first, change):
    """Inject `change(weight)` as the last layer's bucket is received, after that many crossings."""

    def inject(spec):
        crossings = []

        @around(WrappedEngine, "step")
        def _(original, engine, *arguments):
            original(engine, *arguments)
            if engine.barrier.is_crossed:
                crossings.append(engine.barrier.steps)

        @around(Bucket, "receive")
        def _(original, bucket):
            original(bucket)
            if len(crossings) == first and bucket.name == "bucket.0":
                with torch.no_grad():
                    change(bucket.parameters[-1])

        return spec

    return inject


@pytest.mark.parametrize(
    ("crossing", "change", "cause"),
    [
        (1, lambda weight: weight.grad.view(-1)[:1].mul_(1.01), "corrupt_gradient"),
        (3, lambda weight: weight.grad.mul_(2), "unexplained"),  # a step that is not replayed
        (1, lambda weight: weight.mul_(0.99), "optimizer_update"),
    ],
)
def test_an_exchange_or_update_that_goes_wrong_in_the_next_step_is_found(train, crossing, change, cause):
    finding = train(
        f"backend=bucketed steps=8 {CROSSING}", inject=in_late_updates(crossing, change)
    ).record.finding
    assert (finding.cause, finding.step, finding.tensor) == (cause, crossing + 1, "fc2.bias")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("clip=1 reduction=unordered", "clip=1.0 needs the whole gradient"),
        ("clip=1 backend=byteps", "clip=1.0 needs the whole gradient"),
        ("lr_scaling=adascale", "lr_scaling=adascale needs"),
        ("autocast=float16", "autocast=float16 needs"),
        ("reduction=exact", "reduction=exact needs"),
        ("optimizer=custom optimizer.factory=theirs:Normalised", "Normalised needs"),
        ("optimizer=custom optimizer.factory=crossing:hooked_optimizer", "the optimizer has hooks"),
        (model("constrained"), "writes to its parameters"),
        (model("scripted"), "reads a weight unseen"),
        (ours("Viewing"), "reads a weight unseen"),
        ("optimizer=custom optimizer.factory=crossing:Foreach", "fails without a gradient"),
        ("optimizer=custom optimizer.factory=theirs:Lookahead check=none", "Lookahead needs"),
        (ours("subclassed"), "2.matrix is not a plain"),
        exhaustive(ours("self_compiled"), "compiles itself"),
    ],
)
def test_where_crossing_is_not_valid_auto_keeps_the_barrier_and_true_is_refused(line, reason):
    line = f"{'' if 'backend=' in line else 'backend=bucketed'} {NETWORK} dry_run=true {line}"
    spec = prepare(compose(line.split()))
    assert not spec.engine_config.cross_barrier
    assert reason in spec.why_barrier
    with pytest.raises(BadInput, match=reason):
        prepare(compose([*line.split(), "backend.cross_barrier=true"]))


@pytest.mark.exhaustive
def test_auto_crosses_where_a_link_leaves_something_to_hide(train):
    line = "backend=bucketed model=payload model.mb=0.5 backend.bucket_mb=0.1 steps=7"
    paced = "paced=true paced_speed=100"
    slow, one_tensor, local = (
        train(f"{line} {more}").record.cross_barrier
        for more in (f"{paced} launcher=emulated link=10mbit", "launcher=emulated link=100mbit", paced)
    )
    assert (slow.crossed, one_tensor.crossed, local.crossed) == (True, False, False)
    assert "would save" in one_tensor.reason
    assert "without a network" in local.reason
