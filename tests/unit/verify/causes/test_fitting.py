"""The one mechanism by which causes are fitted."""

import numpy as np
import pytest

from bench.verify.causes import fitting

PARTS = list(np.random.default_rng(0).normal(size=(3, 50)))


def test_a_fit_finds_the_weights_of_a_mixture_and_nothing_in_noise():
    mixture = [0.5, 2, -1] @ np.array(PARTS)
    assert fitting.fit(PARTS, mixture, 1e-9) == pytest.approx([0.5, 2, -1])
    assert fitting.fit(PARTS, mixture + np.random.default_rng(1).normal(size=50), 1) is None


def test_too_few_equations_and_nan_fit_nothing():
    assert fitting.fit([part[:5] for part in PARTS], PARTS[0][:5], 1) is None
    assert fitting.fit(PARTS, PARTS[0] * np.nan, np.inf) is None
