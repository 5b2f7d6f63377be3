"""Which factors on a watched script's gradient are mistakes."""

from functools import partial

import pytest
from made_up_evidence import ranks_of

from bench.verify.evidence import FactorFit, Loss, WatchEvidence
from bench.verify.ledger import Doubt
from bench.verify.rules.scale import ScaleRule, StepLosses

ranks = partial(ranks_of, WatchEvidence)


@pytest.mark.parametrize(
    ("factors", "loss", "wrong", "doubts"),
    [
        ([1], Loss(is_mean=True), None, 0),
        ([4], Loss(is_mean=True), 4, 0),
        ([4], Loss(by_script=(1 / 4,), is_mean=True), None, 0),
        ([4], Loss(), None, 1),
        ([1 / 4], Loss(is_mean=True), 1 / 4, 0),
        ([0.31, 0.47, 0.38], Loss(is_mean=True), None, 0),  # clipping
        ([0.37] * 3, Loss(is_mean=True), None, 1),
        ([1 / 1024], Loss(by_scaler=1024, is_mean=True), None, 0),
    ],
)
def test_a_factor_on_a_scripts_gradient_is_wrong_only_if_nothing_may_explain_it(factors, loss, wrong, doubts):
    rule, losses = ScaleRule(), [loss._replace(value=rank) for rank in range(4)]
    step = StepLosses(ranks(loss=losses, passes=[1] * 4, input_samples=[7] * 4, input_elements=[77] * 4))
    *_, found = (
        rule.first_wrong([FactorFit("a", factor, 0 if factor == 1 else 1e-6)], step) for factor in factors
    )
    assert (found and found[1], sum(isinstance(note, Doubt) for note in rule.close())) == (wrong, doubts)
