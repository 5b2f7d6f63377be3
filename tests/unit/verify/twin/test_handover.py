"""The twin's inputs and draws are the ranks', in the order of its own batch."""

import torch

from bench.verify.evidence.twin import TwinUpdate
from bench.verify.twin.handover import Handover
from bench.verify.twin.protocol import Event, Inputs

SAMPLES = torch.arange(8.0).view(4, 2)


def call(samples):
    return Event("net", True, {"x": samples}, len(samples))


def target(values, rows):
    return Event("the target of loss", True, {"": torch.tensor(values)}, rows)


def noise(values):
    return Event("noise", True, {"": values})


def handover():
    """Two ranks have each had two samples, with their numbers as targets, and drawn ten times those."""

    def inputs(rows):
        events = call(SAMPLES[rows]), target(rows, 2), noise(10.0 * torch.tensor(rows))
        return Inputs(events={(0, event.kind): [event] for event in events})

    update = TwinUpdate()
    return Handover([inputs([0, 1]), inputs([2, 3])], [1, 1], interleaved=False, update=update), update


def test_a_twin_that_has_the_samples_in_another_order_gets_the_draws_in_that_order():
    given, update = handover()
    assert given.call(call(SAMPLES[[2, 0, 3, 1]]), has_loaded=False) == {}
    assert given.draw(noise(torch.zeros(4)), is_mask=False).tolist() == [20, 0, 30, 10]
    assert update.uncertain == []


def test_a_twin_that_has_other_samples_gets_the_ranks_inputs_and_targets():
    given, update = handover()
    replaced = given.call(call(-SAMPLES[:2]), has_loaded=False)
    assert torch.equal(replaced["x"], SAMPLES)
    assert given.target(target([7, 7], 4)).tolist() == [0, 1, 2, 3]
    assert update.is_enlarged


def test_one_draw_in_the_place_of_one_for_each_rank_is_doubted():
    given, update = handover()
    given.draw(noise(torch.zeros(2)), is_mask=False)
    assert update.other_draw == "each rank drew its own noise, where the twin draws only one"
