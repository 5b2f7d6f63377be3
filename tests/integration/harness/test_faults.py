"""Every fault, on every backend where it can occur."""

import itertools

import pytest
import torch
from support import DEEPSPEED, LOSSLESS, LOSSY, SHARDED, exhaustive, first_of, matrix

from bench.config.hydra_config import compose
from bench.errors import Inapplicable
from bench.harness.faults.catalogue import FAULTS
from bench.launch.prepare import prepare

# Three ranks, and epochs of three full steps and one of 14 samples, dealt as 8, 6 and none.
SET_UP = "nodes=3 batch_size=8 dataset.samples=86 epochs=2"
# The fault's own settings; then the cause, the step, the rank and words of the message.
CASES = {
    "sum_not_mean": ("", "gradient_scale", 0, 0, "3.000 times the mean over 3 ranks. They are being summed"),
    "divide_twice": ("", "gradient_scale", 0, 0, "0.333 times"),
    "skip_reduce": ("", "not_reduced", 0, 0, "nothing was exchanged"),
    "dropped_rank": ("", "missing_rank", 0, 2, "rank 2's share"),
    "stale_gradient": ("", "stale_gradient", 1, 0, "conv1.weight is the previous step's"),
    "corrupt_elements": ("", "corrupt_gradient", 0, 2, "of fc1.weight"),
    "hidden_fp16": ("", "precision_loss", 0, 0, "float16"),
    "mean_of_means": ("", "unequal_weighting", 3, 0, "8 of the step's 14"),
    "clip_before_reduce": ("clip=0.1", "local_gradient", 0, 0, "Clip after"),
    "no_broadcast": ("", "replicas_differ", 0, 1, "Broadcast the weights"),
    "unsynced_buffers": ("model=branchnet", "buffers_differ", 1, 1, "norm.running_mean"),
    "same_data": ("", "duplicate_samples", 0, 1, "ranks 0, 1 and 2 drew the same 8"),
    "padded_sampler": ("", "duplicate_samples", 3, 1, "1 sample was drawn a second time"),
    "no_set_epoch": ("", "order_repeats", 4, 0, "set_epoch"),
    "same_dropout": ("", "shared_randomness", 0, 1, "ranks 0, 1 and 2"),
    "scheduler_per_rank": ("decay=cosine", "learning_rate", 1, 0, "once a step"),
    "zero_for_unused": (
        "model=branchnet optimizer=adamw",
        "optimizer_update",
        None,
        0,
        "no rank used branch.weight",
    ),
}
OF_SHARDING = {
    "clip_by_shard": ("clip=0.1", "optimizer_update", 0, 0, "by the norm of its own shard"),
    "no_gather": ("", "replicas_differ", 0, 2, "gather the weights after every update"),
    "early_optimizer": ("", "optimizer_update", 0, 0, "make the optimizer after it"),
}
# The sharded backends under which each can occur, where that is not all.
OCCURS_UNDER = {
    "clip_by_shard": ["fsdp", *DEEPSPEED],
    "no_gather": ["zero", *DEEPSPEED[:2]],
    "early_optimizer": ["fsdp"],
    "skip_reduce": ["zero"],
    "clip_before_reduce": ["zero", DEEPSPEED[0]],
    **dict.fromkeys(["no_broadcast", "zero_for_unused"], ("fsdp", "zero")),
}
QUICK = {
    *((fault, "fsdp") for fault in ("clip_by_shard", "early_optimizer", "no_broadcast", "corrupt_elements")),
    *(("no_gather", "zero"), ("dropped_rank", DEEPSPEED[2]), ("clip_by_shard", DEEPSPEED[1])),
}

# In this order, the diagonal pairs each fault with a backend on which it can occur.
BACKENDS = [*LOSSY, "allreduce", "bucketed", "ddp", "byteps", "byteps_optimizer", "serial", "byteps_ddp"]
BACKENDS += [backend for backend in LOSSLESS if backend not in BACKENDS]


def can_occur(line):
    try:
        prepare(compose(line.split()))
    except Inapplicable:
        return False
    return True


def test_every_fault_has_a_case():
    assert {*CASES, *OF_SHARDING, "double_reduce", "weigh_by_samples", "early_layer"} == set(FAULTS)
    assert not any(map(cannot, CASES, BACKENDS * 2))


def cannot(fault, backend):
    if backend == "serial":
        return CASES[fault][1] not in (
            *("unequal_weighting", "duplicate_samples", "order_repeats", "shared_randomness"),
            *("learning_rate", "optimizer_update"),
        )
    if backend in SHARDED:
        return backend not in OCCURS_UNDER.get(fault, SHARDED)
    return (fault, backend) in {
        *(("hidden_fp16", lossy) for lossy in LOSSY),
        ("no_broadcast", "byteps_ddp"),
    }


