"""Which GPUs a build of torch can use."""

import pytest

from bench.system import gpus


@pytest.mark.parametrize(
    ("major", "minor", "architectures", "runs"),
    [
        (7, 0, "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120", False),  # a V100, on a CUDA 13 wheel
        (8, 9, "sm_75 sm_80 sm_86 sm_90", True),
        (9, 0, "sm_70 sm_80 sm_86", False),
        (9, 0, "sm_70 sm_80 compute_80", True),
        (10, 3, "sm_90a sm_100a", False),
        (12, 1, "sm_120", True),
    ],
)
def test_which_gpus_a_wheel_has_kernels_for(major, minor, architectures, runs):
    assert gpus.has_kernels(major, minor, architectures.split()) == runs
