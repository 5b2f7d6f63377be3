"""A clipped update that crosses the barrier is still replayed, and its verdict says how it rounds."""

import pytest
from support import exhaustive

from bench.parallel.engine import Engine
from bench.system.patching import around

LINE = "backend=bucketed nodes=3 batch_size=4 steps=5 clip=0.1 backend.bucket_mb=0.02"
CROSSING = f"{LINE} backend.cross_barrier=true"
NOTE = "may differ from the reference's by the rounding of the norm"


@pytest.mark.parametrize("more", ["optimizer=adamw check=every_step", exhaustive("dtype=float64")])
def test_a_norm_from_slices_is_equivalent_and_noted(train, more):
    record = train(f"{CROSSING} {more}").record
    assert (record.verdict, record.cross_barrier.steps) == ("equivalent", 2), record.finding
    assert sum(NOTE in note for note in record.notes) == 1


def test_with_the_barrier_clipping_has_the_references_bits(train):
    kept, serial = train(f"{LINE} backend.cross_barrier=false").record, train(f"{LINE} backend=serial").record
    assert (kept.verdict, kept.weights_sha256) == ("identical", serial.weights_sha256)
    assert not any(NOTE in note for note in kept.notes)


@pytest.mark.parametrize(
    ("clip", "words"), [(0.1005, "is not what the optimizer makes"), (None, "was not clipped")]
)
def test_a_wrong_clipping_of_a_late_update_is_different(train, clip, words):
    def inject(spec):
        @around(Engine, "step")
        def _(original, engine, settings, right):
            original(engine, settings, clip if engine.barrier.is_crossed else right)

        return spec

    finding = train(CROSSING, inject=inject).record.finding
    assert (finding.cause, finding.step, words in finding.message) == ("optimizer_update", 2, True), finding
