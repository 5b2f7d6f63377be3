"""The simulated CUDA and NCCL, under the real torch. The cases themselves are in tests/fixtures/."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import simulated_machine
import simulated_nccl
from support import ROOT

from bench.errors import BadInput
from bench.simulator import building

SIMULATE = [sys.executable, "-m", "bench.simulator"]


def start(gpus, *command, **variables):
    arguments = [*SIMULATE, str(gpus), *map(str, command)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(arguments, cwd=ROOT, env=os.environ | variables, **streams)


def assert_all_cases_pass(processes, module):
    try:
        for process in processes:
            passed, errors = process.communicate(timeout=300)
            assert (passed.split(), process.returncode) == ([c.__name__ for c in module.CASES], 0), errors
    finally:
        for process in processes:
            process.kill()


@pytest.mark.quick
def test_nccl_gives_what_mathematics_does(tmp_path):
    command = sys.executable, simulated_nccl.__file__, tmp_path / "store"
    ranks = [start(3, *command, RANK=str(rank), WORLD_SIZE="3", OMP_NUM_THREADS="1") for rank in range(3)]
    assert_all_cases_pass(ranks, simulated_nccl)


@pytest.mark.parametrize("expands", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_the_machine_follows_cudas_rules(expands):
    allocator = f"expandable_segments:{expands}"
    process = start(2, sys.executable, simulated_machine.__file__, PYTORCH_ALLOC_CONF=allocator)
    assert_all_cases_pass([process], simulated_machine)


def test_a_shell_keeps_its_own_preloads_and_its_status():
    process = start(1, "sh", "-c", 'yes | head -1; echo "$LD_PRELOAD"; exit 7', LD_PRELOAD="libm.so.6")
    printed, errors = process.communicate()
    assert (printed.startswith("y\n"), printed.endswith(":libm.so.6\n")) == (True, True)
    assert (process.returncode, errors) == (7, "")


@pytest.mark.parametrize("arguments", [["0", "true"], ["two", "true"], ["2"], ["2", "no-such-program"]])
def test_a_bad_command_line_is_shown_a_good_one(arguments):
    process = start(*arguments)
    assert "as in: python -m bench.simulator 2 torchrun" in process.communicate()[1]
    assert process.returncode == 2


def test_the_runtime_includes_no_header_of_nvidias():
    sources = sorted(Path(building.__file__).with_name("runtime").glob("*.c"))
    headers = subprocess.check_output(["cc", "-M", *sources], text=True).split()
    foreign = [name for name in headers if name.endswith(".h") and not name.startswith(str(ROOT))]
    assert foreign
    assert not [name for name in foreign if "cuda" in name or "nccl" in name or "nvml" in name]


@pytest.mark.parametrize(("compiler", "fix"), [("no-such-cc", "Install gcc"), ("false", "Try another")])
def test_a_build_that_fails_names_the_fix_and_leaves_nothing(empty_cache, monkeypatch, compiler, fix):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(BadInput, match=fix):
        building.ensure_built()
    assert not [path for path in empty_cache.glob("simulator/*") if path.suffix != ".lock"]
