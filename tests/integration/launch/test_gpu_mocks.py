"""What a launcher does on a machine with GPUs, shown on mocks of them. test_gpu.py has the real ones."""

import os

import pytest
import torch
from support import run_command
from torch import nn

from bench.config.hydra_config import compose
from bench.errors import BadInput
from bench.launch import placement
from bench.launch.prepare import prepare
from bench.parallel.byteps import builder
from bench.system import devices, gpus
from bench.system.gpus import Gpu
from bench.system.processes import in_child

NOTES_ITS_PROCESS = """
import os, pathlib, torch

pathlib.Path(__file__).with_name(f"pid-{os.getpid()}").write_text(os.getenv("CUDA_VISIBLE_DEVICES", ""))

def model():
    return torch.nn.Linear(4, 2)

def data(is_seeded=True):
    inputs = torch.randn(64, 4) + (0 if is_seeded else os.getpid())
    return torch.utils.data.TensorDataset(inputs, torch.randint(2, [64]))

def loss():
    return torch.nn.CrossEntropyLoss()
"""
THEIRS = (
    "model=custom model.factory=mine.py:model dataset=custom dataset.factory=mine.py:data "
    "loss=custom loss.factory=mine.py:loss steps=2 device=cpu"
)


@pytest.fixture
def with_a_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(gpus, "_visible", lambda chosen: [Gpu("a", "a GPU")] if chosen else [])


def run_theirs(tmp_path, line=""):
    """The status, what was printed, whether the launcher imported their module, and how many others did."""
    (tmp_path / "mine.py").write_text(NOTES_ITS_PROCESS)
    for old in tmp_path.glob("pid-*"):
        old.unlink()
    launcher = tmp_path / "launcher"
    status, printed = run_command(
        *f"{THEIRS} {line}".split(), cwd=tmp_path, before=lambda: launcher.write_text(f"pid-{os.getpid()}")
    )
    importers = {path.name for path in tmp_path.glob("pid-*")}
    return status, printed, launcher.read_text() in importers, len(importers - {launcher.read_text()})


def test_where_there_is_a_gpu_the_launcher_never_runs_the_users_code(tmp_path, request):
    status, alone, in_launcher, elsewhere = run_theirs(tmp_path)
    assert (status, in_launcher, elsewhere) == (0, True, 0)
    request.getfixturevalue("with_a_gpu")
    status, apart, in_launcher, _ = run_theirs(tmp_path, "loader_workers=1")
    assert (status, in_launcher) == (0, False), apart
    assert {path.read_text() for path in tmp_path.glob("pid-*")} == {""}  # device=cpu hid the GPU from all
    assert len({line for printed in (alone, apart) for line in printed.splitlines() if "sha256" in line}) == 1


def test_what_the_users_code_draws_on_its_gpu_is_seeded(monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "manual_seed", seeds.append)
    prepare(compose(["device=cpu"])).workload.build_model(seed=41)
    assert seeds[-1] == 41


def test_data_that_each_rank_would_make_differently_is_refused(tmp_path, with_a_gpu):
    status, printed, *_ = run_theirs(tmp_path, "dataset.args.is_seeded=false")
    assert (status, "other samples each time it is called" in printed) == (2, True)


def test_a_run_on_the_cpu_hides_the_gpus_from_torchs_powersgd_hook(train, with_a_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(os.environ["CUDA_VISIBLE_DEVICES"]))
    assert train("device=cpu backend=ddp_powersgd steps=4").record.verdict == "approximate"


@pytest.fixture
def gpus_that_are_cpus(monkeypatch):
    """Only the second host's is on this machine."""
    monkeypatch.setattr(devices.Cuda, "name", "cpu")
    monkeypatch.setattr(devices.Cuda, "random_state", devices.Cpu.random_state)
    monkeypatch.setattr("bench.harness.workloads.workload.use_gpu", ["b"].index)
    machines = [placement.Machine(host, "a CPU", [0], [Gpu(host, "a GPU")]) for host in "ab"]
    return lambda line: prepare(compose(line.split()), cluster=("slurm", machines), rank=1)


class Scattering(nn.Linear):
    """`put_` has no deterministic kernel, on the CPU either."""

    def __init__(self, scatters):
        super().__init__(784, 10)
        self.scatters = scatters

    def forward(self, x):
        if self.scatters:
            torch.zeros(1).put_(torch.tensor([0]), torch.ones(1))
        elif torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError("attention would not be deterministic")
        return super().forward(x.flatten(1))


@pytest.mark.parametrize(("scatters", "operation"), [(False, None), (True, "put_")])
def test_a_followers_trial_has_its_own_gpu_and_is_strictly_deterministic_if_it_can_be(
    gpus_that_are_cpus, scatters, operation
):
    spec = gpus_that_are_cpus(
        f"model=custom model.factory={__name__}:Scattering model.args.scatters={scatters}"
    )
    assert spec.workload.architecture.nondeterministic_op == operation


@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_is_set_for_rnns_too_and_the_users_code_can_read_it(tf32):
    def flags():
        gpus.choose_kernels(deterministic=True, strictly=False, tf32=tf32)
        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        with cudnn.flags(enabled=False):
            pass
        precisions = [part.fp32_precision == "tf32" for part in (cudnn.conv, cudnn.rnn, matmul)]
        return {
            *precisions,
            cudnn.allow_tf32,
            matmul.allow_tf32,
            torch.get_float32_matmul_precision() == "high",
        }

    assert in_child(flags) == {tf32}


def test_without_the_cuda_toolkit_the_runs_of_bytepss_cpu_build_still_start(tmp_path, monkeypatch):
    def refusing(archive, build):
        if build.release.version == "0.2.5.post1":
            raise BadInput("This one needs the toolkit.")
        return ensure_built(archive, build)

    ensure_built = builder.ensure_built
    monkeypatch.setattr(builder, "ensure_built", refusing)
    line = "-m backend=byteps_ddp backend.release=0.2.5.post1,0.2.5.post15 steps=1 out=out"
    status, printed = run_command(*line.split(), cwd=tmp_path)
    assert (status, "1 of 2 runs could not start" in printed, "identical" in printed) == (2, True, True)
