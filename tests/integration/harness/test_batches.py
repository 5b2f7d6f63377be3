"""Rates for large batches, the noise scale, and the adaptive batch."""

import dataclasses

import numpy as np
import plain
import pytest
import torch
import xxhash
from support import (
    LOSSLESS,
    LOSSY,
    engine_of,
    exhaustive,
    first_of,
    killed_at,
    on_every_rank,
    run_command,
    when_rank_reaches,
)
from torch import nn

from bench import records
from bench.config.hydra_config import compose
from bench.harness.statistics import Statistics
from bench.launch.prepare import prepare
from bench.launch.run import execute

S, BATCH, STEPS, LR, SHARE = 6, 4, 8, 0.02, 0.4
SMALL = f"global_batch={S * BATCH} batch_size={BATCH} steps={STEPS} lr={LR} warmup_share={SHARE}"


def by_the_formulas(kind, warmup):
    """Plain float64 training of convnet. Returns each step's mean rate, and the last weights."""
    images, labels = plain.digits("train", 4000, torch.float64)
    torch.manual_seed(1234)
    model = plain.convnet().double()
    parameters, order = list(model.parameters()), np.random.RandomState([1234, 0]).permutation(4000)
    a = c = p = 0
    theta, total, rates = S / 1000, S * STEPS, []
    for u in range(STEPS):
        each = []
        for i in range(S):
            chosen = order[(u * S + i) * BATCH :][:BATCH]
            torch.manual_seed((xxhash.xxh3_64_intdigest(f"1234,{u}".encode()) + i) % 2**32)
            loss = nn.functional.cross_entropy(model(images[chosen]), labels[chosen])
            each.append(torch.autograd.grad(loss, parameters))
        stacks = [torch.stack(gradients) for gradients in zip(*each, strict=True)]
        local = np.array([float(stack.square().sum()) / S for stack in stacks])
        mean = np.array([float(stack.mean(0).square().sum()) for stack in stacks])
        if kind != "lena":
            local, mean = local.sum(), mean.sum()
        a, c = (1 - theta) * a + theta * local, (1 - theta) * c + theta * mean
        r = (a + 1e-6) / (c + 1e-6)
        s = S if kind == "linear" else np.minimum(r, S)
        w = {
            "none": 1,
            "fixed": min(1, u * S / (SHARE * total)),
            "adaptive": np.minimum(1, p / (SHARE * total)),
        }
        p = p + (r if kind == "linear" else s)
        rate = np.broadcast_to(LR * s * w[warmup] * 0.01 ** (u * S / total), len(parameters))
        for parameter, stack, lr in zip(parameters, stacks, rate, strict=True):
            parameter.data -= lr * stack.mean(0)
        rates.append(rate.mean())
    return rates, parameters


@pytest.mark.parametrize(
    ("kind", "warmup", "backend"),
    [
        ("linear", "adaptive", "bucketed"),
        ("adascale", "none", "ddp"),
        ("lena", "fixed", "byteps_optimizer"),
        exhaustive("linear", "none", "serial"),
        exhaustive("linear", "fixed", "allreduce"),
        exhaustive("adascale", "fixed", "byteps"),
        exhaustive("adascale", "adaptive", "byteps_ddp"),
        exhaustive("lena", "none", "ddp"),
        exhaustive("lena", "adaptive", "byteps"),
    ],
)
def test_the_rates_are_those_of_an_independent_float64_calculation(train, kind, warmup, backend):
    line = f"{SMALL} lr_scaling={kind} warmup={warmup} backend={backend} decay=exponential dtype=float64"
    run = train(f"{line} save_model=true")
    rates, parameters = by_the_formulas(kind, warmup)
    assert run.record.verdict == "identical"
    assert run.steps["lr"].tolist() == pytest.approx(rates, rel=1e-9)
    for ours, theirs in zip(torch.load(run.folder / "model.pt").values(), parameters, strict=True):
        assert torch.allclose(ours, theirs, rtol=0, atol=1e-10)


@pytest.mark.parametrize("backend", LOSSY)
def test_lena_keeps_a_lossy_backends_verdict(train, backend):
    assert train(f"{SMALL} lr_scaling=lena warmup=adaptive backend={backend}").record.verdict == "approximate"


def test_exact_lena_gives_one_model_at_every_world_size_and_across_a_resume(train):
    line = f"{SMALL} lr_scaling=lena warmup=adaptive reduction=exact model=branchnet optimizer.momentum=0.9"
    whole = train(f"{line} backend=serial nodes=1").record
    cut = train(f"{line} nodes=4 checkpoint_every=5", inject=when_rank_reaches(0, 6, lambda: 1 / 0))
    spec = prepare(compose(f"{line} backend=bucketed dataset.test_samples=0".split()))
    record = execute(spec, cut.folder, resume=True)
    assert (record.weights_sha256, record.verdict) == (whole.weights_sha256, "identical")


