"""torch's private names in a module do what we rely on."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from bench.probe.private import modules


def test_a_module_gives_what_it_holds_itself_and_a_half_built_one_nothing():
    layer = nn.Linear(1, 1, bias=False)
    layer.norm = nn.InstanceNorm1d(1)
    layer.register_buffer("saved", torch.ones(1))
    layer.register_buffer("cached", torch.ones(1), persistent=False)
    tables = (modules.own_parameters, modules.own_buffers, modules.children)
    assert [list(table(layer)) for table in tables] == [["weight"], ["saved", "cached"], ["norm"]]
    assert [table(nn.Linear.__new__(nn.Linear)) for table in tables] == [{}, {}, {}]
    assert [modules.is_persistent(layer, name) for name in ("saved", "cached")] == [True, False]
    assert list(map(modules.is_norm, [layer.norm, nn.SyncBatchNorm(1), layer])) == [True, True, False]


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, lambda layer: torch.compile(layer, backend="eager")])
def test_a_wrapper_holds_its_module_under_the_listed_name(wrap):
    layer = nn.Linear(1, 1)
    wrapper = wrap(layer)
    (kind,) = modules.WRAPPED_CHILDREN.keys() & {kind.__name__ for kind in type(wrapper).__mro__}
    assert modules.children(wrapper) == {modules.WRAPPED_CHILDREN[kind]: layer}


def test_the_hooks_for_all_modules_get_keywords_and_errors_and_leave_no_trace():
    heard, module = [], nn.Identity()
    modules.set_call_hooks(lambda _, *given: heard.append(given), lambda _, *given: heard.append(given))
    try:
        module(input=1)
        with pytest.raises(TypeError):
            module(1, 2)
    finally:
        modules.remove_call_hooks()
    assert heard == [((), {"input": 1}), ((), {"input": 1}, 1), ((1, 2), {}), ((1, 2), None)]
    assert not nn.modules.module._has_any_global_hook()
    assert not module._forward_pre_hooks_with_kwargs


def test_the_tables_are_the_modules_own():
    layer = nn.Linear(1, 1)
    modules.buffer_table(layer)["count"] = count = torch.ones(1)
    modules.child_table(layer)["next"] = child = nn.ReLU()
    assert (list(layer.buffers()), list(layer.children())) == ([count], [child])
    assert modules.own_parameter(layer, "bias") is layer.bias


def test_the_listed_attributes_hold_all_of_a_modules_hooks_and_a_recurrent_layers_copies():
    module = nn.Identity()
    module.register_forward_pre_hook(print, with_kwargs=True)
    module.register_forward_hook(print, with_kwargs=True, always_call=True)
    module.register_full_backward_pre_hook(print)
    module.register_full_backward_hook(print)
    filled = {name for name, value in vars(module).items() if isinstance(value, dict) and value}
    assert filled == set(modules.HOOK_TABLES)
    assert [len(vars(nn.LSTM(1, 1))[name]) for name in modules.RECURRENT_CACHES] == [4, 4]


def test_a_scripted_module_names_its_attributes_but_not_its_tensors():
    names = modules.scripted_attributes(torch.jit.script(nn.BatchNorm1d(1)))
    assert "training" in names
    assert not names & {"weight", "running_mean"}


def test_dropout_goes_through_the_module_of_kernels(monkeypatch):
    monkeypatch.setattr(modules.KERNELS, "dropout", lambda *_: "ours")
    assert nn.Dropout()(torch.ones(1)) == "ours"


def test_a_synchronised_batch_norm_is_one_and_an_instance_norm_is_not():
    layers = nn.SyncBatchNorm(1), nn.InstanceNorm1d(1)
    assert [modules.is_batch_norm(layer) for layer in layers] == [True, False]
