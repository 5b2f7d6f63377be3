"""With two ranks, every backend gives the very bits of a program that shares no code with ours."""

import functools
import math

import plain
import pytest
from support import DEEPSPEED, LOSSLESS, SHARDED, exhaustive, first_of, matrix
from torch import optim

BACKENDS = ["serial", *LOSSLESS]
# Both end each epoch with a short step. convnet's has a short micro-batch; ResNet's leaves rank 1 idle.
WORK = {
    "convnet": "dataset.samples=300 batch_size=16 accumulate=3 epochs=3",
    "convnet_adamw": "dataset.samples=300 batch_size=16 global_batch=80 epochs=2 optimizer=adamw clip=0.5 "
    "decay=cosine",
    "resnet18": "model=resnet18 dataset.samples=19 batch_size=4 accumulate=2 epochs=2 lr=0.01 "
    "optimizer.momentum=0.9 optimizer.nesterov=true optimizer.weight_decay=5e-4",
}

QUICK = [("convnet_adamw", "allreduce"), ("convnet_adamw", "ddp"), ("convnet", "byteps")]


@functools.cache
def expected(work):
    if work == "convnet":
        return plain.train(
            plain.convnet, lambda p: optim.SGD(p, 0.05), samples=300, batch=16, per_step=96, epochs=3
        )
    if work == "convnet_adamw":
        return plain.train(
            plain.convnet,
            optim.AdamW,
            samples=300,
            batch=16,
            per_step=80,
            epochs=2,
            clip=0.5,
            schedule=lambda o: optim.lr_scheduler.LambdaLR(
                o, lambda n: (1 + math.cos(math.pi * (n / 8))) / 2
            ),
        )
    nesterov = functools.partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True, weight_decay=5e-4)
    return plain.train(plain.resnet18, nesterov, samples=19, batch=4, per_step=16, epochs=2)


@pytest.mark.parametrize(
    ("work", "backend"),
    [
        *(pytest.param(*case, marks=pytest.mark.quick) for case in QUICK),
        *(case for case in matrix(["convnet", "convnet_adamw"], BACKENDS) if case not in QUICK),
        *(exhaustive("resnet18", name) for name in BACKENDS),
    ],
)
def test_two_ranks_train_the_model_of_a_plain_program(train, work, backend):
    run = train(f"{WORK[work]} backend={backend} dataset.test_samples=200")
    digest, losses, accuracy = expected(work)
    assert run.record.verdict == "identical"
    assert run.record.weights_sha256 == digest
    assert run.steps["loss"].tolist() == pytest.approx(losses, rel=1e-12)
    assert run.record.test_accuracy == accuracy


@pytest.mark.parametrize("backend", first_of(SHARDED, 3))
def test_two_sharded_ranks_do_too(train, backend):
    """From stage 2 on DeepSpeed exchanges each micro-batch, and so adds them in another order."""
    run = train(f"{WORK['convnet']} backend={backend} dataset.test_samples=200")
    digest, losses, accuracy = expected("convnet")
    if backend in DEEPSPEED[1:]:
        assert run.record.verdict == "equivalent"
    else:
        assert (run.record.verdict, run.record.weights_sha256) == ("identical", digest)
    assert run.steps["loss"].tolist() == pytest.approx(losses, rel=1e-5)
    assert run.record.test_accuracy == accuracy


def test_checking_leaves_the_weights_as_they_would_have_been(train):
    line = "model=branchnet optimizer=adamw augment=crop_flip steps=12"
    records = [train(f"{line} check={check}").record for check in ("none", "auto", "every_step")]
    assert [record.verdict for record in records] == ["unchecked", "identical", "identical"]
    assert len({record.weights_sha256 for record in records}) == 1


def test_loader_workers_and_pinning_change_nothing_but_the_seed_does(train):
    line = "augment=crop_flip dataset.samples=200 epochs=2"
    usual, loaded = train(line).record, train(f"{line} loader_workers=2 pin_memory=true").record
    assert loaded.verdict == "identical"
    assert loaded.weights_sha256 == usual.weights_sha256
    assert train(f"{line} seed=1").record.weights_sha256 != usual.weights_sha256


def test_one_global_batch_is_one_computation_at_any_world_size(train):
    line = "dtype=float64 batch_size=8 global_batch=56 dataset.samples=300 epochs=2"
    alone = train(f"{line} backend=serial nodes=1").steps["loss"]
    for layout in ("backend=ddp nodes=3", "backend=byteps nproc_per_node=[3,2] servers=2"):
        assert train(f"{line} {layout}").steps["loss"].tolist() == pytest.approx(alone.tolist(), rel=1e-12)


def test_the_default_run_learns_to_read_digits(train):
    record = train("dataset.test_samples=1000").record
    assert record.test_accuracy > 0.8
    assert record.samples_per_second == pytest.approx(64 / record.step_seconds)
