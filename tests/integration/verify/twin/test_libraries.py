"""Scripts that are written for Horovod and for BytePS are checked on the real libraries."""

import pytest

SCRIPT = """
    import sys
    import {package}.torch as library
    import torch
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    library.init()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(48, 8), torch.randn(48, 1))
    sampler = DistributedSampler(data, library.size(), library.rank(), shuffle=False)
    torch.manual_seed(library.rank())
    model = torch.nn.Linear(8, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    optimizer = library.DistributedOptimizer(optimizer, model.named_parameters(), {options})
    library.broadcast_parameters(model.state_dict(), root_rank=0)
    library.broadcast_optimizer_state(optimizer, root_rank=0)
    mean = library.{mean}(torch.tensor([2.0 * library.rank()], device=device), name="mean")
    assert (mean.item(), mean.device) == (library.size() - 1, model.weight.device)
    for step, (x, y) in enumerate(DataLoader(data, 4, sampler=sampler)):
        {each_step}
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x.to(device)), y.to(device)).backward()
        optimizer.step()
"""
MEANS = {"horovod": "allreduce", "byteps": "push_pull"}


def script_for(package, options="", each_step="pass"):
    return SCRIPT.format(package=package, mean=MEANS[package], options=options, each_step=each_step)


@pytest.mark.parametrize(
    ("package", "line", "ran"),
    [
        ("byteps", "-- train.py", "over BytePS's servers, under BytePS"),
        pytest.param(
            "horovod",
            "-- horovodrun -np 3 python train.py",
            "over Horovod's gloo, under Horovod",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_correct_script_is_equivalent(check, package, line, ran):
    status, record, printed = check(f"steps=3 {line}", script_for(package))
    assert (status, record.verdict, record.steps) == (0, "equivalent", 3), printed
    assert ran in printed


@pytest.mark.exhaustive
def test_a_sum_is_named_once_the_library_that_the_script_lacks_is_built(check, tmp_path):
    line = f"steps=3 device=cpu -- LOCKSTEP_CACHE={tmp_path}/empty train.py"
    status, record, printed = check(line, script_for("horovod", "op=library.Sum"))
    assert "imports horovod. That is built" in printed
    assert (status, record.finding.cause) == (3, "gradient_scale"), printed


@pytest.mark.exhaustive
@pytest.mark.parametrize("package", MEANS)
def test_compression_is_approximate(check, package):
    script = script_for(package, "compression=library.Compression.fp16")
    status, record, printed = check("steps=3 device=cpu -- train.py", script)
    assert (status, record.verdict) == (0, "approximate"), printed


@pytest.mark.exhaustive
@pytest.mark.parametrize("package", MEANS)
def test_the_rank_that_fails_is_blamed(check, package):
    script = script_for(package, each_step="assert (step, library.rank()) != (1, 1)")
    status, record, printed = check("steps=3 device=cpu -- train.py", script)
    assert status == 1, printed
    assert record.error.startswith("rank1 failed: AssertionError")


@pytest.mark.exhaustive
@pytest.mark.parametrize("package", MEANS)
def test_an_exchange_on_one_rank_is_out_of_step(check, package):
    alone = f"if step == 1 and library.rank() == 1: library.{MEANS[package]}(x, name='alone')"
    status, record, printed = check("steps=3 device=cpu -- train.py", script_for(package, each_step=alone))
    assert (status, record.finding.cause) == (3, "out_of_step"), printed
