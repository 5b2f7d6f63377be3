"""What goes wrong on a GPU or in a short format, as far as a CPU can show it."""

from contextlib import nullcontext

import pytest
from support import engine_of, on_every_rank
from torch import nn

from bench.harness.faults.catalogue import FAULTS
from bench.harness.loss_scale import LossScale
from bench.harness.memory import MemoryMeter
from bench.parallel.engine import Sharding
from bench.system.devices import Cpu
from bench.system.patching import around
from bench.verify.replay.gradient import GradientReplay


@pytest.mark.exhaustive
def test_deepspeeds_stage_3_gives_a_transformer_the_weights_of_one_process(train):
    line = "model=transformer dataset=text batch_size=4 steps=3 backend="
    sharded, serial = (train(line + backend).record for backend in ("deepspeed backend.stage=3", "serial"))
    assert (sharded.verdict, sharded.weights_sha256) == ("identical", serial.weights_sha256)


def test_a_wrong_weighting_is_named_though_it_lies_within_the_tolerance_for_rounding(train):
    """The ranks have 100 and 99 samples, so each one's gradient is off by half a percent."""

    def inject(spec):
        @around(GradientReplay, "_floors")
        def _(original, replay, replayed):
            floors = [
                0.01 * float(gradient.norm()) for gradient in replayed
            ]  # wider than bfloat16's on a GPU
            return floors, floors

        return FAULTS["mean_of_means"].inject(spec)

    record = train("batch_size=100 dataset.samples=199 steps=1", inject=inject).record
    assert record.finding.cause == "unequal_weighting"


class WithWorkspaces(Cpu):
    """Counts memory as torch does on a GPU, where cuBLAS takes its workspaces from the same allocator."""

    tensors = workspaces = 0

    def counts_memory(self):
        return True

    def allocated(self):
        return self.tensors + self.workspaces

    def free_workspaces(self):
        freed, self.workspaces = self.workspaces, 0
        return freed

    def taking_peak(self, peaks):
        return nullcontext()


def test_the_peak_leaves_a_librarys_workspaces_out(tmp_path):
    def peak(spec, rank):
        model, device, scale = nn.Linear(10, 10), WithWorkspaces(), LossScale(False, False)
        device.tensors, device.workspaces = 440, 2**25  # the model, and what building it left
        meter = MemoryMeter(model, device, scale)
        meter.setup(engine_of(model))
        scale.updates = 1
        meter.before_step(spec.plan.step(1))
        with meter.measuring():
            device.tensors, device.workspaces = 440 + 1000, 2**26
        return meter.results(Sharding())[0][0].peak

    assert on_every_rank("nodes=1", peak, tmp_path) == [1440]
