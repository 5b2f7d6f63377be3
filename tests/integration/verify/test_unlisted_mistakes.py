"""Mistakes that are on no list must be caught, and correct runs left alone."""

import dataclasses
import math
import os
import random

import pytest
import torch
from support import LOSSLESS, at, first_of, matrix

from bench.config.hydra_config import compose
from bench.harness.faults.engines import FaultyEngine
from bench.harness.workloads.models import Architecture, ConvNet
from bench.launch.prepare import prepare
from bench.verify.replay.verifier import is_replayed

NAMES = [f"{layer}.{kind}" for layer in ("conv1", "conv2", "fc1", "fc2") for kind in ("weight", "bias")]


def replayed_steps(line):
    spec = prepare(compose(line.split()))
    return [step for step in range(spec.plan.total_steps) if is_replayed(spec.plan, spec.config.seed, step)]


def largest(flat):
    return flat.abs().argmax()


CORRUPTIONS = {
    "noise": lambda g, r: g.add_(torch.randn(g.shape, generator=r) * g.abs().max() * 1e-3),
    "one sign": lambda g, r: g[largest(g)].neg_(),
    "one bit": lambda g, r: g.view(torch.int32)[largest(g)].bitwise_xor_(1 << 12),
    "one NaN": lambda g, r: g[largest(g)].fill_(float("nan")),
    "rotated": lambda g, r: g.copy_(g.roll(1)),
    "shuffled": lambda g, r: g.copy_(g[torch.randperm(len(g), generator=r)]),
    "zeroed": lambda g, r: g.zero_(),
    "bfloat16": lambda g, r: g.copy_(g.bfloat16()),
    "clamped": lambda g, r: g.clamp_(-g.abs().max() * 0.99, g.abs().max() * 0.99),
    "offset": lambda g, r: g.add_(g.abs().max() * 1e-3),
}


@pytest.mark.parametrize("seed", first_of(range(20), 4))
def test_a_random_corruption_is_traced_to_its_step_rank_and_tensor(train, seed):
    pick = random.Random(seed)
    corrupt = list(CORRUPTIONS.values())[seed % len(CORRUPTIONS)]
    world, step, index = pick.randint(2, 4), pick.randrange(5), pick.randrange(len(NAMES))
    ranks = pick.choice([range(world), [pick.randrange(world)]])
    line = (
        f"backend={pick.choice(LOSSLESS)} nodes={world} optimizer={pick.choice(['sgd', 'adamw'])} seed={seed}"
    )
    inject = at(step, ranks, lambda g, _: corrupt(g[index].view(-1), torch.Generator().manual_seed(seed)))
    finding = train(f"{line} batch_size=8 steps=5 check=every_step", inject=inject).record.finding
    assert (finding.step, finding.rank, finding.tensor) == (step, ranks[0], NAMES[index])


@pytest.mark.parametrize(
    "line",
    first_of(["backend=ddp nodes=8", "backend=byteps nodes=3 optimizer=adamw accumulate=2", "dtype=float64"]),
)
def test_a_thousandth_too_much_in_one_tensor_on_one_step_is_caught(train, line):
    inject = at(2, range(8), lambda gradients, _: gradients[3].mul_(1.001))
    finding = train(f"{line} batch_size=8 steps=4", inject=inject).record.finding
    assert (finding.cause, finding.step, finding.tensor) == ("gradient_scale", 2, "conv2.bias")
    assert finding.figures["factor"] == pytest.approx(1.001, abs=1e-5)


