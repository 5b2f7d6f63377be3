"""The rules of `check`, on made-up evidence, and the mathematics beneath them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench.verify.evidence import Evidence
from bench.verify.twin.layout import Source, find_layout
from bench.verify.twin.messages import Batch, Gradients, RankUpdate, TensorError, TwinUpdate
from bench.verify.twin.sketch import sketch
from bench.verify.twin.verifier import NeedsControl, TwinVerifier

NAMES = ("net:first", "net:second")


def random_gradient(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=40) for name in NAMES}


def mix(weights, gradients):
    return {name: sum(w * g[name] for w, g in zip(weights, gradients, strict=True)) for name in NAMES}


def step(number, given=(0.5, 0.5), due=(0.5, 0.5), change=lambda g: g, roundoff=2.0**-24, **of_twin):
    """The ranks mix their gradients by `given`, and the twin by `due`. A small tensor is its own sketch."""
    local = [random_gradient([number, rank]) for rank in range(len(given))]
    delivered, own = mix(given, local), change(mix(due, local))
    ranks = [
        RankUpdate(
            evidence=Evidence(number, gradients=dict.fromkeys(NAMES, number), rates=[0.1]),
            gradients=Gradients(delivered, [gradient]),
            passes=1,
            roundoff=roundoff,
        )
        for gradient in local
    ]
    errors = {n: TensorError(np.linalg.norm(delivered[n] - own[n]), np.linalg.norm(own[n])) for n in NAMES}
    return ranks, TwinUpdate(gradients=Gradients(own, [own]), errors=errors, passes=1, **of_twin)


def judged(steps, control=None, expect=()):
    verifier = TwinVerifier(expect)
    for ranks, twin in steps:
        if not verifier.ledger.is_closed:
            verifier.judge(ranks, twin, control and control(twin))
    verifier.conclude()
    return verifier


def plus_noise(size, seed=99):
    return lambda gradient: mix((1, size), [gradient, random_gradient(seed)])


def disturbed(size):
    return lambda twin: TwinUpdate(gradients=Gradients(plus_noise(size, 98)(twin.gradients.delivered)))


def test_equivalent_needs_a_comparison():
    assert judged([step(0), step(1, change=plus_noise(1e-6))]).verdict() == "equivalent"
    assert judged([(step(0)[0], None)]).verdict() == "unchecked"
    assert judged([]).verdict() == "unchecked"
    assert judged([step(0, given=(0, 0), due=(0, 0))]).verdict() == "unchecked"
    assert judged([step(0, change=plus_noise(np.nan))]).verdict() == "unchecked"


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("power", [-1, 1])
def test_a_multiple_is_a_scale(ranks, power):
    found = judged([step(0, [ranks**power / ranks] * ranks, [1 / ranks] * ranks)]).finding()
    assert (found.cause, found.figures["factor"]) == ("gradient_scale", pytest.approx(ranks**power))


def test_a_scale_on_one_tensor_names_it():
    found = judged([step(0, change=lambda g: g | {"net:second": 2 * g["net:second"]})]).finding()
    assert (found.cause, found.tensor, found.figures["factor"]) == (
        "gradient_scale",
        "second",
        pytest.approx(0.5),
    )


def test_a_rate_that_makes_up_for_a_scale_is_a_note_only_under_plain_sgd():
    for is_plain_sgd, verdict in [(True, "equivalent"), (False, "different")]:
        ranks, twin = step(0, given=(0.25, 0.25), hyperparameters=[{"lr": 0.05}])
        ranks[0].is_plain_sgd = is_plain_sgd
        assert judged([(ranks, twin)]).verdict() == verdict


def test_other_weights_name_the_rank_and_its_weight():
    found = judged([step(0, (1 / 3,) * 3, (0.4, 0.5, 0.1))]).finding()
    assert (found.cause, found.rank, found.figures["weight"]) == (
        "unequal_weighting",
        2,
        pytest.approx(10 / 3),
    )
    found = judged([step(0, given=(1, 0))]).finding()
    assert (found.cause, found.rank) == ("missing_rank", 1)


def test_what_no_weights_explain_needs_a_control_and_three_steps():
    coupled = [step(number, change=plus_noise(0.1)) for number in range(3)]
    with pytest.raises(NeedsControl):
        judged(coupled)
    found = judged(coupled, disturbed(1e-6)).finding()
    assert (found.cause, found.step) == ("coupled_samples", 0)
    assert judged(coupled, disturbed(0.05)).verdict() == "equivalent"
    assert judged([coupled[0], step(1), step(2)], disturbed(1e-6)).verdict() == "unchecked"


def test_a_difference_proves_nothing_if_the_twin_may_have_had_other_inputs():
    verifier = judged([step(0, change=plus_noise(0.5), uncertain=["it draws from numpy"])])
    assert verifier.verdict() == "unchecked"
    assert any("it draws from numpy" in note for note in verifier.notes())


def test_the_bound_follows_the_coarsest_type():
    assert judged([step(0, change=plus_noise(5e-3), roundoff=2.0**-8)]).verdict() == "equivalent"
    assert judged([step(0, due=(0.7, 0.3), roundoff=2.0**-8)]).finding().cause == "unequal_weighting"


def test_an_expected_scale_leaves_the_gradient_unchecked():
    assert judged([step(0, given=(1, 1))], expect=["gradient_scale"]).verdict() == "unchecked"


@pytest.mark.parametrize(
    ("is_shuffled", "offset", "cause"), [(True, 0, "order_repeats"), (True, 1, None), (False, 0, None)]
)
def test_only_a_shuffled_loader_must_change_its_order(is_shuffled, offset, cause):
    steps = [step(number) for number in range(4)]
    for number, (ranks, _) in enumerate(steps):
        epoch, batch = divmod(number, 2)
        for rank, update in enumerate(ranks):
            indices = [100 * rank + 4 * batch + offset * epoch + n for n in range(4)]
            update.batches = [Batch(epoch, 1, batch, indices, {}, is_shuffled, is_training=batch > 0)]
    found = judged(steps).finding()
    assert (found and found.cause) == cause


@given(st.integers(1, 2000), st.lists(st.floats(0, 1), max_size=3))
def test_the_sketches_of_shards_add_up_to_the_wholes(size, shares):
    values = torch.randn(size, dtype=torch.float64, generator=torch.Generator().manual_seed(size))
    cuts = sorted(int(share * size) for share in shares)
    parts = [
        sketch(values[start:end], start, size) for start, end in zip([0, *cuts], [*cuts, size], strict=True)
    ]
    assert np.sum(parts, axis=0) == pytest.approx(sketch(values))
    assert np.linalg.norm(sketch(values)) == pytest.approx(float(values.norm()), rel=0.25)


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_twins_rows_are_found_among_the_ranks_under_other_padding(side):
    def padded(rows):
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)

    rows, order = [torch.arange(length) + 10 * length for length in (2, 3, 5, 7)], (3, 0, 2, 1)
    parts = {Source(0, 0): padded(rows[:2]), Source(0, 1): padded(rows[2:])}
    layout = find_layout(padded([rows[n] for n in order]), parts)
    assert [(row.source.rank, row.number) for row in layout.rows] == [divmod(n, 2) for n in order]
    assert find_layout(padded([rows[0], rows[1] + 1]), parts) is None


@pytest.mark.parametrize(
    ("given", "verdict"), [((0.3, 0.3), "unchecked"), ((0.3, 0.7), "unchecked"), ((1, 1), "different")]
)
def test_a_draw_that_the_twin_lacks_excuses_any_weight_but_the_number_of_ranks(given, verdict):
    assert judged([step(0, given, other_draw="the step draws from numpy")]).verdict() == verdict


@pytest.mark.parametrize(
    ("size", "roundoff", "verdict"),
    [(0.2, 2.0**-24, "different"), (0.001, 2.0**-24, "unchecked"), (0.2, 2.0**-8, "unchecked")],
)
def test_an_error_on_every_second_step_stands_only_where_rounding_cannot_give_it(size, roundoff, verdict):
    steps = [step(n, change=plus_noise(0 if n % 2 else size), roundoff=roundoff) for n in range(6)]
    assert judged(steps, disturbed(1e-6)).verdict() == verdict
