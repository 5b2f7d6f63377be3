"""The user's optimizer and scheduler, the gradient scaler and the compiler, against plain programs."""

import functools

import plain
import pytest
import theirs
import torch
import xxhash
from support import DEEPSPEED, at, carried_on, exhaustive, first_of, killed_at
from torch import optim

from bench.config.hydra_config import compose
from bench.errors import BadInput
from bench.harness.loss_scale import LossScale
from bench.launch.prepare import prepare
from bench.system.processes import in_child

WORK = "batch_size=8 dataset.samples=48 epochs=3"
OWN = "optimizer=custom optimizer.factory="
ONE_CYCLE = "scheduler.factory=torch.optim.lr_scheduler:OneCycleLR scheduler.args.max_lr=0.02"
STEEP = "autocast=float16 loss=custom loss.factory=theirs:steep lr=1e-4 clip=100 batch_size=4 steps=14"


class Parameters(list):
    """For a factory that takes the model."""

    def parameters(self):
        return self


def plain_weights(optimize, schedule=None):
    sizes = {"samples": 48, "batch": 8, "per_step": 16, "epochs": 3}
    return plain.train(plain.convnet, optimize, schedule=schedule, **sizes)[0]


def resumed(train, line, step):
    return carried_on(line, train(f"{line} checkpoint_every={step}", inject=killed_at(step)).folder)


@pytest.mark.parametrize(
    "backend", first_of(["fsdp", "zero", "ddp", "serial", "byteps_optimizer", *DEEPSPEED], 2)
)
def test_parameter_groups_and_a_scheduler_that_also_moves_the_momentum(train, backend):
    record = resumed(train, f"{WORK} {OWN}theirs:two_groups {ONE_CYCLE} backend={backend}", 4)
    cycle = functools.partial(optim.lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=9)
    expected = plain_weights(lambda parameters: theirs.two_groups(Parameters(parameters)), cycle)
    assert (record.verdict, record.weights_sha256) == ("identical", expected)


@pytest.mark.parametrize(
    ("line", "optimize"),
    first_of(
        [
            (f"{OWN}theirs:Signs lr=0.01 backend=fsdp", functools.partial(theirs.Signs, lr=0.01)),
            (f"{OWN}torch.optim:Adafactor backend=zero", optim.Adafactor),
            (f"{OWN}theirs:Normalised lr=0.5", functools.partial(theirs.Normalised, lr=0.5)),
            (f"{OWN}torch.optim:Adagrad backend={DEEPSPEED[1]}", optim.Adagrad),
            (
                "optimizer=adamw optimizer.betas=[0.8,0.9] optimizer.eps=1e-5",
                functools.partial(optim.AdamW, betas=(0.8, 0.9), eps=1e-5),
            ),
        ],
        3,
    ),
)
def test_any_optimizer_is_checked_and_resumed(train, line, optimize):
    record = resumed(train, f"{WORK} {line}", 5)
    assert (record.verdict, record.weights_sha256) == ("identical", plain_weights(optimize))


@pytest.mark.parametrize("backend", first_of(["ddp", "zero", "fsdp", "byteps_optimizer", *DEEPSPEED[1:]]))
def test_a_group_that_is_all_frozen_keeps_its_place(train, backend):
    line = f"model=custom model.factory=theirs:Stack {OWN}theirs:frozen_first steps=3 backend={backend}"
    run = train(f"{line} scheduler.factory=theirs:halving_the_second scheduler.args.name=any")
    assert run.record.verdict == "identical"
    assert run.steps["lr"].tolist() == pytest.approx([(0.1 + 0.1 / 2**step) / 2 for step in range(3)])


def test_a_scheduler_leaves_alone_what_an_optimizer_keeps_in_its_groups(train):
    line = f"{WORK} {OWN}theirs:CountsInGroups lr=0.5 check=none"
    record = train(
        f"{line} scheduler.factory=torch.optim.lr_scheduler:ExponentialLR scheduler.args.gamma=1"
    ).record
    assert record.weights_sha256 == plain_weights(functools.partial(theirs.CountsInGroups, lr=0.5))


