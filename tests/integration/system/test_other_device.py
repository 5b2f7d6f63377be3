"""Training on a device that is not the CPU, as far as that can be tested without a GPU."""

import dataclasses

import numpy as np
import other_device
import pytest
import torch
from support import at

from bench.config.hydra_config import compose
from bench.errors import BadInput
from bench.harness import journal
from bench.harness.reporting import ProgressLog
from bench.harness.stopwatch import Stopwatch
from bench.launch.deployment import deploy_locally
from bench.launch.placement import Machine
from bench.launch.prepare import prepare
from bench.parallel.registry import backend_for
from bench.system.gpus import Gpu
from bench.verify.replay.probe import RunProbe
from bench.verify.replay.verifier import RunVerifier


def machine(name, gpus):
    return Machine(name, "a CPU", [0, 1], [Gpu(f"{name}{n}", "a GPU") for n in gpus])


def test_on_gpus_a_wrappers_node_is_one_byteps_worker():
    config = compose(["backend=byteps_optimizer", "nodes=2", "gpus=2"])
    spec = prepare(config, cluster=("torchrun", [machine("a", [0, 1])] * 2 + [machine("b", [0, 1])] * 2))
    with deploy_locally(spec) as deployment:
        last = deployment.processes()[-1].environment
    names = (
        "DMLC_NUM_WORKER",
        "DMLC_WORKER_ID",
        "BYTEPS_LOCAL_SIZE",
        "BYTEPS_LOCAL_RANK",
        "CUDA_VISIBLE_DEVICES",
    )
    assert [last[name] for name in names] == ["2", "1", "2", "1", "GPU-b0,GPU-b1"]
    with pytest.raises(BadInput, match="Use backend=byteps"):
        backend_for(compose(["backend=byteps_ddp", "nodes=[2,1]"]), gpus=["a0", "a1", "b0"])


def test_autocast_changes_the_model_and_is_still_checked_bit_for_bit(train):
    plain, cast = (train(f"steps=2 batch_size=4 autocast={kind}").record for kind in ("none", "bfloat16"))
    assert cast.verdict == "identical"
    assert cast.weights_sha256 != plain.weights_sha256


@pytest.fixture
def train_elsewhere(train, monkeypatch):
    """On a device that is not the CPU. With `strict`, waiting for it while the clock runs fails the run."""

    def train_elsewhere(line, strict=True, spoil=lambda spec: spec):
        spec, device = prepare(compose(["dataset.test_samples=8", *line.split()])), other_device.OtherDevice()
        begin, stop = Stopwatch.begin, Stopwatch.stop

        def beginning(watch, phase):
            if watch._phases[-1:] in ([], [None]):
                other_device.waits.clear()
            begin(watch, phase)

        def stopping(watch):
            # While memory is measured, the verifier keeps nothing on the device.
            assert not (strict and watch._steps > 1 and other_device.waits), other_device.waits
            stop(watch)

        def inject(of_rank):
            device.switch_on()
            return spoil(spec.inject(of_rank))

        with monkeypatch.context() as patch:
            patch.setattr(Stopwatch, "begin", beginning)
            patch.setattr(Stopwatch, "stop", stopping)
            record = train(
                line, workload=dataclasses.replace(spec.workload, device=device), inject=inject
            ).record
        assert record.error is None, record.error
        return record

    return train_elsewhere


@pytest.mark.parametrize(
    ("line", "strict"),
    [
        ("backend=serial model=branchnet optimizer.momentum=0.9 clip=1", True),
        ("backend=bucketed paced=true", True),
        ("backend=byteps nproc_per_node=[2,1] checkpoint_every=2 save_model=true", True),
        ("backend=allreduce model=branchnet reduction=exact", False),
    ],
)
def test_training_and_its_checks_work_on_another_device_and_never_wait_for_it(train_elsewhere, line, strict):
    assert train_elsewhere(f"{line} steps=5 batch_size=4", strict).agrees


@pytest.mark.parametrize(
    ("fault", "cause"), [("dropped_rank", "missing_rank"), ("mean_of_means", "unequal_weighting")]
)
def test_a_fault_is_diagnosed_on_another_device(train_elsewhere, fault, cause):
    assert train_elsewhere(f"backend=allreduce fault={fault} steps=1 global_batch=96").finding.cause == cause


def test_clipping_gives_the_same_bits_wherever_a_backend_keeps_its_gradients(train_elsewhere):
    line = "steps=4 batch_size=4 accumulate=2 clip=0.1 lr_scaling=adascale"
    runs = [
        train_elsewhere(f"{line} backend={backend}", strict=False) for backend in ("allreduce", "bucketed")
    ]
    assert [run.verdict for run in runs] == ["identical"] * 2
    assert runs[0].weights_sha256 == runs[1].weights_sha256


def test_the_host_waits_for_the_device_only_when_the_ranks_gather_their_steps(
    train_elsewhere, monkeypatch, tmp_path
):
    def noting(callback, step):
        with (tmp_path / "counts").open("a") as file:
            print(other_device.read_bytes[0], file=file)

    monkeypatch.setattr(ProgressLog, "before_step", noting)
    monkeypatch.setattr(journal, "_SECONDS_BETWEEN_GATHERS", 1e6)
    train_elsewhere("backend=allreduce nodes=1 batch_size=2 steps=9")
    counts = np.loadtxt(tmp_path / "counts")
    assert 0 < counts[3] == counts[8]


@pytest.mark.exhaustive
def test_the_checks_of_a_step_that_is_not_replayed_stay_on_the_device(train_elsewhere, monkeypatch, tmp_path):
    """ResNet-18 has 62 gradients, 60 buffers and 45 MB."""

    def noting(callback, step):
        with (tmp_path / "counts").open("a") as file:
            print(len(other_device.operations), other_device.read_bytes[0], file=file)

    monkeypatch.setattr(ProgressLog, "before_step", noting)
    complete = RunProbe.complete
    line = "backend=allreduce nodes=1 model=resnet18 batch_size=2 steps=6"
    monkeypatch.setattr(RunVerifier, "after_step", lambda verifier, step: complete(verifier._probe))
    for check in ("none", "auto"):
        train_elsewhere(f"{line} check={check}")
    counts = np.loadtxt(tmp_path / "counts").reshape(2, 6, 2)
    unchecked, checked = counts[:, 5] - counts[:, 4]
    kernels, read = checked - unchecked
    assert kernels < 62 + 45  # autograd copies each gradient that the verifier holds
    assert 0 < read < 45e6 / 400


@pytest.mark.parametrize(
    ("change", "cause", "rank"),
    [
        (lambda g, p: g[4].view(torch.int32)[0, 0].bitwise_xor_(1), "corrupt_gradient", 1),
        (lambda g, p: p[0].view(-1)[0].add_(1e-4), "replicas_differ", 1),
    ],
)
def test_one_wrong_element_between_replayed_steps_is_caught_on_the_device(
    train_elsewhere, change, cause, rank
):
    finding = train_elsewhere(
        "backend=allreduce nodes=3 steps=8 batch_size=4", spoil=at(4, [1], change)
    ).finding
    assert (finding.cause, finding.rank) == (cause, rank)
