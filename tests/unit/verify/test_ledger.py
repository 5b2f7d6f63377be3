"""How observations become a verdict."""

import dataclasses

import pytest

from bench.records import Cause
from bench.verify.ledger import Doubt, Ledger, Note, Stage, Streak, Violation


def violation(stage, cause, **more):
    return Violation(stage, Cause(cause), 0, 0, None, "it was seen.", "Mend it.", **more)


DUPLICATES, SCALE = violation(Stage.DATA, "duplicate_samples"), violation(Stage.EXCHANGE, "gradient_scale")


MISSING, APART = violation(Stage.EXCHANGE, "missing_rank"), violation(Stage.WEIGHTS, "replicas_differ")


@pytest.mark.parametrize(
    ("steps", "kind"),
    [("abc", Violation), ("ab", Violation), ("a", Doubt), ("aa", Doubt), ("a-b", Doubt), ("-ab", Doubt)],
)
def test_a_streak_needs_a_new_occasion_on_every_step(steps, kind):
    streak = Streak(3, "It may be meant.")
    found = [x for occasion in steps for x in streak.add(None if occasion == "-" else SCALE, occasion)]
    assert {type(observation) for observation in found + streak.close()} == {kind}


@pytest.mark.parametrize(
    ("expected", "observations", "verdict", "cause"),
    [
        ([], [Note("So it is.")], "equivalent", None),
        ([], [DUPLICATES, SCALE], "different", "duplicate_samples"),
        ([], [SCALE.as_doubt("Perhaps.")], "unchecked", None),
        ([], [SCALE.as_doubt("Perhaps."), MISSING], "different", "missing_rank"),
        ([], [Doubt("Blind.", waives=(Stage.EXCHANGE,)), MISSING], "unchecked", None),
        ([], [Doubt("Ended.", waives=tuple(Stage)), APART], "unchecked", None),
        (["duplicate_samples"], [DUPLICATES, DUPLICATES.as_doubt("Perhaps.")], "equivalent", None),
        (["duplicate_samples"], [DUPLICATES, SCALE], "different", "gradient_scale"),
        (["gradient_scale"], [SCALE, MISSING], "unchecked", None),
        (["gradient_scale"], [SCALE, APART], "different", "replicas_differ"),
        (["gradient_scale"], [dataclasses.replace(SCALE, splits_replicas=True), APART], "unchecked", None),
    ],
)
def test_the_ledgers_verdict(expected, observations, verdict, cause):
    ledger = Ledger(expected)
    ledger.add(*observations)
    assert (ledger.verdict(checked=True, lossy=False), ledger.finding and ledger.finding.cause) == (
        verdict,
        cause,
    )


def test_agreement_is_only_as_strong_as_what_was_checked():
    verdicts = [
        Ledger().verdict(checked=checked, lossy=lossy, bit_identical=True)
        for checked, lossy in ((True, False), (True, True), (False, False))
    ]
    assert verdicts == ["identical", "approximate", "unchecked"]


def test_a_cause_is_noted_once_however_often_it_is_seen():
    ledger = Ledger(["duplicate_samples"])
    ledger.add(*(dataclasses.replace(DUPLICATES, step=step) for step in range(3)))
    assert ledger.notes() == ["Expected, duplicate_samples: at step 0 it was seen. Mend it."]


@pytest.mark.parametrize(
    ("steps", "kinds"), [("-abc", [Violation]), ("a-abc", [Doubt, Violation]), ("aa", [Doubt])]
)
def test_a_streak_that_restarts_may_begin_on_any_step(steps, kinds):
    streak = Streak(3, "It may be meant.", restarts=True)
    found = [x for occasion in steps for x in streak.add(None if occasion == "-" else SCALE, occasion)]
    assert list(map(type, found + streak.close())) == kinds


def test_a_streak_holds_back_neither_a_doubt_nor_an_expected_cause():
    streak, doubt = Streak(3, "It may be meant.", ["gradient_scale"]), MISSING.as_doubt("Perhaps.")
    assert [streak.add(SCALE, 0), streak.add(doubt, 1), streak.close()] == [[SCALE], [doubt], []]
