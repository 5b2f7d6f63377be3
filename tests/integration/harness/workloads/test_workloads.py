import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench.config.compose import compose
from bench.config.schema import Config
from bench.harness.recipe import Recipe
from bench.harness.workloads.models import MODELS
from bench.harness.workloads.plan import Plan
from bench.launch.prepare import prepare

sizes = {"samples": st.integers(2, 200), "batch": st.integers(2, 9), "per_step": st.integers(1, 7)}


def plan(samples, batch, per_step, ranks, **more):
    return Plan.of(
        Config(nodes=ranks, batch_size=batch, global_batch=batch * per_step, epochs=2, **more), samples
    )


@given(**sizes, ranks=st.integers(1, 8))
def test_an_epoch_holds_each_sample_once_and_weighs_all_in_a_step_alike(samples, batch, per_step, ranks):
    steps = list(plan(samples, batch, per_step, ranks).steps())
    for epoch in (0, 1):
        drawn = [b.indices for step in steps if step.epoch == epoch for b in step.batches]
        assert sorted(np.concatenate(drawn)) == list(range(samples))
        assert min(map(len, drawn)) > 1
    for step in steps:
        each = [b.weight / len(b.indices) / ranks for b in step.batches]
        assert each == pytest.approx([1 / sum(len(b.indices) for b in step.batches)] * len(each))
        for rank in {b.rank for b in step.batches}:
            *earlier, last = step.micro_batches(range(rank, rank + 1))
            assert last.is_last
            assert not any(b.is_last for b in earlier)


@given(**sizes, ranks=st.integers(2, 8))
def test_micro_batches_and_their_seeds_do_not_depend_on_the_world_size(samples, batch, per_step, ranks):
    def contents(world):
        steps = plan(samples, batch, per_step, world).steps()
        return [sorted((b.position, b.seed, b.indices.tolist()) for b in step.batches) for step in steps]

    assert contents(ranks) == contents(1)


def test_samples_are_dropped_or_left_in_order_only_when_asked():
    steps = list(plan(10, 2, 2, 2, drop_last=True, shuffle=False).steps())
    assert [[b.indices.tolist() for b in step.batches] for step in steps] == [
        [[0, 1], [2, 3]],
        [[4, 5], [6, 7]],
    ] * 2


@pytest.mark.parametrize(
    ("line", "steps"), [("", 189), ("steps=500", 500), ("epochs=1 steps=99", 63), ("epochs=9 steps=5", 5)]
)
def test_a_run_ends_at_the_first_of_its_limits(line, steps):
    assert Plan.of(compose(line.split()), 4000).total_steps == steps


@pytest.mark.parametrize(
    ("decay", "scheduler"),
    [
        ("cosine", lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)),
        (
            "exponential",
            lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.01 ** (1 / 50)),
        ),
    ],
)
def test_decay_follows_torchs_scheduler(decay, scheduler):
    recipe = Recipe.of(compose([f"decay={decay}", "lr=0.3"]), lambda step: step / 50)
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.3)
    theirs = scheduler(optimizer)
    for step in range(50):
        assert 0.3 * recipe.share_of_rate(step) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def test_augmentation_shifts_by_up_to_four_pixels_and_flips_some():
    line = ["dataset=synthetic", "dataset.samples=64", "batch_size=64", "nodes=1"]
    spec, usual = prepare(compose([*line, "augment=crop_flip"])), prepare(compose(line))
    (batch,) = spec.plan.step(0).batches
    padded = torch.nn.functional.pad(usual.workload.load(batch)[0], [4] * 4, value=-0.5 / 0.2)
    moves = []
    for image, original in zip(spec.workload.load(batch)[0], padded, strict=True):
        (move,) = [
            (top, left, flip)
            for top, left, flip in np.ndindex(9, 9, 2)
            if torch.allclose(original[:, top : top + 32, left : left + 32].flip([2] * flip), image)
        ]
        moves.append(move)
    assert [set(values) for values in zip(*moves, strict=True)] == [set(range(9)), set(range(9)), {0, 1}]


@pytest.mark.parametrize(("shape", "classes"), [((1, 28, 28), 10), ((3, 32, 32), 100)])
@pytest.mark.parametrize("name", MODELS)
def test_every_model_fits_every_data_set_and_is_as_it_declares(name, shape, classes):
    with torch.device("meta"):
        model = MODELS[name].build(shape, classes).eval()
        assert model(torch.empty(2, *shape)).shape == (2, classes)
    assert MODELS[name].batch_norm == bool(list(model.buffers()))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "line", ["model=resnet50 nodes=2 backend=byteps dataset=synthetic", "model=vgg16 nodes=1 backend=serial"]
)
def test_the_large_models_train(train, line):
    record = train(f"{line} batch_size=2 steps=1").record
    assert (record.status, record.verdict) == ("ok", "identical")
