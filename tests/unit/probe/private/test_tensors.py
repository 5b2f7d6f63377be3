"""torch's private names for tensors do what we rely on."""

import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from bench.probe.private import tensors
from bench.system.patching import patched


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


def test_plain_operations_escape_a_counter_of_flops():
    x = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter:
        with tensors.plain_operations():
            x.mm(x)
        x.mm(x)
    assert counter.get_total_flops() == 2 * 2**3


def test_meta_and_fake_tensors_have_only_a_shape():
    with FakeTensorMode():
        fake = torch.ones(1)
    given = fake, torch.ones(1, device="meta"), torch.ones(1)
    assert [tensors.has_only_shape(tensor) for tensor in given] == [True, True, False]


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


def test_many_tensors_are_joined_and_unscaled_at_once():
    gradients, found = [torch.tensor([[2.0, 4.0]]), torch.tensor([6.0])], torch.zeros(1)
    tensors.unscale(gradients, found, torch.tensor([0.5]))
    assert (tensors.flattened(gradients).tolist(), found) == ([1, 2, 3], 0)
    tensors.unscale([torch.tensor([torch.inf])], found, torch.tensor([0.5]))
    assert found == 1
    assert tensors.leaves({"a": [1, (2,)], "b": 3}) == [1, 2, 3]


def test_a_subclass_can_be_gone_round():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments):
            return "ours"

    tensor = torch.ones(2).as_subclass(Refusing)
    with tensors.without_subclasses():
        assert tensor.numel() == 2
    assert tensor.numel() == "ours"


def test_moving_a_module_and_loading_a_tensor_go_through_the_private_names(tmp_path):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return (
                function(torch.float64) if function is tensors.PARSE_TO else function(*args, **kwargs or {})
            )

    with Doubling():
        assert torch.nn.Linear(1, 1).to(torch.float16).weight.dtype == torch.float64
    torch.save(torch.ones(1), tmp_path / "one.pt")
    with patched(*tensors.REBUILD_TENSOR, lambda original, *args: 2 * original(*args)):
        assert torch.load(tmp_path / "one.pt") == 2