def test_a_users_scheduler_that_advances_once_for_each_rank_is_caught(train):
    line = "scheduler.factory=torch.optim.lr_scheduler:ExponentialLR scheduler.args.gamma=0.5 lr=0.1"
    finding = train(f"{line} steps=2 fault=scheduler_per_rank").record.finding
    assert (finding.cause, finding.figures) == ("learning_rate", {"rate": 0.025, "expected": 0.05})


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"{OWN}theirs:only_the_head", "differs in conv1.weight"),
        (f"{OWN}theirs:Lookahead", "gives another update when one is repeated"),
        (f"{OWN}theirs:nothing", "must return one torch.optim.Optimizer"),
        (f"{OWN}theirs:Signs optimizer.args.forgetful=true", "gives another update when one is repeated"),
        (f"{OWN}torch.optim:Adafactor backend=fsdp", "reads the whole tensors"),
        (f"{OWN}theirs:Normalised backend=zero", "reads the whole model"),
        (f"{OWN}torch.optim:LBFGS", "without a closure"),
        (f"{OWN}torch.optim:SGD lr=0.1 optimizer.args.lr=0.2", "lr=0.1 would have no effect"),
        (f"{OWN}torch.optim:SGD optimizer.weight_decay=0.1", "Use optimizer.args.weight_decay"),
        ("scheduler.factory=torch.optim.lr_scheduler:ReduceLROnPlateau", "without a metric"),
        ("optimizer.betas=[0.9,0.99]", "use optimizer=adamw"),
        ("optimizer=adamw optimizer.betas=[0.9]", "is not two numbers"),
        ("autocast=float16 lr_scaling=adascale", "Use autocast=bfloat16"),
        ("compile=true backend=deepspeed backend.stage=3", "cannot be compiled"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_with_the_reason(line, words):
    with pytest.raises(BadInput, match=words):
        prepare(compose(line.split()))


def with_torchs_scaler():
    images, labels = plain.digits("train", 56)
    model, scaler, scales = plain.seeded(1234, plain.convnet), torch.amp.GradScaler("cpu"), []
    optimizer = optim.SGD(model.parameters(), 1e-4)
    for step, (inputs, targets) in enumerate(zip(images.split(4), labels.split(4), strict=True)):
        with torch.autocast("cpu", torch.float16):
            seed = xxhash.xxh3_64_intdigest(f"1234,{step}".encode()) % 2**32
            loss = theirs.steep()(plain.seeded(seed, model, inputs), targets)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 100)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return plain.sha256(model), scales[-1]


def test_the_scaler_skips_what_torchs_does_and_the_checks_go_on(train):
    record = resumed(train, f"{STEEP} nodes=1 shuffle=false", 4)
    digest, scale = in_child(with_torchs_scaler)
    assert (record.verdict, record.weights_sha256) == ("identical", digest)
    assert scale < 2**12
    assert f"ended at {scale:g}." in record.notes[0]
    assert record.basis.steps_watched == 14


@pytest.mark.parametrize(
    "backend", first_of(["fsdp", DEEPSPEED[1], "ddp", "zero", "byteps", "ddp_fp16", *DEEPSPEED[::2]], 2)
)
def test_skipped_steps_raise_no_alarm_and_hide_no_later_mistake(train, backend):
    line = f"{STEEP} nodes=3 backend={backend}"
    right = train(line).record
    assert right.agrees
    assert any("gradient scaler skipped" in note for note in right.notes)
    assert right.loss == pytest.approx(train(f"{STEEP} nodes=3 backend=serial").record.loss, rel=1e-3)
    late = train(line, inject=at(12, range(3), lambda gradients, _: [g.mul_(2) for g in gradients])).record
    assert late.finding.step == 12
    assert late.finding.cause == "gradient_scale" or backend == "ddp_fp16"  # whose checksums are too coarse


def test_a_mistake_in_a_step_that_overflows_has_its_own_cause(train):
    finding = train(f"{STEEP} steps=1 fault=sum_not_mean loss.args.steepness=4").record.finding
    assert (finding.cause, finding.figures) == ("gradient_scale", pytest.approx({"factor": 2}))


def test_a_rank_that_applies_an_overflow_is_named(train):
    def inject(spec):
        if spec.ranks[0] == 1:
            LossScale._overflows = lambda *_: False
        return spec

    finding = train(f"{STEEP} steps=1", inject=inject).record.finding
    assert (finding.cause, finding.step, finding.rank) == ("optimizer_update", 0, 1)


def test_a_run_whose_every_update_was_skipped_is_unchecked(train):
    assert train(f"{STEEP} steps=2").record.verdict == "unchecked"


@pytest.mark.parametrize(
    "line",
    [exhaustive(f"backend={name}") for name in ("ddp", "fsdp autocast=bfloat16", "serial", DEEPSPEED[1])],
)
def test_a_compiled_model_raises_no_alarm_and_hides_no_mistake(train, line):
    """It has dropout, and a last step of another shape."""
    line = f"model=transformer dataset=text dataset.samples=20 batch_size=4 epochs=2 compile=true {line}"
    compiled, eager = train(line).record, train(f"{line} compile=false").record
    assert compiled.verdict == "equivalent"
    assert compiled.weights_sha256 != eager.weights_sha256
    assert compiled.loss == pytest.approx(eager.loss, rel=1e-2 if "bfloat16" in line else 1e-5)
    assert train(f"{line} steps=1 fault=same_dropout").record.finding.cause == "shared_randomness"