@pytest.mark.parametrize(
    ("fault", "backend"),
    [
        *matrix(CASES, BACKENDS),
        *(
            pair if pair in QUICK else exhaustive(*pair)
            for pair in itertools.product(CASES | OF_SHARDING, SHARDED)
        ),
    ],
)
def test_a_fault_is_caught_where_it_first_acts_with_its_cause(train, fault, backend):
    settings, cause, step, rank, words = (CASES | OF_SHARDING)[fault]
    if fault == "unsynced_buffers" and backend in DEEPSPEED:  # which cannot take branchnet
        settings, words = (
            "model=custom model.factory=features:build model.args.names=[batch_norm]",
            "running_mean",
        )
    line = f"{SET_UP} {settings} fault={fault} backend={backend}"
    if step is not None and fault != "scheduler_per_rank":
        line += f" steps={step + 1}"
    if cannot(fault, backend):
        assert not can_occur(line)
        return
    record = train(line).record
    finding = record.finding
    assert (record.verdict, record.exit_status) == ("different", 3)
    assert (finding.cause, finding.rank) == (cause, rank)
    assert finding.step == (first_step_without_the_branch(line) if step is None else step)
    assert words in finding.message


@pytest.mark.parametrize(
    ("fault", "backend"),
    first_of(
        itertools.product(
            ["dropped_rank", "sum_not_mean", "stale_gradient", "same_data"], ["ddp", "fsdp", "deepspeed"]
        )
    ),
)
def test_a_fault_is_caught_in_a_users_model_too(train, fault, backend):
    line = f"{SET_UP} steps=2 model=custom model.factory=theirs:Stack fault={fault} backend={backend}"
    assert train(line).record.finding.cause == CASES[fault][1]


def test_wrong_weights_leave_a_samplers_micro_batches_as_they_are():
    spec = prepare(compose(["sampler=distributed", "nodes=2", "batch_size=8", "dataset.samples=20"]))
    for fault in ("mean_of_means", "weigh_by_samples"):
        last = FAULTS[fault].inject(spec).plan.step(1)
        assert [len(batch.indices) for batch in last.batches] == [2, 2]


def test_sharding_groups_that_never_meet_are_named(train):
    finding = train("backend=fsdp nodes=4 backend.shard=2 steps=1 fault=skip_reduce").record.finding
    assert (finding.cause, finding.step) == ("not_reduced", 0)
    assert "the mean over ranks 0 to 1 alone" in finding.message


def first_step_without_the_branch(line):
    for step in prepare(compose(line.split())).plan.steps():
        draws = [
            torch.rand((), generator=torch.Generator().manual_seed(batch.seed)) for batch in step.batches
        ]
        if min(draws) >= 0.3:
            return step.index
    raise AssertionError("the branch is always used")


@pytest.mark.parametrize(
    ("fault", "settings"),
    matrix(
        ["divide_twice", "dropped_rank", "corrupt_elements", "stale_gradient", "same_data"],
        ["optimizer=adamw accumulate=3 model=branchnet", "dtype=float64 nodes=4", "reduction=exact"],
    ),
)
def test_causes_hold_under_other_training(train, fault, settings):
    assert train(f"{SET_UP} steps=2 {settings} fault={fault}").record.finding.cause == CASES[fault][1]


@pytest.mark.parametrize(
    ("backend", "nodes"), first_of([("ddp", 2), ("ddp", 3), ("allreduce", 5), ("byteps", 2)])
)
def test_averaging_twice_is_harmless_but_its_bytes_are_noted(train, backend, nodes):
    record = train(f"backend={backend} nodes={nodes} steps=6 fault=double_reduce").record
    assert record.verdict == ("identical" if nodes == 2 else "equivalent")
    assert 2 < record.basis.bytes_sent / record.basis.bytes_needed < 2.5  # with the messages' headers
    assert "averaged twice" in record.notes[0]


def test_an_expected_cause_is_a_note_and_hides_no_other(train):
    record = train("steps=3 fault=same_data expect=[duplicate_samples]").record
    assert (record.verdict, record.finding) == ("identical", None)
    assert "ranks 0 and 1 drew the same 32 samples" in record.notes[0]

    def both(spec):
        return FAULTS["divide_twice"].inject(FAULTS["same_data"].inject(spec))

    assert train("steps=3 expect=duplicate_samples", inject=both).record.finding.cause == "gradient_scale"


@pytest.mark.parametrize("fault", first_of((fault for fault in reversed(CASES) if fault != "same_data"), 3))
def test_an_expected_cause_raises_no_alarm_through_its_consequences(train, fault):
    settings, cause, *_ = CASES[fault]
    record = train(f"{SET_UP} {settings} fault={fault} expect={cause}").record
    replayable = cause in ("duplicate_samples", "order_repeats", "shared_randomness", "buffers_differ")
    assert (record.verdict, record.exit_status) == (("equivalent", 0) if replayable else ("unchecked", 5))
    assert record.basis.excused == [cause]
    assert record.notes[0].startswith(f"Expected, {cause}")


def test_a_fault_that_happens_not_to_act_says_so(train):
    record = train("fault=clip_before_reduce clip=1000 steps=2").record
    assert record.verdict == "identical"
    assert any("left no trace" in note for note in record.notes)
