"""FSDP, ZeRO and DeepSpeed on the one loop. test_same_model.py and test_faults.py run them too."""

import plain
import pytest
import theirs
import torch
from support import DEEPSPEED, SHARDED, at, exhaustive, first_of, killed_at, run_command

from bench import records
from bench.config.hydra_config import compose
from bench.errors import BadInput
from bench.launch.prepare import prepare
from bench.system.processes import in_child

# Each epoch's last step has 14 samples, and leaves all but two ranks idle.
UNEVEN = "batch_size=8 global_batch=72 dataset.samples=86 epochs=2 optimizer=adamw clip=0.1"
STACK = "model=custom model.factory=theirs:Stack"
AWKWARD = "model=custom model.factory=theirs:Awkward dataset=custom dataset.factory=theirs:Noisy"
FEATURE = "model=custom model.factory=features:build model.args.names="


def weights(run):
    return torch.cat([tensor.flatten() for tensor in torch.load(run.folder / "model.pt").values()])


@pytest.mark.parametrize(
    ("backend", "nodes"),
    first_of(
        [("fsdp backend.shard=2", 4), (DEEPSPEED[2], 3), *((name, 5) for name in SHARDED), ("fsdp", 1)], 2
    ),
)
def test_any_number_of_ranks_trains_the_serial_model_apart_from_rounding(train, backend, nodes):
    line = f"{UNEVEN} nodes={nodes} save_model=true dataset.test_samples=100 test_every=1"
    sharded, serial = train(f"{line} backend={backend}"), train(f"{line} backend=serial")
    assert sharded.record.verdict == "equivalent"
    assert weights(sharded).tolist() == pytest.approx(weights(serial).tolist(), abs=2e-5)  # a step is 1e-3
    for readings in zip(sharded.record.readings, serial.record.readings, strict=True):
        assert readings[0].test_accuracy == pytest.approx(readings[1].test_accuracy, abs=0.011)


@pytest.mark.parametrize("backend", first_of(["fsdp", DEEPSPEED[2], "zero", *DEEPSPEED[:2]], 2))
def test_a_users_model_in_blocks_has_the_bits_of_a_plain_program(train, backend):
    """It has tied and frozen weights, activation checkpoints, a count of its calls, and an idle rank."""
    line = f"{STACK} optimizer=adamw batch_size=4 dataset.samples=20 epochs=2 dataset.test_samples=200"
    record = train(f"{line} backend={backend}").record
    sizes = {"samples": 20, "batch": 4, "per_step": 8, "epochs": 2}
    digest, _, accuracy = in_child(lambda: plain.train(theirs.Stack, torch.optim.AdamW, **sizes))
    assert (record.verdict, record.weights_sha256, record.test_accuracy) == ("identical", digest, accuracy)


def test_fsdp_takes_parameters_that_only_some_ranks_use(train):
    line = "model=branchnet optimizer=adamw batch_size=8 global_batch=24 steps=10"
    fsdp, serial = train(f"{line} backend=fsdp").record, train(f"{line} backend=serial").record
    assert (fsdp.verdict, fsdp.weights_sha256) == ("identical", serial.weights_sha256)


@pytest.mark.parametrize("backend", first_of(["fsdp", DEEPSPEED[1]]))
def test_rates_that_depend_on_the_gradients_norms_are_the_serial_ones(train, backend):
    line = "nodes=3 batch_size=8 steps=5 lr_scaling=lena"
    sharded, serial = train(f"{line} backend={backend}"), train(f"{line} backend=serial")
    assert sharded.record.verdict == "equivalent"
    assert sharded.steps["lr"].tolist() == pytest.approx(serial.steps["lr"].tolist(), rel=1e-4)


