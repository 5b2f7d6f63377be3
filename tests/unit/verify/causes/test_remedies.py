"""A cause is named only on evidence, and its remedy knows what the script does already."""

import pytest
from made_up_evidence import judged, mix, random_gradient, step

from bench.probe.arrangement import OWN_EXCHANGE, Arrangement
from bench.verify.evidence import Loss
from bench.verify.evidence.habits import Habits, LayerOutput, Moment, SeenCollective, TrainerSettings
from bench.verify.evidence.twin import Gradients, TensorError, TwinUpdate
from bench.verify.sketch import norm

GATHER = SeenCollective("all_gather", Moment.FORWARD, "train.py:7", 64, is_floating=True)
ITS_GRADIENT = SeenCollective("reduce_scatter", Moment.BACKWARD, "train.py:9", 64, True, (), True)
TIMES_TWO, HALVED = Loss(by_script=(2,)), Loss(by_script=(0.5,))


def having(made, **habits):
    for update in made[0]:
        update.habits = Habits(**habits)
    return made


def scaled_loss(factor):
    """Each rank's own gradient is too large by a factor, and the exchange averages them."""
    return step(0, change=lambda gradient: mix([1 / factor], [gradient]))


def one_tensor_halved():
    return step(0, change=lambda gradient: gradient | {"net:second": 2 * gradient["net:second"]})


def token_mean():
    return step(0, due=(0.6, 0.4))


def trainer(averages_tokens=True, passes_count=True, has_own_loss=False):
    return TrainerSettings(averages_tokens, passes_count, has_own_loss)


@pytest.mark.parametrize(
    ("made", "said", "unsaid"),
    [
        (step(0, given=(1, 1)), "summed, not averaged", "loss"),
        (step(0, given=(0.25, 0.25)), "divided by the number of ranks twice", "Multiply"),
        (scaled_loss(0.5), "Multiply the loss by the number of ranks", "all_gather"),
        (having(scaled_loss(0.5), loss=HALVED), "Leave the first out", "Multiply"),
        (having(scaled_loss(0.5), loss=TIMES_TWO), "singles out no cause", "Multiply"),
        (having(scaled_loss(0.5), collectives=[GATHER]), "all_gather (train.py:7)", "a sum"),
        (having(scaled_loss(2), loss=TIMES_TWO), "expect=gradient_scale", "summed"),
        (having(scaled_loss(2), loss=Loss(by_script=(2, 2)), trainer=trainer()), "by the Trainer", "summed"),
        (scaled_loss(3), "singles out no cause", "Divide"),
        (having(one_tensor_halved(), collectives=[GATHER]), "Use torch.distributed.nn.all_gather", "singles"),
        (having(one_tensor_halved(), collectives=[GATHER, ITS_GRADIENT]), "singles out no", "distributed.nn"),
        (one_tensor_halved(), "singles out no cause", "all_gather"),
        (having(token_mean(), loss=TIMES_TWO), "mean count", "ultiply"),
        (step(0, given=(0.6, 0.4)), "It is the exchange", "count of tokens"),
        (having(token_mean(), trainer=trainer(averages_tokens=False)), "across_devices=True", "multiply"),
        (having(token_mean(), trainer=trainer()), "ignores its num_items_in_batch", "across_devices"),
        (having(token_mean(), trainer=trainer(passes_count=False)), "compute_loss_func", "across_devices"),
        (having(token_mean(), trainer=trainer(has_own_loss=True)), "multiply by args", "across_devices"),
        (having(token_mean(), trainer=trainer(has_own_loss=True), loss=TIMES_TWO), "a sum", "multiply"),
    ],
)
def test_the_remedy_for_a_gradient_of_a_known_form(made, said, unsaid):
    (found,) = judged([made]).findings()
    assert (said in found.message, unsaid in found.message) == (True, False), found.message


def test_a_script_that_shares_a_count_is_not_told_to():
    ranks, twin = token_mean()
    for update, count in zip(ranks, (60.0, 40.0), strict=True):
        update.habits.collectives = [
            SeenCollective("all_reduce", Moment.FORWARD, "a.py:3", 1, False, (count,))
        ]
    message = judged([(ranks, twin)]).finding().message
    assert ("does share a count, by all_reduce (a.py:3)" in message, "Divide by" in message) == (True, False)


@pytest.mark.parametrize(
    ("made", "is_mean", "verdict"),
    [
        (scaled_loss(0.5), False, "unchecked"),
        (scaled_loss(0.47), False, "unchecked"),
        (scaled_loss(0.5), True, "different"),
        (step(0, given=(0.25, 0.25)), False, "different"),
        (step(0, given=(1, 1)), False, "different"),
    ],
)
def test_a_twin_whose_inputs_were_replaced_may_have_counted_its_own_batch(made, is_mean, verdict):
    twin = made[1]
    twin.is_enlarged, twin.notes, twin.habits.loss = True, {"replaced": "They were."}, Loss(is_mean=is_mean)
    assert judged([made]).verdict() == verdict


