"""`reduction=exact` trains one model, whatever the backend and the number of ranks."""

import pytest
import torch
from support import at, first_of

ALL = [
    f"backend={backend} nodes={nodes}"
    for backend in ("serial", "allreduce", "ddp", "byteps")
    for nodes in (1, 2, 3, 4, 7)
]
SOME = [
    "backend=serial nodes=1",
    "backend=allreduce nodes=2",
    "backend=ddp nodes=3",
    "backend=bucketed nodes=4",
    "backend=byteps nproc_per_node=[3,2]",
]


@pytest.mark.parametrize(
    ("work", "layouts"),
    first_of(
        [
            (
                "model=branchnet optimizer=adamw batch_size=4 global_batch=20 dataset.samples=47 epochs=3",
                SOME,
            ),
            ("batch_size=4 global_batch=48 dataset.samples=65 epochs=2", ALL),
            (
                "model=resnet18 batch_size=2 global_batch=6 steps=2 lr=0.001",
                [SOME[0], "backend=byteps nodes=2"],
            ),
        ]
    ),
    ids=["branchnet", "convnet", "resnet18"],
)
def test_one_global_batch_gives_one_model_on_every_backend_and_world_size(train, work, layouts):
    runs = [train(f"reduction=exact {work} {layout} dataset.test_samples=100") for layout in layouts]
    assert {run.record.verdict for run in runs} == {"identical"}
    assert len({(run.record.weights_sha256, run.record.test_accuracy, run.record.loss) for run in runs}) == 1


def test_shared_masks_are_the_same_at_every_world_size_too(train):
    line = "reduction=exact same_masks=true expect=shared_randomness global_batch=128 steps=2"
    records = [train(f"{line} nodes={nodes}").record for nodes in (1, 2, 3)]
    assert len({(record.verdict, record.weights_sha256) for record in records}) == 1
    assert all("same dropout masks" in record.notes[0] for record in records)


def test_exact_is_the_same_training_for_twice_the_bytes(train):
    native, exact = (
        train(f"reduction={how} accumulate=2 dataset.samples=300 epochs=2") for how in ("native", "exact")
    )
    assert exact.steps["loss"].tolist() == pytest.approx(native.steps["loss"].tolist(), rel=1e-5)
    assert exact.record.basis.bytes_sent / native.record.basis.bytes_sent == pytest.approx(2, abs=0.02)
    assert not [note for note in exact.record.notes if "twice" in note]


def test_an_exact_exchange_is_held_to_the_last_bit(train):
    inject = at(1, [0, 1, 2], lambda gradients, _: gradients[1].view(torch.int32)[0].bitwise_xor_(1))
    finding = train("reduction=exact nodes=3 steps=2", inject=inject).record.finding
    assert (finding.step, finding.tensor) == (1, "conv1.bias")


def test_a_gradient_past_the_range_ends_the_run_with_its_name(train):
    record = train("reduction=exact lr=1000 steps=20", fails=True).record
    assert record.status == "failed"
    assert "reduction=exact cannot sum the gradient of" in record.error


def test_zero_shards_the_update_of_an_exact_run(train):
    line = "reduction=exact optimizer=adamw nodes=3 batch_size=4 steps=3"
    plain, sharded = (train(f"{line} backend={backend}").record for backend in ("ddp", "zero"))
    assert (sharded.verdict, sharded.weights_sha256) == ("identical", plain.weights_sha256)
    assert sum(rank.optimizer for rank in sharded.memory) == plain.memory[0].optimizer