@pytest.mark.parametrize(
    ("ranks", "change", "cause", "step", "rank"),
    first_of(
        [
            ([0, 1, 2], lambda g, p: [gradient.mul_(3) for gradient in g], "gradient_scale", 5, 0),
            ([1], lambda g, p: g[4].view(torch.int32)[0, 0].bitwise_xor_(1), "corrupt_gradient", 5, 1),
            ([0, 1, 2], lambda g, p: g[4][3].fill_(0.1), "unexplained", 5, 0),
            ([2], lambda g, p: p[0].view(-1)[0].add_(1e-4), "replicas_differ", 6, 2),
            # The elements of these two sum to zero.
            ([0, 1, 2], lambda g, p: g[6].neg_(), "unexplained", 5, 0),
            ([0, 1, 2], lambda g, p: g[7].mul_(1.01), "unexplained", 5, 0),
            ([0, 1, 2], lambda g, p: setattr(p[7], "grad", None), "unexplained", 5, 0),
        ],
        4,
    ),
)
def test_the_invariants_catch_what_happens_between_replayed_steps(train, ranks, change, cause, step, rank):
    assert replayed_steps("nodes=3 steps=9") == [0, 1, 2, 8]
    finding = train("nodes=3 steps=9", inject=at(5, ranks, change)).record.finding
    assert (finding.cause, finding.step, finding.rank) == (cause, step, rank)


@pytest.mark.exhaustive
def test_clipping_that_first_bites_between_replayed_steps_is_still_named(train):
    line = "clip=1.6 steps=60 fault=clip_before_reduce"
    first = train(f"{line} check=every_step").record.finding.step
    assert first not in replayed_steps(line)
    finding = train(line).record.finding
    assert (finding.cause, finding.step) == ("local_gradient", first)


@pytest.mark.parametrize(
    ("meddle", "step", "words"),
    [
        (lambda optimizer: optimizer.step(), 0, "rank 0's conv1.weight changed"),
        (lambda optimizer: optimizer.param_groups[0]["params"][2].data.mul_(0.9), 0, "conv2.weight changed"),
        (lambda optimizer: optimizer.state.clear(), 1, "optimizer state for conv1.weight"),
    ],
)
def test_a_backend_that_meddles_with_weights_or_optimizer_is_caught(train, meddle, step, words):
    class Meddles(FaultyEngine):
        def spoil(self, gradients):
            meddle(self.optimizer)

    finding = train("optimizer.momentum=0.9 steps=2", inject=Meddles.inject).record.finding
    assert (finding.cause, finding.step) == ("optimizer_update", step)
    assert words in finding.message


@pytest.mark.quick
def test_an_optimizer_with_other_settings_is_caught(train):
    class OtherEpsilon(FaultyEngine):
        def spoil(self, gradients):
            self.optimizer.param_groups[0]["eps"] = 1e-7

    finding = train("optimizer=adamw steps=2", inject=OtherEpsilon.inject).record.finding
    assert (finding.cause, finding.step, finding.tensor) == ("optimizer_update", 0, "conv1.weight")


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda model, x: model(x.flip(3)), "local_gradient"),
        (lambda model, x: scaled(model(x), 2), "gradient_scale"),
        (lambda model, x: scaled(model(x), float("nan")), "local_gradient"),
    ],
)
def test_a_wrong_local_gradient_is_blamed_before_the_exchange(train, forward, cause):
    class OnLastRank(FaultyEngine):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            if self.is_last_rank:
                self.model = lambda x: forward(self.real.model, x)

    finding = train("steps=2", inject=OnLastRank.inject).record.finding
    assert (finding.cause, finding.step, finding.rank) == (cause, 0, 1)


def scaled(output, factor):
    output.register_hook(lambda gradient: factor * gradient)
    return output


@pytest.mark.quick
def test_kernels_that_do_not_repeat_are_measured_and_raise_no_alarm(train):
    class Noisy(ConvNet):
        def forward(self, x):
            fresh = torch.Generator().manual_seed(next(calls))
            return super().forward(x * (1 + 2e-7 * torch.randn(x.shape, generator=fresh)))

    calls = iter(range(10**6))
    workload = dataclasses.replace(prepare(compose()).workload, architecture=Architecture(Noisy))
    assert train("steps=3", workload=workload).record.verdict == "equivalent"
    assert (
        train("steps=3 fault=mean_of_means global_batch=96", workload=workload).record.finding.cause
        == "unequal_weighting"
    )


