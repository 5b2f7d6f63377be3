"""The exchange, as far as checksums show it."""

import math

import numpy as np
import pytest
import torch
from made_up_evidence import ranks_of, summary

from bench.verify.bounds import Reduction
from bench.verify.evidence import GradientSums, RunEvidence
from bench.verify.ledger import Ledger
from bench.verify.rules.checksums import Checksums

NAMES = [f"tensor{n}" for n in range(12)]


LOCAL = np.random.default_rng(0).normal(size=(3, len(NAMES)))


def exchanged(weights, step=0):
    """Rank r receives the ranks' checksums under `weights[r]`, divided by three."""
    delivered = np.broadcast_to(weights, (3, 3)) @ LOCAL / 3
    ones, zeros = [1.0] * len(NAMES), [0.0] * len(NAMES)
    return ranks_of(
        RunEvidence,
        step,
        sums=[
            GradientSums(ones, list(mine), ones, zeros, list(got))
            for mine, got in zip(LOCAL, delivered, strict=True)
        ],
        gradients=[dict(zip(NAMES, map(hash, got), strict=True)) for got in delivered],
    )


def checksums(clip=None):
    return Checksums(Reduction(torch.float32, 3, 3), dict.fromkeys(NAMES, 100), clip)


@pytest.mark.parametrize(
    ("weights", "clip", "expected"),
    [
        ([1, 1, 1], None, []),
        ([1 + 1e-7, 1, 1], None, []),
        ([3, 3, 3], None, [("gradient_scale", 0, {"factor": 3})]),
        ([1 / 3] * 3, None, [("gradient_scale", 0, {"factor": 1 / 3})]),
        ([1, 0, 1], None, [("missing_rank", 1, {})]),
        ([1.5, 1.5, 0], None, [("missing_rank", 2, {})]),
        ([1, 1, 2], None, [("unequal_weighting", 2, {"weight": 2})]),
        ([0.5, 0.9, 1], 1.0, [("local_gradient", 0, {})]),
        (3 * np.eye(3), None, [("not_reduced", 0, {})]),
        ([[1, 1, 1], [math.nan, 1, 1], [1, 1, 1]], None, [("corrupt_gradient", 1, {})]),
    ],
)
def test_checksums_show_which_weighted_sum_was_delivered(weights, clip, expected):
    found = [(x.cause, x.rank, pytest.approx(x.figures)) for x in checksums(clip)(exchanged(weights))]
    assert found == expected


def test_last_steps_gradient_is_stale():
    rule, before, now = checksums(), exchanged([1, 1, 1]), exchanged([1, 1, 1], step=1)
    for evidence in now:
        evidence.sums.local[5] += 1
    assert summary([*rule(before), *rule(now)]) == [("stale_gradient", 0, "tensor5")]


def test_an_overflow_ends_the_checking_and_never_counts_as_agreement():
    evidence, ledger, rule = exchanged([math.nan] * 3), Ledger(), checksums()
    evidence[1].sums.local_norms = [math.inf] * len(NAMES)
    ledger.add(*rule.overflow(evidence), *rule(evidence))
    assert (ledger.is_closed, ledger.verdict(checked=True, lossy=False)) == (True, "unchecked")
