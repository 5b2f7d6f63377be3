"""The twin's inputs and draws are the ranks', in the order of its own batch."""

import torch

from bench.verify.evidence.twin import TwinUpdate
from bench.verify.twin.handover import Handover
from bench.verify.twin.protocol import Event, Inputs, call_name, target_name
from bench.verify.twin.updates import ModelCall

SAMPLES = torch.arange(8.0).view(4, 2)


def handover():
    """Two ranks have each had two samples, with their numbers as targets, and drawn ten times those."""

    def inputs(rows):
        events = {
            call_name("net", is_training=True): Event(2, {"x": SAMPLES[rows]}),
            target_name("loss"): Event(0, {"": torch.tensor(rows)}),
            "noise": Event(0, {"": 10.0 * torch.tensor(rows)}),
        }
        return Inputs(events={(0, name): [event] for name, event in events.items()})

    return Handover([inputs([0, 1]), inputs([2, 3])], passes=[1, 1], interleaved=False)


def reported(handover):
    update = TwinUpdate()
    handover.report_to(update)
    return update


def test_a_twin_that_has_the_samples_in_another_order_gets_the_draws_in_that_order():
    given = handover()
    assert given.call(ModelCall("net", 4, {"x": SAMPLES[[2, 0, 3, 1]]}, True), has_loaded=False) == {}
    assert given.draw("noise", torch.zeros(4), is_training=True, is_mask=False).tolist() == [20, 0, 30, 10]
    assert reported(given).uncertain == []


def test_a_twin_that_has_other_samples_gets_the_ranks_inputs_and_targets():
    given = handover()
    replaced = given.call(ModelCall("net", 2, {"x": -SAMPLES[:2]}, True), has_loaded=False)
    assert torch.equal(replaced["x"], SAMPLES)
    assert given.target("loss", torch.zeros(4), torch.tensor([7, 7])).tolist() == [0, 1, 2, 3]
    assert reported(given).is_enlarged


def test_one_draw_in_the_place_of_one_for_each_rank_is_doubted():
    given = handover()
    given.draw("noise", torch.zeros(2), is_training=True, is_mask=False)
    assert reported(given).other_draw == "each rank drew its own noise, where the twin draws only one"
