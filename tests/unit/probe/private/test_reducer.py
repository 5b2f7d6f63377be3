"""DDP asks of its reducer only what the stand-in has, and tells it of the passes that are to exchange."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import ddp_zero_hook, default_hooks, optimizer_overlap_hooks
from torch.nn.parallel import DistributedDataParallel

from bench.probe.private import reducer
from bench.system.patching import patched


@pytest.fixture
def wrapper(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield DistributedDataParallel(nn.Linear(2, 1), static_graph=True)
    dist.destroy_process_group()


class Counting:
    expected = 0

    def expect_backward(self, outputs):
        self.expected += 1

    def refuse(self, name):
        return LookupError(name)


def test_the_successor_hears_of_each_pass_outside_no_sync_and_no_grad(wrapper):
    successor = Counting()
    reducer.replace_reducer(wrapper, successor)
    wrapper(torch.ones(2)).backward()
    with wrapper.no_sync():
        wrapper(torch.ones(2)).backward()
    with torch.no_grad(), patched(DistributedDataParallel, reducer.RUN_MODULE, lambda *_: "ours"):
        assert wrapper(torch.ones(2)) == "ours"
    assert (successor.expected, wrapper.module.bias.grad) == (1, 2)
    with pytest.raises(LookupError, match="_get_local_used_map"):
        wrapper.reducer._get_local_used_map()


def test_an_optimizer_in_the_backward_pass_is_known_on_a_parameter_and_in_a_hook(wrapper):
    assert not list(reducer.bound_to_reducer(wrapper))
    torch.distributed.optim._apply_optimizer_in_backward(torch.optim.SGD, wrapper.parameters(), {})
    assert list(reducer.bound_to_reducer(wrapper)) == ["an optimizer in the backward pass"]
    assert reducer.updates_weights(optimizer_overlap_hooks._hook_then_optimizer(None, None))
    assert reducer.updates_weights(ddp_zero_hook.hook_with_zero_step)
    assert not reducer.updates_weights(default_hooks.fp16_compress_hook)