@pytest.mark.parametrize("line", ["nodes=3", exhaustive("nodes=4 backend.shard=2")])
def test_a_wrong_shard_is_found_on_a_step_that_is_not_replayed(train, line):
    spoil = at(4, [2], lambda shards, _: max(shards, key=torch.numel).mul_(2))
    finding = train(f"backend=fsdp {line} steps=7", inject=spoil).record.finding
    assert (finding.step, finding.tensor) == (4, "fc1.weight")


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    first_of(
        [
            ("fsdp", DEEPSPEED[2], "identical"),
            (DEEPSPEED[1], "fsdp nodes=4 backend.shard=2", "equivalent"),
            ("zero nodes=3", "ddp nodes=2", "equivalent"),
            (DEEPSPEED[2], "zero", "identical"),
            ("ddp", f"{DEEPSPEED[0]} nodes=3", "equivalent"),
            ("fsdp nodes=4 backend.shard=2", "serial nodes=1", "equivalent"),
            *((backend, backend, "identical") for backend in SHARDED),
        ],
        3,
    ),
)
def test_a_checkpoint_resumes_on_another_backend_and_number_of_ranks(train, before, after, verdict):
    line = f"{STACK} model.args.counts=false optimizer=adamw batch_size=8 global_batch=16 steps=7"
    line += " save_model=true"
    cut = train(f"{line} checkpoint_every=4 backend={before}", inject=killed_at(5))
    status, printed = run_command(f"resume={cut.folder}", *f"backend={after}".split(), cwd=cut.folder)
    record, whole = records.read_record(cut.folder), train(f"{line} backend=serial")
    assert (status, record.verdict, record.resumed[0].step) == (0, verdict, 4), printed
    tolerance = 0 if verdict == "identical" else 2e-5
    assert weights(cut).tolist() == pytest.approx(weights(whole).tolist(), abs=tolerance, rel=0)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("backend=fsdp nodes=4 backend.shard=3", "Use one of: 1, 2, 4"),
        ("backend=fsdp reduction=exact", "needs a plain sum"),
        ("backend=deepspeed dtype=float64", "cannot train in dtype=float64"),
        ("backend=deepspeed model=branchnet", "its ranks use different parameters"),
        (f"backend=fsdp {FEATURE}[tied]", "keeps 2.view as a view of a parameter"),
        (f"backend=fsdp {FEATURE}[teacher]", "writes to its parameters"),
        (f"backend=fsdp {FEATURE}[masked]", "has hooks on its parameters"),
        (f"backend=fsdp {FEATURE}[scripted]", "not supported on ScriptModules"),
        (f"backend=deepspeed {STACK} model.args.skip=0.5", "only in some passes"),
        (f"backend=deepspeed {STACK} model.args.skip=1 optimizer=adamw", "never uses blocks.1"),
        (f"backend=fsdp {AWKWARD}", "a parameter without an axis"),
        (f"backend={DEEPSPEED[2]} {FEATURE}[odd_tensors]", "has an empty parameter"),
    ],
)
def test_what_a_library_cannot_do_is_refused_before_the_start(line, words):
    with pytest.raises(BadInput, match=words):
        prepare(compose(line.split()))


def test_a_model_that_skips_blocks_is_gathered_whole(train):
    line = f"{STACK} model.args.skip=0.5 optimizer=adamw steps=6"
    fsdp, serial = train(f"{line} backend=fsdp").record, train(f"{line} backend=serial").record
    assert (fsdp.verdict, fsdp.weights_sha256) == ("identical", serial.weights_sha256)
    assert any("gathered whole" in note for note in fsdp.notes)


def test_a_model_that_begins_to_skip_blocks_fails_with_the_reason_and_does_not_hang(train):
    line = f"backend=fsdp {STACK} model.args.skip=0.5 model.args.skip_from=30 steps=60 batch_size=2"
    assert "must all call the same blocks" in train(line, fails=True).record.error


def test_a_layer_that_is_frozen_in_mid_run_is_not_silently_trained_on(train):
    assert (
        "froze 2.layers.0.weight in mid-run"
        in train(f"backend=fsdp {FEATURE}[phases]", fails=True).record.error
    )


@pytest.mark.parametrize("backend", first_of(["fsdp", *DEEPSPEED[1:]]))
@pytest.mark.parametrize(
    "names", first_of(["checkpointed,batch_norm,history,skipping", "checkpointed,recurrent"])
)
def test_awkward_blocks_train_as_on_one_process(train, backend, names):
    names = names if backend == "fsdp" else names.removesuffix(",skipping")
    line = f"{FEATURE}[{names}] batch_size=4 dataset.samples=12 epochs=3 optimizer.momentum=0.5"
    sharded, serial = train(f"{line} backend={backend}").record, train(f"{line} backend=serial").record
    assert (sharded.verdict, sharded.weights_sha256) == ("identical", serial.weights_sha256)


@pytest.mark.parametrize(
    "line", first_of(["fsdp", DEEPSPEED[2], "fsdp autocast=bfloat16", f"{DEEPSPEED[2]} autocast=bfloat16"])
)
def test_sums_that_the_library_regroups_raise_no_alarm(train, line):
    line = f"model=custom model.factory=theirs:attention batch_size=4 steps=3 backend={line}"
    assert train(line).record.agrees
    assert train(f"{line} global_batch=12 fault=mean_of_means").record.finding.cause == "unequal_weighting"


@pytest.mark.parametrize("backend", first_of(["fsdp", DEEPSPEED[2]]))
def test_a_model_may_keep_references_to_parameters_that_come_and_go(train, backend):
    line = "model=custom model.factory=theirs:Recurrent batch_size=4 global_batch=12 steps=3"
    line += " dataset.test_samples=20"
    sharded, serial = (
        train(f"{line} checkpoint_every=2 backend={name}").record for name in (backend, "serial")
    )
    assert sharded.agrees
    assert (sharded.loss, sharded.test_accuracy) == pytest.approx((serial.loss, serial.test_accuracy))


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["fsdp", DEEPSPEED[2]])
def test_a_paced_model_is_gathered_in_the_real_ones_blocks_and_ends_as_under_ddp(train, backend):
    line = "model=transformer dataset=text batch_size=2 paced=true steps=3"
    sharded, ddp = train(f"{line} backend={backend}").record, train(line).record
    assert (sharded.verdict, sharded.weights_sha256) == ("identical", ddp.weights_sha256)
    assert (
        sharded.basis.bytes_needed == train(f"{line} backend={backend} paced=false").record.basis.bytes_needed
    )
