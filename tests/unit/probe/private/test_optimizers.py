"""torch's private names in an optimizer do what we rely on."""

import torch

from bench.probe.private.optimizers import is_zero_redundancy, takes_step_hooks


def test_only_an_optimizer_whose_constructor_has_run_takes_step_hooks():
    optimizer = torch.optim.SGD([torch.ones(1)])
    assert (takes_step_hooks(optimizer), is_zero_redundancy(optimizer)) == (True, False)
    assert not takes_step_hooks(torch.optim.SGD.__new__(torch.optim.SGD))
