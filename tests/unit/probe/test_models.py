"""A model and its modules have the same names however they were found and wrapped."""

import abc
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from bench.probe.hooks import listening
from bench.probe.models import Models, is_wrapper, unwrapped_optimizer


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 1), nn.Tanh())


@pytest.fixture
def models():
    models = Models()
    with listening(models):
        yield models


def test_models_are_numbered_in_the_order_of_their_making_and_wrappers_add_no_name(models):
    first, second = Net(), Net()
    wrapped = nn.DataParallel(second)
    optimizer = torch.optim.SGD([*second.parameters(), *first.parameters()])
    assert models.model_of(second.layers).outermost is wrapped
    assert [models.name_of(net.layers[0]) for net in (first, second)] == ["Net:layers.0", "Net#2:layers.0"]
    assert {model.name for model in models.held_by([optimizer])} == {"Net", "Net#2"}
    assert (is_wrapper(wrapped), is_wrapper(second), models.model_of(nn.MSELoss()).name) == (
        True,
        False,
        "MSELoss",
    )


@pytest.mark.parametrize("has_average", [False, True])
def test_a_copy_that_only_some_ranks_have_changes_no_other_name(models, has_average):
    average, teacher, student = Net() if has_average else None, Net(), Net()
    optimizers = [torch.optim.SGD(student.parameters())]
    assert [models.model_of(net).name for net in (teacher, student)] == ["Net#other", "Net"]
    assert not has_average or models.model_of(average).name == "Net#other#2"
    later = Net()
    optimizers.append(torch.optim.SGD(later.parameters()))
    assert models.model_of(later).name == "Net#2"


def test_a_model_with_an_abstract_base_keeps_its_name_under_fully_shard(models):
    from torch.distributed.fsdp import FSDPModule

    class Abstract(Net, abc.ABC):
        pass

    net = Abstract()
    net.__class__ = type("FSDPAbstract", (FSDPModule, Abstract), {})
    assert (type(net).__module__, models.model_of(net).name) == ("abc", "Abstract")


def test_a_module_that_is_made_after_the_optimizer_does_not_take_a_model_over(models):
    net = Net()
    assert not models.are_built
    torch.optim.SGD(net.parameters())
    average = nn.ModuleDict({"online": net, "mean": Net()})
    assert (models.are_built, models.model_of(net).outermost) == (True, net)
    assert models.model_of(average["mean"]).outermost is average


def test_existing_models_are_numbered_by_their_optimizers_parameters_and_not_kept_alive():
    unused, first, second = Net(), Net(), Net()
    optimizer = torch.optim.SGD([*second.parameters(), *first.parameters()])
    models = Models.existing()
    assert optimizer in models.optimizers()
    assert [(m.name, m.outermost) for m in models.trained_by(optimizer)] == [
        ("Net", second),
        ("Net#2", first),
    ]
    reference = weakref.ref(unused)
    del unused
    gc.collect()
    assert reference() is None


def test_an_optimizer_is_found_inside_its_wrappers():
    optimizer = torch.optim.SGD(Net().parameters())
    wrapper = SimpleNamespace(optimizer=SimpleNamespace(optimizer=optimizer, param_groups=[]))
    assert unwrapped_optimizer(wrapper) is unwrapped_optimizer(optimizer) is optimizer
