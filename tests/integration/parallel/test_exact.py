import functools
import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import at, first_of

from bench.errors import RunFailure
from bench.parallel.fixed_point import mean_from_grid, to_grid


def terms_of(values, dtype=torch.float64):
    return [to_grid(torch.tensor([value], dtype=dtype), len(values), "w") for value in values]


def whole_sum(values):
    return sum(round(Fraction(value) * 2**36) for value in values)


@st.composite
def summable(draw):
    count = draw(st.integers(1, 40))
    edge = 2**17 / count - 2**-35
    values = st.floats(-edge, edge) | st.sampled_from([edge, -edge, 2**-37, 3 * 2**-37])
    return draw(st.lists(values, min_size=count, max_size=count))


@given(summable(), st.randoms(use_true_random=False))
def test_any_order_and_any_split_give_the_sum_of_whole_numbers(values, random):
    terms = terms_of(values)
    while len(terms) > 1:
        random.shuffle(terms)
        terms.append(terms.pop() + terms.pop())
    assert int(terms[0]) == whole_sum(values)
    mean = mean_from_grid(terms[0], len(values), torch.float64)
    assert mean.item() == float(Fraction(whole_sum(values), 2**36 * len(values)))


@given(st.integers(1, 5000), st.sampled_from([1, -1]))
def test_the_edge_of_the_range_is_refused_and_just_inside_it_sums_exactly(count, sign):
    limit = 2**17 / count
    with pytest.raises(RunFailure, match="gradient of w"):
        to_grid(torch.tensor([0, sign * limit, math.nan], dtype=torch.float64), count, "w")
    inside = sign * (limit - 2**-35)
    term = to_grid(torch.tensor([inside], dtype=torch.float64), count, "w")
    assert int(term.expand(count).cumsum(0)[-1]) == count * whole_sum([inside])


@given(st.integers(2, 5000))
def test_nothing_that_is_accepted_can_leave_the_exact_range(count):
    value = math.nextafter(2**17 / count, 0)
    try:
        term = to_grid(torch.tensor([value], dtype=torch.float64), count, "w")
    except RunFailure:
        assert count * whole_sum([value]) > 2**53
    else:
        assert count * int(term) <= 2**53


@given(st.lists(st.sampled_from([1.5, math.nan, math.inf, -math.inf]), min_size=1, max_size=6))
def test_nan_and_infinity_are_carried_through(values):
    total = functools.reduce(torch.add, terms_of(values, torch.float32))
    mean = mean_from_grid(total, len(values), torch.float32).item()
    assert mean == pytest.approx(sum(values) / len(values), nan_ok=True)


def test_a_tiny_negative_gradient_becomes_plain_zero():
    assert math.copysign(1, terms_of([-1e-30])[0].item()) == 1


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
