"""The twin's inputs, labels and draws are the ranks', in the order of its own batch, or else it knows."""

import pytest
import torch

from bench.verify.evidence.twin import TwinUpdate
from bench.verify.twin.counterparts import Counterparts
from bench.verify.twin.draws import DrawsAndNorms
from bench.verify.twin.events import Event, LossPath, Operand, StepData
from bench.verify.twin.handover import Handover
from bench.verify.twin.tracing import marks_of

SAMPLES = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
SHARES = [0, 1], [2, 3]


def call(samples, is_training=True):
    return Event("net", is_training, {(0, 0): samples}, len(samples))


def labels(values):
    return Operand("sub at train.py:3", 0, torch.tensor(values))


def noise(values, beside=None, generator=0):
    marks = [] if beside is None else [marks_of(beside)]
    return Event("noise", True, {(): torch.tensor(values)}, marks=marks, generator=generator)


def norm(batch):
    return Event("the batch of norm", True, marks=[marks_of(batch)])


def stacked(rows):
    return torch.cat([SAMPLES[rows], -SAMPLES[rows]])


class Step:
    """Two ranks have each had two samples, with their squares as labels, and the events of `further`."""

    def __init__(self, further=lambda rows: [], operand=lambda rows: [row**2 for row in rows]):
        def data(rows):
            events = {(0, event.kind): [event] for event in (call(SAMPLES[rows]), *further(rows))}
            return StepData(events, {0: LossPath([labels(operand(rows))])})

        self.update = TwinUpdate()
        self.ranks = Counterparts(list(map(data, SHARES)), [1, 1], interleaved=False)
        self.inputs = Handover(self.ranks, self.update)
        self.draws = DrawsAndNorms(self.ranks, self.update)

    def draw(self, event, is_mask=False):
        given, doubt = self.draws.draw(event, is_mask, is_unchecked=True)
        return given.tolist(), doubt


def test_a_twin_that_has_the_samples_in_another_order_gets_the_draws_in_that_order():
    step = Step(lambda rows: [noise([10 * row for row in rows])])
    assert step.inputs.call(call(SAMPLES[[2, 0, 3, 1]])) == {}
    assert step.draw(noise([0] * 4)) == ([20, 0, 30, 10], None)
    step.inputs.end_pass(LossPath([labels([4, 0, 9, 1])]))
    assert step.update.uncertain == []


def test_a_twin_that_has_other_samples_gets_the_ranks_inputs_and_labels():
    step = Step()
    assert torch.equal(step.inputs.call(call(-SAMPLES[:2]))[0, 0], SAMPLES)
    assert step.inputs.operand(labels([7, 7])).tolist() == [0, 1, 4, 9]
    assert step.update.is_enlarged


def test_weights_that_each_rank_has_normalised_are_not_handed_over():
    step = Step(operand=lambda rows: [0.25, 0.75])
    step.inputs.call(call(-SAMPLES[:2]))
    assert step.inputs.operand(labels([0.5, 0.5])) is None


def test_labels_that_are_not_the_ranks_are_doubted():
    step = Step()
    step.inputs.call(call(SAMPLES))
    step.inputs.end_pass(LossPath([labels([0, 1, 9, 4])]))
    assert step.update.uncertain == ["what sub at train.py:3 brought into the loss was not the ranks'"]


def test_places_in_the_batch_may_be_shifted():
    step = Step(operand=lambda rows: [0, 1])
    step.inputs.call(call(SAMPLES))
    step.inputs.end_pass(LossPath([labels([0, 1, 2, 3])]))
    assert step.update.uncertain == []


def test_an_evaluation_on_rank_0_leaves_the_training_call_with_all_ranks():
    test = torch.ones(2, 3)
    step = Step(lambda rows: [call(test, is_training=False)] if 0 in rows else [])
    step.inputs.call(call(test, is_training=False))
    assert step.inputs.call(call(SAMPLES)) == {}
    assert (len(step.ranks.sources), step.update.uncertain) == (2, [])


def test_one_draw_in_the_place_of_one_for_each_rank_is_doubted():
    step = Step(lambda rows: [noise(rows[:1])])
    assert step.draw(noise([7])) == ([0], "each rank drew its own noise, where the twin draws only one")


def test_draws_and_batch_norm_follow_stacked_views():
    step = Step(
        lambda rows: [noise([*rows, *(10 + row for row in rows)], stacked(rows)), norm(stacked(rows))]
    )
    step.inputs.call(call(SAMPLES))
    both = stacked([0, 1, 2, 3])
    assert step.draw(noise([0] * 8, both)) == ([0, 1, 2, 3, 10, 11, 12, 13], None)
    assert [share.tolist() for share in step.draws.shares(norm(both))] == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert step.update.uncertain == []


def test_several_rows_for_each_sample_are_doubted_if_their_values_tell_nothing():
    step = Step(lambda rows: [noise(rows * 2, torch.ones(4, 3)), norm(torch.ones(4, 3))])
    step.inputs.call(call(SAMPLES))
    assert (
        step.draw(noise([0] * 8, torch.ones(8, 3)))[1]
        == "it is not known for which samples the rows of noise are"
    )
    step.draws.shares(norm(torch.ones(8, 3)))
    assert step.update.uncertain == ["the ranks' shares of the batch of norm could not be told apart"]


@pytest.mark.parametrize("is_seeded_alike", [False, True])
def test_equal_masks_are_shared_only_if_the_generators_are_in_one_state(is_seeded_alike):
    step = Step(lambda rows: [noise([1, 0], generator=0 if is_seeded_alike else rows[0])])
    step.draw(noise([0] * 4), is_mask=True)
    assert step.update.shares_masks == is_seeded_alike
