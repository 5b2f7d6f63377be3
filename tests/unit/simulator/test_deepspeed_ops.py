"""What takes the place of DeepSpeed's CUDA kernel for Adam, against torch's optimizers."""

import pytest
import torch

from bench.simulator.deepspeed_ops import multi_tensor_adam


@pytest.mark.parametrize(("is_decoupled", "reference"), [(1, torch.optim.AdamW), (0, torch.optim.Adam)])
def test_the_updates_are_those_of_torchs_optimizer(is_decoupled, reference):
    torch.manual_seed(0)
    expected = [torch.randn(shape, requires_grad=True) for shape in [(3, 4), (5,)]]
    optimizer = reference(expected, lr=0.1, betas=(0.8, 0.9), eps=0.01, weight_decay=0.3)
    weights = [weight.detach().clone() for weight in expected]
    first, second = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
    for step in (1, 2, 3):
        for weight in expected:
            weight.grad = torch.randn_like(weight)
        tensors = [[weight.grad for weight in expected], weights, first, second]
        multi_tensor_adam(2048, torch.zeros(1), tensors, 0.1, 0.8, 0.9, 0.01, step, is_decoupled, 1, 0.3)
        optimizer.step()
    torch.testing.assert_close(weights, expected)
