"""Where a resume puts an optimizer's state."""

import pytest
import torch
from support import engine_of
from torch import nn


@pytest.mark.parametrize(("fused", "device"), [(False, "cpu"), (True, "meta")])
def test_a_resume_puts_the_count_of_a_fused_optimizer_on_the_device(fused, device):
    model = nn.Linear(2, 2, device="meta")
    engine = engine_of(model)
    engine.optimizer.param_groups[0]["fused"] = fused
    engine.load_full_state(dict(model.named_parameters()), {"weight": {"step": torch.tensor(3.0)}})
    assert engine.local_optimizer_state()["weight"]["step"].device.type == device
