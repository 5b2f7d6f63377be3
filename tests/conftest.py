import os
from pathlib import Path

import hypothesis
import pytest
import torch

# Runs fork from this process, which therefore must never start a thread pool.
torch.set_num_threads(1)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark all tests under unit/ as `quick`, before `-m` selects by that."""
    for item in items:
        if item.path.is_relative_to(Path(__file__).with_name("unit")):
            item.add_marker("quick")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE", os.fspath(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def on_this_machines_cpu(request, monkeypatch):
    """Whatever GPUs it has, and whichever launcher started the tests."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name in (
        "RANK",
        "SLURM_STEP_NUM_TASKS",
        "OMPI_COMM_WORLD_RANK",
        "PMI_RANK",
        "MPI_LOCALNRANKS",
        "GLOO_SOCKET_IFNAME",
    ):
        monkeypatch.delenv(name, raising=False)
