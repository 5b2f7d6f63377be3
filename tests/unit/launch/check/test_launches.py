"""An error in the launcher's own code does not end a check with a traceback."""

import pytest

from bench.config.check import CheckConfig
from bench.errors import RunFailure
from bench.launch.check.launches import _Check
from bench.verify.twin.protocol import LaunchStrategy


def check_that_raises(error, logs):
    class Failing(_Check):
        def launch_until_judged(self):
            raise error

    return Failing(CheckConfig(), None, LaunchStrategy(), logs)


def test_an_error_in_a_rule_leaves_the_check_unchecked_and_is_called_ours(tmp_path):
    check = check_that_raises(ValueError("zip() argument 2 is longer"), tmp_path)
    check.run()
    (reason,) = check.verifier.summary([]).doubts
    assert check.verifier.verdict() == "unchecked"
    assert ("zip() argument 2" in reason, "fault of Lockstep's" in reason) == (True, True)


def test_a_failure_of_the_script_stays_a_failure(tmp_path):
    with pytest.raises(RunFailure):
        check_that_raises(RunFailure("rank0 failed"), tmp_path).run()
