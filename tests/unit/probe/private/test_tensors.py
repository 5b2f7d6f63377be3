"""torch's private names for tensors do what we rely on."""

import torch
from torch.overrides import TorchFunctionMode

from bench.probe.private import tensors


class Logging(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.functions = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.functions.append(function)
        return function(*args, **kwargs or {})


def test_plain_operations_escape_modes_and_autocast():
    x = torch.ones(2, 2)
    with Logging() as mode, torch.autocast("cpu", torch.bfloat16):
        assert tensors.active_modes() == [mode]
        mode.functions.clear()
        with tensors.plain_operations():
            assert ((x @ x).dtype, mode.functions) == (torch.float32, [])
        assert (x @ x).dtype == torch.bfloat16
    assert tensors.active_modes() == []


def test_the_gamma_and_beta_distributions_draw_by_the_listed_functions():
    with Logging() as mode:
        torch.distributions.Gamma(1, 1).sample()
        torch.distributions.Beta(1, 1).sample()
    assert set(tensors.DISTRIBUTION_DRAWS) <= set(mode.functions)


def test_leaves_are_found_replaced_and_combined_by_their_paths():
    tree = (1,), {"mask": [2, 3]}
    assert tensors.leaves_by_path(tree) == {"[0][0]": 1, "[1]['mask'][0]": 2, "[1]['mask'][1]": 3}
    assert tensors.with_leaves(tree, {"[1]['mask'][1]": 9}) == ((1,), {"mask": [2, 9]})
    assert tensors.map_leaves(lambda a, b: a + b, tree, tree) == ((2,), {"mask": [4, 6]})