def unfitted(layers, own_layers, prepare=lambda ranks, twin: None, factor=1):
    """Return the findings for three steps whose twin has a gradient that no weights give."""
    steps = []
    for number in range(3):
        ranks, twin = step(number, [factor / 2] * 2, change=lambda g: mix((1, 0.05), [g, random_gradient(9)]))
        having((ranks, twin), layers=layers)
        twin.habits.layers = own_layers
        prepare(ranks, twin)
        steps.append((ranks, twin))
    return judged(steps, lambda twin: TwinUpdate(gradients=Gradients(twin.gradients.delivered))).findings()


HALF, WHOLE = LayerOutput(10, 5.0), LayerOutput(20, 10.0)


@pytest.mark.parametrize(
    ("own_layers", "cause", "said"),
    [
        ({"a": WHOLE, "b": WHOLE}, "coupled_samples", "it is the loss"),
        ({"a": WHOLE, "b": HALF}, "coupled_samples", "it is the loss"),  # each rank computes all of b
        ({"a": WHOLE, "b": LayerOutput(20, 11.0)}, "coupled_samples", "up to b"),
        ({"a": WHOLE, "b": LayerOutput(20, 11.0, follows_draw=True)}, "unexplained", "process's is b"),
        ({"a": WHOLE, "b": LayerOutput(24, 11.0)}, "unexplained", "padding"),
        ({"a": LayerOutput(20, 11.0), "b": WHOLE}, "unexplained", "process's is a"),
        ({}, "unexplained", "singles out no cause"),
    ],
)
def test_samples_are_called_coupled_only_if_the_layers_show_it(own_layers, cause, said):
    (found,) = unfitted({"a": HALF, "b": HALF}, own_layers)
    assert (found.cause, said in found.message) == (cause, True), found.message


def test_a_sum_on_top_of_coupled_samples_is_two_findings():
    scale, coupled = unfitted({"a": HALF}, {"a": WHOLE}, factor=2)
    assert (scale.cause, scale.figures["factor"], coupled.cause) == ("gradient_scale", 2, "coupled_samples")


def test_a_gradient_is_called_local_only_if_the_backward_passes_agree():
    def agree(ranks, twin):
        twin.gradients.local = [mix((0.5, 0.5), [update.gradients.local[0] for update in ranks])]

    assert [found.cause for found in unfitted({"a": HALF}, {"a": WHOLE}, agree)] == ["local_gradient"]


def test_a_frozen_tensor_that_differs_between_the_ranks_is_the_cause():
    def freeze(ranks, twin):
        for rank, update in enumerate(ranks):
            update.frozen = {"net:teacher": rank}

    (found,) = unfitted({"a": HALF}, {"a": WHOLE}, freeze)
    assert (found.cause, found.rank, found.tensor) == ("replicas_differ", 1, "teacher")


BROADCAST = SeenCollective("broadcast", Moment.BEFORE, "train.py:4", 40, is_floating=True)
BY_HAND = SeenCollective("all_reduce", Moment.AFTER, "train.py:12", 40, is_floating=True)


@pytest.mark.parametrize(
    ("strategy", "collectives", "said"),
    [
        ("DDP", [], "DDP broadcasts a model as it wraps it"),
        (OWN_EXCHANGE, [BROADCAST], "does call broadcast (train.py:4)"),
        (OWN_EXCHANGE, [], "Broadcast the weights"),
        ("Horovod", [], "must begin with the same values"),
    ],
)
def test_only_a_script_that_does_not_broadcast_is_told_to(strategy, collectives, said):
    ranks, twin = having(step(0), collectives=collectives)
    for rank, update in enumerate(ranks):
        update.arrangement = Arrangement(strategy=strategy)
        update.evidence.weights = {"net:first": rank}
    message = judged([(ranks, twin)]).finding().message
    assert (said in message, "Broadcast the" in message) == (True, "Broadcast" in said)


@pytest.mark.parametrize(
    ("strategy", "habits", "said"),
    [
        ("DDP", {}, "and not its .module"),
        ("DDP", {"ddp_calls": [False]}, "no_sync()"),
        ("DDP", {"ddp_calls": [True]}, "DDP leaves this tensor out"),
        (OWN_EXCHANGE, {}, "Nothing was seen to exchange it"),
        (OWN_EXCHANGE, {"collectives": [BY_HAND]}, "does exchange, by all_reduce (train.py:12)"),
    ],
)
def test_the_remedy_for_a_missed_exchange_and_no_second_finding_for_the_weights(strategy, habits, said):
    steps = [having(step(number), **habits) for number in range(3)]
    for number, (ranks, twin) in enumerate(steps):
        for rank, update in enumerate(ranks):
            update.arrangement = Arrangement(strategy=strategy)
            update.gradients.delivered = update.gradients.local[0]
            update.evidence.gradients = {"net:first": rank}
            update.evidence.weights = {"net:first": rank * number}
        twin.errors = {name: TensorError(1, norm(own)) for name, own in twin.gradients.delivered.items()}
    verifier = judged(steps)
    (found,) = verifier.findings()
    assert (found.cause, said in found.message, verifier.notes()) == ("not_reduced", True, [])
