"""`bench.watch` around loops that use `bench.parallelize`."""

import gc
import time

import odd_loops
import pytest
import torch
import torch.distributed as dist
from support import exhaustive, on_every_rank
from torch import nn

import bench
from bench.system.tensors import fingerprint

RANKS, STEPS = 3, 16
CHECKED = 5  # steps 0, 1, 2, 4 and 8
# The verdict, and the number of optimizers.
CORRECT = {
    "plain": ("consistent", 1),
    "barrier clip": ("consistent", 1),
    "clip no_sync": ("consistent", 1),
    "sparse": ("consistent", 2),
    "round": ("consistent", 1),
    "hooked": ("consistent", 1),
    "scaler": ("consistent", 1),
    "slow": ("consistent", 1),
    "fp16": ("approximate", 1),
}
# The cause, and words of the message.
WRONG = {
    "same_data": ("duplicate_samples", "ranks 0, 1 and 2"),
    "multiply": ("gradient_scale", "3.000 times the mean"),
    "divide": ("gradient_scale", "divided by the number of ranks again"),
    "no_zero": ("stale_gradient", "zero_grad"),
    "bare": ("not_reduced", "Give every model that trains to bench.parallelize"),
}


def train(ways, backend):
    """Return the hashes of the weights, and how many steps crossed the barrier."""
    rank = dist.get_rank()
    torch.manual_seed(0)
    words, bare = nn.Embedding(20, 8, sparse="sparse" in ways), nn.Linear(6, 1)
    rest = nn.Sequential(nn.Flatten(), nn.Linear(48, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1))
    plain = nn.Sequential(words, rest)
    parts = (words, rest) if "sparse" in ways else (plain,)
    optimizers = [torch.optim.SGD(part.parameters(), 0.01) for part in parts]
    model, _ = bench.parallelize(
        plain,
        optimizers,
        backend,
        cross_barrier="barrier" not in ways,
        bucket_mb=0.001,
        compression="fp16" if "fp16" in ways else "none",
    )
    if "hooked" in ways:
        optimizers[0].register_step_pre_hook(lambda *_: None)
    if "bare" in ways:
        optimizers.append(torch.optim.SGD(bare.parameters(), 0.01))
    scaler = torch.amp.GradScaler("cpu", enabled="scaler" in ways)
    torch.manual_seed(0 if "same_data" in ways else rank)

    def make_pass():
        tokens = torch.randint(20, (4, 6))
        output = (plain if "round" in ways else model)(tokens)
        if "bare" in ways:
            output = output + bare(tokens / 20)
        scaler.scale(nn.functional.mse_loss(output, tokens[:, :1] / 20)).backward()

    for step in range(STEPS):
        with model.no_sync():
            for _ in range(2 if "no_sync" in ways else 0):
                make_pass()
        make_pass()
        if "clip" in ways:
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        for parameter in model.parameters() if {"multiply", "divide"} & set(ways) else ():
            parameter.grad *= RANKS if "multiply" in ways else 1 / RANKS
        if "slow" in ways and step == 1:  # Each rank in turn waits for one that has sent other messages.
            time.sleep(0.7 * rank)
        for optimizer in optimizers:
            scaler.step(optimizer)
            if "no_zero" not in ways:
                optimizer.zero_grad()
        scaler.update()
    return [fingerprint(parameter) for parameter in model.parameters()], model.cross_barrier.steps


@pytest.fixture(scope="module", params=["bucketed", exhaustive("byteps")])
def outcomes(request, tmp_path_factory):
    """For each way, on each rank: what was found, and the outcome of the training with and without that."""

    def every_way(job, rank):
        gc.freeze()  # spares each block the search through all that was imported
        found = {}
        for way in [*CORRECT, *WRONG]:
            with bench.watch(timeout=odd_loops.FOR_EVER) as watched:
                trained = train(way.split(), request.param)
            is_compared = way in CORRECT and way != "slow"
            found[way] = watched, trained, train(way.split(), request.param) if is_compared else None
        return found

    logs = tmp_path_factory.mktemp("logs")
    return request.param, on_every_rank(f"nodes={RANKS}", every_way, logs, timeout=600)


def test_watching_changes_no_bit_and_all_ranks_learn_the_same(outcomes):
    _, by_rank = outcomes
    for found in by_rank:
        for way, (watched, (weights, _), unwatched) in found.items():
            assert watched == by_rank[0][way][0], way
            assert unwatched is None or weights == unwatched[0], way


@pytest.mark.parametrize("way", CORRECT)
def test_a_correct_loop_passes_and_the_result_says_what_ran(outcomes, way):
    backend, by_rank = outcomes
    watched, *_ = by_rank[0][way]
    verdict, optimizers = CORRECT[way]
    assert (watched.verdict, watched.steps_checked) == (verdict, CHECKED * optimizers), str(watched)
    assert f"bench.parallelize: {backend}" in str(watched)
    assert ("updates that cross the barrier" in str(watched)) == ("barrier" not in way)


@pytest.mark.parametrize("way", ["plain", "clip no_sync"])
def test_the_steps_between_the_checks_still_cross_the_barrier(outcomes, way):
    backend, by_rank = outcomes
    _, (_, crossed), (_, unwatched) = by_rank[0][way]
    # Of steps 2 to 14, those wait that are checked, or after which the next one's hooks are put in place.
    waiting = {2, 3, 4, 7, 8}
    is_held_up = "clip" in way and backend == "byteps"
    assert (crossed, unwatched) == ((0, 0) if is_held_up else (STEPS - 3 - len(waiting), STEPS - 3))


@pytest.mark.parametrize("way", WRONG)
def test_a_mistake_is_named_without_a_word_of_ddp(outcomes, way):
    watched, *_ = outcomes[1][0][way]
    cause, words = WRONG[way]
    assert watched.finding, str(watched)
    assert (watched.finding.cause, words in watched.finding.message) == (cause, True), str(watched)
    assert "DDP" not in str(watched)
