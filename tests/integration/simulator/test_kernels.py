"""The kernels of the simulated GPUs. Their tests need such a process, and so are in tests/fixtures/."""

import os
import subprocess
import sys

import pytest
import torch
from support import ROOT

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="needs a build of torch for CUDA")


def run_on_simulated_gpus(*names):
    files = [f"tests/fixtures/simulated_{name}.py" for name in names]
    tests = [sys.executable, "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", "-q", *files]
    command = [sys.executable, "-m", "bench.simulator", "2", *tests]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=ROOT, env=offline, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_kernels_compute_what_a_gpu_would():
    run_on_simulated_gpus("kernels")


@pytest.mark.exhaustive
def test_what_goes_round_the_kernels_runs_and_short_types_can_be_raised():
    run_on_simulated_gpus("substitutes", "float32")