@pytest.mark.parametrize(("error", "verdict"), [(2e-7, "equivalent"), (1e-3, "different")])
def test_a_kernel_that_varies_in_none_of_the_replays_raises_no_alarm(train, error, verdict):
    class Rarely(FaultyEngine):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.model = lambda x: self.real.model(x * (1 + error))

    assert train("steps=2", inject=Rarely.inject).record.verdict == verdict


def test_a_replay_that_overflows_to_infinity_where_the_run_does_not_is_unchecked(train):
    """Its tolerance would be infinite too, and so pass any gradient."""

    class Overflows(ConvNet):
        def forward(self, x, factor=math.inf):
            zeros = self.fc2.bias - self.fc2.bias.detach()
            return super().forward(x) + (scaled(zeros, factor) if zeros.requires_grad else zeros)

    class Finite(FaultyEngine):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.model = lambda x: self.real.model(x, 1)

    workload = dataclasses.replace(prepare(compose()).workload, architecture=Architecture(Overflows))
    record = train("steps=1", workload=workload, inject=Finite.inject).record
    assert (record.status, record.verdict) == ("ok", "unchecked")
    assert "At step 0 the replay's gradient was not finite, though the run's was." in record.notes


class FaintBranch(torch.nn.Module):
    """Its gradient is far smaller than a rounding of the whole."""

    def __init__(self):
        super().__init__()
        self.main, self.faint = torch.nn.Linear(784, 10), torch.nn.Linear(784, 10, bias=False)

    def forward(self, x):
        noise = 1e-6 * random.SystemRandom().random() if "VARIES" in os.environ else 0
        return self.main(x.flatten(1)) * (1 + noise) + 1e-9 * self.faint(x.flatten(1))


@pytest.mark.parametrize(("varies", "verdict"), [(False, "different"), (True, "unchecked")])
def test_a_tensor_that_is_small_but_wholly_wrong_never_passes(train, varies, verdict):
    class Zeroing(FaultyEngine):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            (model,) = (module for module in self.real.model.modules() if isinstance(module, FaintBranch))
            model.faint.register_forward_hook(lambda module, inputs, output: output * 0)
            os.environ.update({"VARIES": ""} if varies else {})  # in the ranks, and so after the trial

    line = "model=custom model.factory=tests.integration.verify.test_unlisted_mistakes:FaintBranch"
    assert train(f"{line} backend=allreduce steps=1", inject=Zeroing.inject).record.verdict == verdict


@pytest.mark.parametrize(
    ("backend", "line"),
    matrix(
        LOSSLESS,
        [
            "nodes=1",
            "nodes=3 model=branchnet optimizer=adamw accumulate=2 clip=0.5 decay=cosine "
            "backend.bucket_mb=0.001",
            "nodes=5 model=branchnet dtype=float64 global_batch=56 optimizer.momentum=0.9 servers=2",
            "nproc_per_node=[5,3] global_batch=40 augment=crop",
        ],
    ),
)
def test_a_correct_run_raises_no_alarm(train, backend, line):
    record = train(f"backend={backend} {line} batch_size=8 dataset.samples=281 steps=9").record
    has_the_references_order = line == "nodes=1" or backend in ("bucketed", "byteps")
    assert record.verdict == ("identical" if has_the_references_order else "equivalent")
    assert record.basis.steps_watched == 9
    assert not [note for note in record.notes if "twice" in note]


def test_another_thread_count_raises_no_alarm(train):
    assert train("threads=2 steps=3").record.verdict == "identical"


def test_replayed_steps_are_left_out_of_the_timing(train):
    run = train("steps=9")
    assert run.steps["checked"].tolist() == [1, 1, 1, 0, 0, 0, 0, 0, 1]
    assert run.record.step_seconds == sorted(run.steps["seconds"][3:8])[2]
    assert run.record.basis.steps_replayed == 4
    assert train("steps=9 check=every_step").record.step_seconds is None
