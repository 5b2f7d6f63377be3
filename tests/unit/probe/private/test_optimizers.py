"""torch's private names in an optimizer do what we rely on."""

import torch

from bench.probe.private.optimizers import is_zero_redundancy, step_hooks, takes_step_hooks


def test_only_an_optimizer_whose_constructor_has_run_takes_step_hooks():
    optimizer = torch.optim.SGD([torch.ones(1)])
    assert (takes_step_hooks(optimizer), is_zero_redundancy(optimizer)) == (True, False)
    assert not takes_step_hooks(torch.optim.SGD.__new__(torch.optim.SGD))


def test_an_optimizer_gives_its_hooks_in_the_order_in_which_they_run():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    optimizer.register_step_post_hook(max)
    optimizer.register_step_pre_hook(min)
    assert step_hooks(optimizer) == (min, max)
