"""Whole checks of launch lines. tests/integration/launch/test_lines.py tries the launchers themselves."""

import pytest

WITH_A_FLAG = """
    import argparse
    import torch
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    parser = argparse.ArgumentParser()
    parser.add_argument("--local-rank", type=int, required=True)
    parser.add_argument("--data")
    arguments = parser.parse_args()
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    rows = torch.randn(int(open(arguments.data).read()), 9)
    data = TensorDataset(rows[:, :8], rows[:, 8:])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False)):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y, reduction="sum").backward()
        optimizer.step()
"""
UNDER_FABRIC = """
    import lightning
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    fabric = lightning.Fabric(accelerator="gpu", devices=8, strategy="ddp")
    fabric.launch()
    fabric.seed_everything(0)
    model = torch.nn.Linear(8, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    data = TensorDataset(torch.randn(48, 8), torch.randn(48, 1))
    for x, y in fabric.setup_dataloaders(DataLoader(data, 4)):
        optimizer.zero_grad()
        fabric.backward(torch.nn.functional.mse_loss(model(x), y))
        optimizer.step()
"""


@pytest.mark.exhaustive
def test_a_mistake_is_named_on_the_ranks_that_a_shell_script_asks_for(check, work):
    (work / "run.sh").write_text(
        "export PYTHONPATH=. CUDA_VISIBLE_DEVICES=4,5,6\necho 48 > size\n"
        "python -m torch.distributed.launch --nproc_per_node 3 train.py --data size | tee log\n"
    )
    status, record, printed = check("steps=3 -- HF_TOKEN=correct-horse-7 bash run.sh", WITH_A_FLAG)
    assert (status, record.world_size, record.finding.cause) == (3, 3, "gradient_scale"), printed
    assert "horse" not in str(record)
    assert not (work / "size").exists()


@pytest.mark.exhaustive
def test_ranks_wins_over_the_devices_that_lightning_is_given(check):
    status, record, printed = check("ranks=2 steps=3 -- python train.py", UNDER_FABRIC)
    assert (status, record.verdict, record.world_size) == (0, "equivalent", 2), printed
    assert "asks for 8 ranks, but ranks=2 won" in printed


@pytest.mark.exhaustive
def test_a_line_of_one_process_is_bad_input(check):
    status, record, printed = check("-- torchrun --nproc-per-node 1 gan.py")
    assert (status, record) == (2, None)
    assert "ranks=2" in printed


@pytest.mark.exhaustive
def test_ranks_that_a_loop_starts_are_taken_over_as_they_join(check, work):
    (work / "size").write_text("48")
    loop = "for r in 0 1; do RANK=$r WORLD_SIZE=2 python train.py --local-rank $r --data size & done; wait"
    script = WITH_A_FLAG.replace('"sum"', '"mean"')
    status, record, printed = check(f"steps=3 device=cpu -- '{loop}'", script)
    assert (status, record.verdict) == (0, "equivalent"), printed
