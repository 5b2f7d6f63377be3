"""Only the update may change a weight, also on the steps that are not replayed."""

import pytest
from meddling import ODD_STEP
from support import exhaustive

from bench.harness.faults.engines import FaultyEngine
from bench.parallel.wrapper.driven import WrappedEngine
from bench.system.patching import around

WORK = "steps=9 batch_size=4 optimizer.momentum=0.9"
MEDDLES = "backend=custom backend.factory=meddling:Meddles backend.args.where="
MODEL = "model=custom model.factory=meddling:"


def found(record):
    return record.finding and (record.finding.cause, record.finding.step, record.finding.tensor)


@pytest.mark.parametrize(
    ("line", "step", "tensor"),
    [
        ("exchange", ODD_STEP, "conv1.weight"),
        ("after_update", ODD_STEP, "conv1.weight"),
        ("momentum", ODD_STEP, "conv1.weight"),
        ("close", 8, "conv1.weight"),
        (f"forward {MODEL}shrinks", ODD_STEP, "weight"),
        exhaustive("accumulating", ODD_STEP, "conv1.weight"),
        exhaustive("forward", ODD_STEP, "conv1.weight"),
        exhaustive("before_update", ODD_STEP, "conv1.weight"),
        exhaustive("test nodes=1 dataset.samples=24 test_every=1 dataset.test_samples=8", 6, "conv1.weight"),
        exhaustive(f"exchange {MODEL}frozen_first", ODD_STEP, "1.weight"),
        exhaustive(f"after_update {MODEL}frozen_first", ODD_STEP, "1.weight"),
    ],
)
def test_a_users_backend_that_rounds_a_weight_once_is_different(train, line, step, tensor):
    assert found(train(f"{WORK} {MEDDLES}{line}").record) == ("optimizer_update", step, tensor)


@pytest.mark.parametrize(
    "line",
    [
        f"{MEDDLES}never {MODEL}shrinks clip=0.5",
        exhaustive(f"{MEDDLES}never optimizer=adamw optimizer.momentum=0 autocast=float16 clip=0.5"),
        exhaustive(f"backend=ddp {MODEL}shrinks"),
    ],
)
def test_what_the_model_or_the_update_writes_raises_no_alarm(train, line):
    record = train(f"{WORK} {line}").record
    assert (record.verdict, record.basis.steps_watched) == ("identical", 9), record.finding


@pytest.mark.parametrize(
    "backend", ["ddp", *map(exhaustive, ["zero", "fsdp", "deepspeed", "deepspeed backend.stage=3"])]
)
def test_a_change_on_all_ranks_is_found_under_our_backends_too(train, backend):
    class Once(FaultyEngine):
        steps = 0

        def spoil(self, gradients):
            if self.steps == ODD_STEP:
                self.local_parameters()["conv1.weight"].data.mul_(1.001)
            self.steps += 1

    record = train(f"{WORK} backend={backend}", inject=Once.inject).record
    assert found(record) == ("optimizer_update", ODD_STEP, "conv1.weight")


@pytest.mark.quick
def test_a_change_is_found_while_steps_overlap(train):
    def inject(spec):
        steps = iter(range(2, 9))  # those that cross the barrier, and so only start their exchange

        @around(WrappedEngine, "finish_gradients")
        def _(original, engine):
            if engine.barrier.is_crossed and next(steps) == ODD_STEP:
                engine.passes.exchange.buckets[-1].parameters[0].data.mul_(1.001)
            original(engine)

        return spec

    record = train(f"{WORK} backend=bucketed backend.cross_barrier=true", inject=inject).record
    assert found(record) == ("optimizer_update", ODD_STEP, "conv1.weight")
