"""Which of a check's observations are findings of their own, and when it has nothing more to learn."""

import pytest
from made_up_evidence import judged, step

from bench.records import Cause
from bench.verify.ledger import Stage, Violation
from bench.verify.twin.findings import ScriptLedger


def seen(stage, cause, number=0, **more):
    return Violation(stage, Cause(cause), number, 0, None, "it was seen.", "Mend it.", **more)


WEIGHTING = seen(Stage.LOCAL, "unequal_weighting")
ORDER, SEED = seen(Stage.DATA, "order_repeats", 9), seen(Stage.DATA, "shared_randomness")
UNEXCHANGED = seen(Stage.EXCHANGE, "not_reduced", 2, splits_replicas=True)


@pytest.mark.parametrize(
    ("first", "second", "is_independent"),
    [
        (WEIGHTING, ORDER, True),
        (SEED, ORDER, True),
        (SEED, WEIGHTING, True),
        (WEIGHTING, seen(Stage.UPDATE, "learning_rate", 7), True),
        (UNEXCHANGED, ORDER, True),
        (UNEXCHANGED, seen(Stage.BUFFERS, "buffers_differ", 1), True),  # which a streak had held back
        (seen(Stage.WEIGHTS, "replicas_differ", 2), UNEXCHANGED, True),
        (SEED, SEED, False),
        (UNEXCHANGED, seen(Stage.WEIGHTS, "replicas_differ", 3), False),
        (UNEXCHANGED, seen(Stage.UPDATE, "learning_rate", 3), False),
        (WEIGHTING, seen(Stage.LOCAL, "local_gradient", 1), False),
        (seen(Stage.DATA, "duplicate_samples"), seen(Stage.DATA, "samples_dropped", 9), False),
        (seen(Stage.WEIGHTS, "parameters_differ"), WEIGHTING, False),
    ],
)
def test_a_second_violation_is_a_finding_unless_it_follows_from_the_first(first, second, is_independent):
    ledger = ScriptLedger()
    ledger.add(first)
    ledger.add(second)
    assert [found.cause for found in ledger.findings] == [first.cause, second.cause][: 1 + is_independent]
    assert ledger.finding.cause == first.cause


def test_only_a_finding_that_splits_the_replicas_leaves_nothing_but_the_data():
    ledger = ScriptLedger()
    ledger.add(WEIGHTING, SEED)
    assert not ledger.has_nothing_but_data(20)
    ledger.add(UNEXCHANGED)
    assert [ledger.has_nothing_but_data(number) for number in (2, 3)] == [False, True]


def test_a_doubt_is_not_shown_beside_the_finding_that_has_settled_it():
    ledger = ScriptLedger()
    ledger.add(WEIGHTING.as_doubt("Perhaps."))
    ledger.add(WEIGHTING)
    ledger.add(seen(Stage.LOCAL, "unexplained").as_doubt("Perhaps."))
    assert ledger.notes() == []


def test_a_sum_on_top_of_a_mean_over_each_ranks_tokens_is_two_findings():
    scale, weighting = judged([step(0, given=(1, 1), due=(0.6, 0.4))]).findings()
    assert (scale.cause, scale.figures["factor"]) == ("gradient_scale", pytest.approx(2))
    assert (weighting.cause, weighting.figures["weight"]) == ("unequal_weighting", pytest.approx(0.5 / 0.4))


def test_a_further_launch_follows_a_finding_in_the_data_but_not_one_in_the_gradient():
    first = judged([step(0, roundoff=2.0**-8)])
    first.ledger.add(SEED)
    further = judged([step(0, due=(0.51, 0.49))])
    further.ledger.add(SEED)
    first.look_behind(first.blind_spot(), further)
    assert [found.cause for found in first.findings()] == ["shared_randomness", "unequal_weighting"]
    assert judged([step(0, given=(1, 1), roundoff=2.0**-8)]).blind_spot() is None


def test_a_further_launch_that_fails_is_called_ours_and_is_not_repeated():
    first = judged([step(0, roundoff=2.0**-8)])
    first.ledger.add(SEED)
    first.look_behind(first.blind_spot(), judged([]), "rank0 failed")
    (doubt,) = first.summary([]).doubts
    assert ("no fault of the script" in doubt, first.blind_spot()) == (True, None)