def test_the_verifier_notices_statistics_that_are_wrong(train, monkeypatch):
    real = Statistics.measure

    def from_the_mean_alone(self, step):
        norms = real(self, step)
        return dataclasses.replace(norms, of_each=norms.of_mean)

    monkeypatch.setattr(Statistics, "measure", from_the_mean_alone)
    finding = train(f"{SMALL} lr_scaling=lena").record.finding
    assert (finding.cause, finding.step, finding.tensor) == ("learning_rate", 0, "conv1.weight")


@pytest.mark.parametrize(
    "line", first_of(["nodes=1", "nodes=1 accumulate=4", "nodes=3 global_batch=32 dataset.samples=1003"], 2)
)
def test_the_noise_scale_of_a_problem_where_it_is_known(line, tmp_path):
    """A sample's gradient is itself: the variance of the samples over the squared norm of their mean."""

    def estimate(spec, rank):
        samples = 0.5 + 2 * torch.randn(
            len(spec.workload.data.train), 200, generator=torch.Generator().manual_seed(0)
        )
        model, statistics = (
            nn.ParameterList([weight := nn.Parameter(torch.zeros(200))]),
            Statistics(pairs=True),
        )
        statistics.setup(engine_of(model))
        for step in spec.plan.steps():
            statistics.before_step(step)
            weight.grad = torch.zeros(200)
            for batch in step.micro_batches(spec.for_process(rank).ranks):
                statistics.before_forward(batch)
                ((samples[batch.indices] @ weight).mean() * batch.weight).backward()
            torch.distributed.all_reduce(weight.grad)
            weight.grad /= spec.config.world_size
            statistics.measure(step)
        return statistics.noise_scale

    estimates = on_every_rank(f"{line} batch_size=8 steps=300", estimate, tmp_path)
    assert len(set(estimates)) == 1
    assert estimates[0] == pytest.approx(2**2 / 0.5**2, rel=0.06)


@pytest.mark.parametrize("accumulate", first_of([1, 4]))
def test_adaptdl_itself_finds_the_same_noise_scale_and_neither_changes_the_model(train, accumulate):
    line = f"nodes=1 accumulate={accumulate} batch_size=400 steps=2"
    none, ours, theirs = (train(f"{line} statistics={kind}") for kind in ("needed", "always", "adaptdl"))
    assert none.record.weights_sha256 == ours.record.weights_sha256 == theirs.record.weights_sha256
    # The first estimate, which no smoothing has touched yet.
    first = 1 if accumulate == 1 else 0
    assert ours.steps["noise_scale"][first] == pytest.approx(theirs.steps["noise_scale"][first], rel=1e-3)


GROWING = "adaptive_batch=true batch_size=4 max_global_batch=32 dataset.samples=600 epochs=1 lr=0.01"


@pytest.fixture
def costly_exchange(monkeypatch):
    """So that a larger batch pays on a machine of any speed."""
    monkeypatch.setattr("bench.harness.adaptive_batch.goodput", lambda batch, *_: batch)


@pytest.mark.parametrize("backend", first_of(["serial", *LOSSLESS, *LOSSY], 2))
def test_an_adaptive_run_stays_in_its_bounds_and_keeps_its_verdict(train, costly_exchange, backend):
    run = train(f"{GROWING} backend={backend}")
    first, second, *_ = run.record.decisions
    assert run.record.verdict == ("approximate" if backend in LOSSY else "identical")
    assert run.steps["samples"].tolist() == [8] * 10 + [16] * 10 + [32] * 11 + [8]
    for step, made in ((10, first), (20, second)):
        gain = (made.noise_scale / 8 + 1) / (made.noise_scale / made.global_batch + 1)
        assert (made.step, made.noise_scale) == (step, pytest.approx(run.steps["noise_scale"][step - 1]))
        assert run.steps["lr"][step] == pytest.approx(0.01 * gain)


@pytest.mark.exhaustive
def test_an_adaptive_run_is_resumed_and_replayed_from_its_decisions(
    train, costly_exchange, monkeypatch, tmp_path
):
    line = (
        f"{GROWING} warmup=adaptive decay=cosine checkpoint_every=15 test_every=0.25 dataset.test_samples=20"
    )
    cut = train(line, inject=killed_at(23))
    assert run_command(f"resume={cut.folder}", cwd=tmp_path)[0] == 0
    monkeypatch.setattr("bench.harness.adaptive_batch.goodput", None)  # a replay decides nothing
    status, printed = run_command(f"replay={cut.folder}", "backend=byteps", "out=again", cwd=tmp_path)
    resumed, again = records.read_record(cut.folder), records.read_record(tmp_path / "again")
    assert (status, resumed.verdict, again.verdict) == (0, "identical", "identical"), printed
    assert resumed.decisions[0] == cut.record.decisions[0]
    assert (again.decisions, again.weights_sha256) == (resumed.decisions, resumed.weights_sha256)
    assert [(r.updates, r.test_accuracy) for r in again.readings] == [
        (r.updates, r.test_accuracy) for r in resumed.readings
    ]
    assert [reading.updates for reading in again.readings] == [15, 22, 27, 32]
    assert again.readings[-1].test_accuracy == again.test_accuracy
