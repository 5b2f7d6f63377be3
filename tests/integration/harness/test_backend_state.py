"""A user's backend with state of its own resumes to the unbroken run's weights, or is refused."""

import dataclasses

import pytest
from support import carried_on, exhaustive, killed_at, resume

from bench import records
from bench.harness.checkpoint import BACKEND, Checkpoint

WORK = "backend=custom steps=11 batch_size=4 optimizer.momentum=0.9"
CLASS = "backend.factory=meddling:"


def cut_short(train, line):
    """It leaves a checkpoint from after 5 steps."""
    return train(f"{WORK} {line} checkpoint_every=5", inject=killed_at(7))


@pytest.mark.parametrize(
    "line",
    [
        f"{CLASS}Sparse",
        f"{CLASS}LocalSteps",
        exhaustive(f"{CLASS}LocalSteps nodes=3 optimizer=adamw optimizer.momentum=0 check=none"),
        exhaustive(f"{CLASS}LocalSteps model=custom model.factory=meddling:normed"),
        exhaustive(f"{CLASS}Sparse model=custom model.factory=meddling:shrinks"),
        exhaustive(f"{CLASS}LowRank"),
        exhaustive(f"{CLASS}Mean compile=true model=transformer dataset=text"),
        exhaustive("backend.hook=meddling:fading_hook backend.args.calls=0"),
    ],
)
def test_it_resumes_to_the_same_weights(train, line):
    whole = train(f"{WORK} {line}").record
    record = carried_on(f"{WORK} {line}", cut_short(train, line).folder)
    assert (record.resumed[0].step, record.error) == (5, None)
    assert (record.weights_sha256, record.verdict) == (whole.weights_sha256, whole.verdict)


@pytest.mark.parametrize(
    ("name", "where"), [("Hidden", "backend.factors"), exhaustive("LateViews", "backend.parts")]
)
def test_state_that_cannot_be_saved_is_named_and_refused(train, name, where):
    cut = cut_short(train, f"{CLASS}{name}")
    status, printed = resume(cut.folder)
    assert (status, "may keep state in" in printed, where in printed) == (2, True, True), printed


@pytest.mark.exhaustive
def test_an_argument_that_lies_beside_the_state_is_not_saved_with_it(train):
    line = "backend.hook=meddling:fading_hook backend.args.calls=0 backend.args.store=opensesame"
    line += " backend.args.hub_token=opensesame2"
    cut = cut_short(train, line)
    assert b"opensesame" not in (cut.folder / records.CHECKPOINT).read_bytes()
    assert (
        carried_on(f"{WORK} {line}", cut.folder).weights_sha256
        == train(f"{WORK} {line}").record.weights_sha256
    )


@pytest.mark.parametrize(
    ("name", "is_refused"), [("Sparse", True), exhaustive("LocalSteps", True), exhaustive("Mean", False)]
)
def test_a_checkpoint_from_before_such_state_was_saved_serves_only_a_backend_without_any(
    train, name, is_refused
):
    path = cut_short(train, f"{CLASS}{name}").folder / records.CHECKPOINT
    saved = Checkpoint.from_bytes(path.read_bytes())
    states = {key: state for key, state in saved.states.items() if key != BACKEND}
    path.write_bytes(dataclasses.replace(saved, states=states).to_bytes())
    record = carried_on(f"{WORK} {CLASS}{name}", path.parent)
    if is_refused:
        assert "did not save the state" in record.error
    else:
        assert record.weights_sha256 == train(f"{WORK} {CLASS}{name}").record.weights_sha256
