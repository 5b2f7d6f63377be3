from dataclasses import replace

import pytest

from bench.launch.check.blame import FAULT_OF_OURS
from bench.records import Cause, Finding, Record, Status, Verdict
from bench.records.schema import ScriptCheck
from bench.studies.repositories.case import Edit, Plant, Repository, ScriptCase, Truth
from bench.studies.repositories.scoring import Score, ScoredCheck, outcome_of

SCALE, ORDER, NOISE = Cause.GRADIENT_SCALE, Cause.ORDER_REPEATS, Cause.SHARED_RANDOMNESS
CORRECT = ScriptCase("toy", Repository("some/toy", "ab" * 20), "torchrun train.py", Truth("It is right."))
WRONG = replace(CORRECT, truth=Truth("It is wrong twice.", [SCALE, ORDER], or_else=Cause.COUPLED_SAMPLES))
PLANT = Plant("one seed", NOISE, [Edit("train.py", 3, "seed = 0")], also_true=[Cause.DUPLICATE_SAMPLES])


def said(*causes, verdict=Verdict.EQUIVALENT, **fields):
    findings = [Finding(cause, 0, 0, None, "") for cause in causes]
    facts = {"source": "some/toy", "revision": "ab" * 20, "line": CORRECT.line, "packages": {"timm": "1.0"}}
    return Record(
        config={},
        environment=facts,
        started="",
        world_size=2,
        verdict=Verdict.DIFFERENT if causes else verdict,
        finding=findings[0] if causes else None,
        further_findings=findings[1:],
        script=ScriptCheck([], device="simulated", transport="nccl", strategy="DDP"),
        **{"status": Status.OK} | fields,
    )


@pytest.mark.parametrize(
    ("case", "record", "score"),
    [
        (CORRECT, said(), Score.RIGHT),
        (CORRECT, said(SCALE), Score.FALSE_ALARM),
        (CORRECT, said(Cause.UNEXPLAINED), Score.FALSE_ALARM),
        (CORRECT, said(verdict=Verdict.UNCHECKED), Score.UNCHECKED),
        (CORRECT, said(verdict=Verdict.UNCHECKED, status=Status.FAILED), Score.CRASH),
        (CORRECT, said(verdict=Verdict.UNCHECKED, notes=[f"It failed. {FAULT_OF_OURS}"]), Score.CRASH),
        (WRONG, said(), Score.FALSE_EQUIVALENT),
        (WRONG, said(verdict=Verdict.APPROXIMATE), Score.FALSE_EQUIVALENT),
        (WRONG, said(ORDER, SCALE), Score.RIGHT),
        (WRONG, said(Cause.COUPLED_SAMPLES), Score.RIGHT),
        (WRONG, said(SCALE, NOISE), Score.FALSE_ALARM),
        (WRONG, said(Cause.UNEXPLAINED), Score.NOT_NAMED),
        (CORRECT.planted("planted", PLANT), said(), Score.FALSE_EQUIVALENT),
        (CORRECT.planted("planted", PLANT), said(Cause.DUPLICATE_SAMPLES, NOISE), Score.RIGHT),
        (CORRECT.planted("planted", PLANT), said(Cause.DUPLICATE_SAMPLES), Score.NOT_NAMED),
        (CORRECT.planted("planted", PLANT), said(NOISE, SCALE), Score.FALSE_ALARM),
        (WRONG.planted("planted", PLANT), said(SCALE, NOISE), Score.RIGHT),
        (WRONG.planted("planted", PLANT), said(SCALE), Score.NOT_NAMED),
    ],
)
def test_an_answer_is_right_only_with_a_true_cause_and_no_other(case, record, score):
    assert ScoredCheck(case, record).score == score


def test_the_table_says_which_true_cause_a_right_answer_leaves_out():
    answers = [ScoredCheck(WRONG, said(Cause.COUPLED_SAMPLES)), ScoredCheck(WRONG, said(SCALE, ORDER))]
    tables = outcome_of(answers).tables
    partial, whole = tables["scripts"].rows
    assert (partial["remark"], whole["remark"]) == ("it does not name order_repeats", None)
    assert whole["answer"] == "different: gradient_scale, order_repeats"
    assert whole["true answer"] == "different: gradient_scale (or coupled_samples), order_repeats"
    assert (whole["at"], whole["ran"]) == ("abababa", "simulated, nccl, DDP")
    assert tables["sources"]["packages"] == ["timm==1.0"]


@pytest.mark.parametrize(("right", "holds"), [(18, True), (17, False)])
def test_nine_in_ten_must_be_right_and_the_others_may_be_unchecked(right, holds):
    records = [said()] * right + [said(verdict=Verdict.UNCHECKED)] * (20 - right)
    claims = outcome_of([ScoredCheck(CORRECT, record) for record in records]).claims
    assert claims[0].text.startswith(f"{right} of 20 scripts")
    assert [claim.holds for claim in claims] == [holds, True, True, True]


@pytest.mark.parametrize(
    ("answer", "broken"),
    [
        (ScoredCheck(WRONG, said()), "1 of 20 checks pass what is different"),
        (ScoredCheck(CORRECT, said(SCALE)), "1 of 20 checks raise a false alarm"),
        (ScoredCheck(CORRECT, said(status=Status.FAILED)), "1 of 20 checks crash"),
    ],
)
def test_one_wrong_answer_breaks_a_claim_however_many_are_right(answer, broken):
    claims = outcome_of([answer, *[ScoredCheck(CORRECT, said())] * 19]).claims
    assert [claim.text for claim in claims if not claim.holds] == [broken]
