"""A stopwatch on a mock of CUDA's events, which count in float32 milliseconds."""

import numpy as np
import pytest
import torch
from support import engine_of
from torch import nn

from bench.harness.stopwatch import Stopwatch
from bench.system import devices


def test_a_timeline_is_as_fine_after_a_day_as_after_a_second():
    class InFloat32Milliseconds(devices.Cpu):
        now = 0.0

        def mark(self):
            self.now += 1e-4
            return self.now

        def seconds(self, marks):
            return [self.now - float(np.float32(1000 * (self.now - mark))) / 1000 for mark in marks]

    model, device = nn.Linear(2, 2), InFloat32Milliseconds()
    watch = Stopwatch(device, lambda phase: None)
    watch.follow(model)
    watch.setup(engine_of(model))
    watch.begin("backward")
    model(torch.ones(2)).sum().backward()
    watch.end_backward()
    watch.stop()
    watch.finish(0)()
    device.now += 86_400
    assert [layer.backward for layer in watch.timeline(1).layers] == pytest.approx([1e-4] * 2)
