"""A second build of a model that is given the first one's state goes on as the first would."""

import json

import features
import pytest
import torch

from bench.harness.state.attributes import Attributes, lost_in
from bench.system.devices import seed_everything

INPUTS = torch.linspace(-1, 1, 2 * 784).view(2, 784)
# These keep all their state outside parameters and buffers.
KINDS = ["counter", "history", "recurrent", "generators", "helpers", "closure", "elsewhere", "phases"]


def built(name):
    seed_everything(0)
    model = features.build([name])
    return model, Attributes(model)


def outputs(model, passes):
    seed_everything(1)
    return [model(INPUTS).tolist() for _ in range(passes)]


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("as_json", [False, True])
def test_another_build_goes_on_from_a_snapshot_or_from_its_changes(name, as_json):
    (model, attributes), (other, of_other) = built(name), built(name)
    outputs(model, 6)
    snapshot = attributes.snapshot()
    expected = outputs(model, 3)
    if as_json:
        of_other.apply(json.loads(json.dumps(attributes.changes(snapshot))))
    else:
        of_other.restore(snapshot)
    assert outputs(other, 3) == expected != outputs(built(name)[0], 3)


def test_changes_have_the_paths_and_the_form_that_stored_checkpoints_hold():
    model, attributes = built("elsewhere")
    outputs(model, 2)
    assert attributes.changes(attributes.snapshot()) == {
        "model.2": {"stream": ["count", 2, 1]},
        "model.2.tally": {"calls": 2},
        "model.2.scale.__dict__": {"": ["dict", ["list", [["tuple", ["calls", 2]]]]]},
    }


def test_state_that_json_cannot_carry_is_named():
    model, attributes = built("stream")
    outputs(model, 1)
    assert lost_in(attributes.changes(attributes.snapshot())) == ["model.2.scales"]


class Meter(dict):
    """Keeps state in its attributes, beside its items."""

    def __init__(self):
        super().__init__(scale=1)
        self.count, self.history = 0, []


def count_calls():
    count_calls.calls = getattr(count_calls, "calls", 0) + 1
    return count_calls.calls


class Metered(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.meter = Meter()

    def forward(self):
        self.meter.count += 1
        self.meter.history.append(self.meter.count)
        self.meter["scale"] *= 2
        return self.meter.count, sum(self.meter.history), self.meter["scale"], count_calls()


@pytest.mark.parametrize("as_json", [False, True])
def test_the_attributes_of_a_container_and_those_that_a_function_gets_later_are_followed(as_json):
    vars(count_calls).clear()
    model, other = Metered(), Metered()
    attributes, of_other = Attributes(model), Attributes(other)
    assert [model() for _ in range(2)] == [(1, 1, 2, 1), (2, 3, 4, 2)]
    snapshot = attributes.snapshot()
    model()
    if as_json:
        of_other.apply(json.loads(json.dumps(attributes.changes(snapshot))))
    else:
        of_other.restore(snapshot)
    assert other() == (3, 6, 8, 3)
