"""torch's counts of references say what we rely on, and its hooks for late updates do."""

import weakref

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from bench.probe.private import references
from bench.probe.private.autograd import at_end_of_pass
from bench.probe.private.optimizers import silent_copy, step_unannounced


@pytest.mark.parametrize("alias", [lambda p: p.data, lambda p: p[1:], lambda p: p.detach().numpy()])
def test_each_kind_of_alias_is_counted_for_as_long_as_it_lives(alias):
    parameter = nn.Parameter(torch.ones(3))
    kept = alias(parameter)
    assert references.tensors_on_memory(parameter) == 2
    del kept
    assert references.tensors_on_memory(parameter) == 1


def test_a_graph_holds_a_weight_only_until_its_backward_pass():
    weight = nn.Parameter(torch.ones(3))
    assert not references.is_held_outside_python(weight)
    loss = weight.square().sum()
    assert references.is_held_outside_python(weight)
    loss.backward()
    assert not references.is_held_outside_python(weight)


def test_a_gradient_or_a_value_is_held_only_while_a_name_refers_to_it():
    weight, table = nn.Parameter(torch.ones(3)), {"key": torch.ones(1)}
    weight.sum().backward()
    kept = weight.grad, table["key"]
    assert (references.is_gradient_held(weight), references.is_held(table, "key")) == (True, True)
    del kept
    assert (references.is_gradient_held(weight), references.is_held(table, "key")) == (False, False)


def test_a_modules_weight_is_looked_up_in_its_table():
    layer, other = nn.Linear(1, 1), nn.Parameter(torch.ones(1))
    references.set_parameter_table(layer, {**references.parameter_table(layer), "weight": other})
    assert layer.weight is other


def test_a_pass_ends_with_its_callback_and_one_that_raises_lets_go_of_it():
    first, last = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
    seen, endings = [], []

    def begin(_):
        def ending():
            seen.append(first.grad.item())

        endings.append(weakref.ref(ending))
        at_end_of_pass(ending)

    last.register_hook(begin)
    (first.clone() * 2 + last).backward()
    last.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        last.clone().backward()
    assert (seen, [ending() for ending in endings]) == ([2], [None, None])


def test_a_silent_copy_updates_its_own_groups_with_the_originals_state_and_no_hook_hears_it():
    weights = [nn.Parameter(torch.zeros(())) for _ in range(2)]
    optimizer, heard = torch.optim.SGD(weights, 1, momentum=0.5), []
    optimizer.register_step_pre_hook(lambda *_: heard.append("own"))
    sum(weights).backward()
    with register_optimizer_step_pre_hook(lambda *_: heard.append("global")):
        step_unannounced(silent_copy(optimizer, [optimizer.param_groups[0] | {"params": weights[:1]}]))
    assert ([weight.item() for weight in weights], heard, len(optimizer.state)) == ([-1, 0], [], 1)


def test_a_weight_without_memory_keeps_its_shape_and_refuses_to_be_read_until_it_has_it_back():
    weight = nn.Parameter(torch.ones(3))
    memory = weight.data
    weight.data = references.without_memory(weight, "not now")
    with pytest.raises(RuntimeError, match="not now"):
        torch.asarray(weight, copy=True, requires_grad=False)
    assert weight.shape == (3,)
    weight.data = memory
    assert weight.tolist() == [1, 1, 1]
