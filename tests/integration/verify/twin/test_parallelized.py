"""`check` on scripts that use `bench.parallelize`."""

import pytest
from support import exhaustive

from bench.parallel.byteps.builder import BYTEPS, Build, ensure_built
from bench.verify.twin.checklist import EPOCH, LATE_UPDATES, ORDER, UPDATES

SCRIPT = """
    import sys
    from contextlib import nullcontext
    import torch, torch.distributed as dist, toy
    import bench

    habit = sys.argv[1]
    toy.start()
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    plain, bare = toy.model(), torch.nn.Linear(6, 1)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.05, momentum=0.9)
    model, optimizer = bench.parallelize(plain, optimizer, {settings})
    of_bare = torch.optim.SGD(bare.parameters(), lr=0.05)
    batches = torch.utils.data.DataLoader(toy.dataset(), 4) if habit == "no_sampler" else toy.batches()
    for step, (x, y) in enumerate(batches):
        if rank == 1 and step == 4 and habit == "leaves":
            break
        if rank == 1 and step == 4 and habit == "waits_alone":
            dist.barrier()
        with model.no_sync() if habit == "never_syncs" else nullcontext():
            errors = ((plain if habit == "goes_round" else model)(x) - y).square()
            loss = errors.sum() if habit == "sums" else errors.mean()
            (loss / world if habit == "divides" else loss).backward()
        optimizer.step()
        if not (habit == "accumulates_on_one_rank" and rank == 1):
            optimizer.zero_grad()
        if habit == "forgets_a_model":
            (bare(x) - y).square().mean().backward()
            of_bare.step()
            of_bare.zero_grad()
"""
CROSSING = "cross_barrier=True"
ON_BYTEPS = 'backend="byteps", cross_barrier=True'


def check_habit(check, habit, settings=CROSSING):
    return check(f"steps=8 -- train.py {habit}", SCRIPT.format(settings=settings))


@pytest.mark.parametrize(
    ("backend", "ranks", "said"),
    [
        ("byteps", 2, "parallelize: byteps, adding in rank order"),
        exhaustive("bucketed", 3, "bucketed over gloo"),
    ],
)
def test_the_example_is_equivalent_and_the_summary_says_what_ran(check, backend, ranks, said):
    if backend == "byteps":
        ensure_built()
    status, record, printed = check(f"device=cpu ranks={ranks} steps=12 -- parallelized.py {backend}")
    assert (status, record.verdict, len(record.script.steps)) == (0, "equivalent", 12), printed
    assert {UPDATES, EPOCH, ORDER} <= set(record.script.checked)
    assert LATE_UPDATES in record.script.unchecked
    assert said in printed
    assert "The CPU stood in" in printed


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("habit", "cause", "words"),
    [
        ("no_sampler", "duplicate_samples", "DistributedSampler"),
        ("sums", "gradient_scale", "0.5 (1/2) times"),
        ("divides", "gradient_scale", "0.5 (1/2) times"),
        ("accumulates_on_one_rank", "local_gradient", "between the backward pass and the update"),
        ("forgets_a_model", "not_reduced", "Give every model that trains to bench.parallelize"),
    ],
)
def test_a_mistake_is_named_without_a_word_of_ddp(check, habit, cause, words):
    status, record, printed = check_habit(check, habit)
    assert (status, record.finding.cause) == (3, cause), printed
    assert words in record.finding.message
    assert "DDP" not in printed


@pytest.mark.exhaustive
@pytest.mark.parametrize("settings", [CROSSING, ON_BYTEPS])
@pytest.mark.parametrize(("habit", "place"), [("waits_alone", "is in barrier"), ("leaves", "has ended")])
def test_ranks_that_are_out_of_step_are_named(check, habit, place, settings):
    status, record, printed = check_habit(check, habit, settings)
    assert (status, record.finding.cause) == (3, "out_of_step"), printed
    assert f"rank 1 {place}" in record.finding.message


@pytest.mark.exhaustive
def test_what_the_wrapper_refuses_fails_with_its_reason(check):
    status, record, printed = check_habit(check, "never_syncs")
    assert (status, "outside no_sync()" in record.error) == (1, True), printed


@pytest.mark.exhaustive
def test_going_round_the_wrapper_is_no_mistake_and_a_barrier_leaves_nothing_open(check):
    status, record, printed = check_habit(check, "goes_round", "cross_barrier=False")
    assert (status, record.verdict) == (0, "equivalent"), printed
    assert LATE_UPDATES not in record.script.unchecked


@pytest.mark.exhaustive
def test_compression_is_approximate_and_is_looked_behind(check):
    status, record, printed = check_habit(check, "none", 'compression="fp16"')
    assert (status, record.verdict) == (0, "approximate"), printed
    assert "The compression to float16 is lossy by design." in record.notes
    assert max(step.bound for step in record.script.steps) < 1e-4


@pytest.mark.exhaustive
def test_byteps_is_built_outside_the_sandbox_from_the_archive_that_the_script_names(
    check, work, tmp_path, monkeypatch
):
    (work / "mine.tar.gz").write_bytes(BYTEPS.downloaded())
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    status, record, printed = check_habit(check, "none", f'{ON_BYTEPS}, archive="mine.tar.gz"')
    assert (status, record.verdict, printed.count("Building BytePS")) == (0, "equivalent", 1), printed
    assert Build().folder.is_relative_to(tmp_path)
    assert Build().folder.exists()
    assert not BYTEPS.release.path.exists()
