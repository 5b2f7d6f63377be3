"""The verdicts and causes of `check`, on made-up evidence."""

import numpy as np
import pytest
from made_up_evidence import judged, mix, random_gradient, step

from bench.verify.evidence.twin import Batch, Gradients, TwinUpdate
from bench.verify.twin.checklist import UPDATES
from bench.verify.twin.step_judge import NeedsControl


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


def test_an_equal_rate_does_not_make_up_for_a_small_factor():
    ranks, twin = step(0, given=(0.502, 0.502), hyperparameters=[{"lr": 0.1}])
    ranks[0].is_plain_sgd = True
    assert judged([(ranks, twin)], disturbed(1e-6)).finding().figures["factor"] == pytest.approx(1.004)


@pytest.mark.parametrize("given", [[(0.998, 0.998)], [(0.3, 0.7), (1, 1)], [(1.2, 0.8)]])
def test_a_draw_that_the_twin_lacks_may_give_the_number_of_ranks_by_chance(given):
    steps = [step(number, weights, other_draw="it draws from numpy") for number, weights in enumerate(given)]
    assert judged(steps).verdict() == "unchecked"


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
    assert (found.cause, found.step) == ("unexplained", 0)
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


@pytest.mark.parametrize("broken", ["twin", "ranks"])
def test_weights_that_are_not_finite_never_pass_for_a_checked_update(broken):
    steps = [step(number) for number in range(3)]
    for ranks, twin in steps:
        for update in (*ranks, twin):
            is_broken = (update is twin) == (broken == "twin")
            update.weights_before = {"net:first": np.zeros(4)}
            update.weights_after = {"net:first": np.full(4, np.nan if is_broken else 1.0)}
    verifier = judged(steps)
    assert (UPDATES in verifier.summary([]).checked, verifier.verdict() == "different") == (
        (broken == "ranks",) * 2
    )
