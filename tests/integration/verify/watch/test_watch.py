"""`bench.watch` around a plain script's loop, on three real ranks."""

import re
import subprocess
import sys

import plain_loop
import pytest
import torch
import torch.distributed as dist
from support import ROOT, on_every_rank

import bench

CORRECT = [
    "ddp",
    "ddp accumulate",
    "ddp accumulate no_sync divide_later",
    "ddp accumulate no_sync scaler clip",
    "ddp scaler overflow zeros",
    "ddp scaler clip_value",
    "ddp unused accumulate no_sync clip",
    "ddp bfloat16 clip",
    "ddp checkpoint copy",
    "ddp heavy clip",
    "ddp heavy scaler odd_scale",
    "ddp clip_one no_grad_pass",
    "ddp scaler small_scale",
    "ddp scaler fused",
    "ddp scaler fused overflow",
    "hand",
    "hand traced",
    "hand sum divide_loss light",
    "hand penalty one_seed",
    "hand accumulate clip",
    "hand scaler clip overflow",
    "hand sum divide_loss",
    "hand sum divide_loss accumulate scaler",
]
# The cause, the step, the rank, and words of the message.
WRONG = {
    "hand sum": ("gradient_scale", 0, 0, "every gradient is 3.000 times the mean over 3 ranks"),
    "hand sum accumulate scaler": ("gradient_scale", 0, 0, "summed, not averaged"),
    "ddp divide_again": ("gradient_scale", 0, 0, "divided by the number of ranks again"),
    "ddp divide_again accumulate": ("gradient_scale", 0, 0, "again"),
    "hand sum scaler odd_scale": ("gradient_scale", 0, 0, "summed"),
    "hand sum bfloat16": ("gradient_scale", 0, 0, "times the mean"),
    "hand sum scaler fused": ("gradient_scale", 0, 0, "3.000 times"),
    "ddp zero_early": ("gradient_scale", 0, 0, "is gone"),
    "ddp outside": ("not_reduced", 0, 0, "param_groups[0]"),
    "hand divide_by_8": ("gradient_scale", 2, 0, "0.375 times"),
    "hand no_exchange": ("not_reduced", 0, 0, "nothing was exchanged"),
    "hand no_exchange scaler clip": ("not_reduced", 0, 0, "nothing was exchanged"),
    "ddp bypass": ("not_reduced", 0, 0, "not its .module"),
    "hand forget_bias": ("not_reduced", 0, 0, "last.bias"),
    "hand drop_rank clip": ("missing_rank", 0, 1, "rank 1's share"),
    "hand clip_first": ("local_gradient", 0, 0, "Clip after it"),
    "hand corrupt": ("corrupt_gradient", 4, 2, "middle.weight"),
    "ddp fp16_hook": ("precision_loss", 0, 0, "float16"),
    "hand no_broadcast": ("replicas_differ", 0, 1, "Broadcast the weights"),
    "ddp meddle": ("replicas_differ", 4, 1, "last.bias"),
    "hand own_buffers": ("buffers_differ", 1, 1, "norm.running_mean"),
    "ddp same_data": ("duplicate_samples", 0, 2, "ranks 1 and 2"),
    "ddp no_zero": ("stale_gradient", 1, 0, "zero_grad"),
    "ddp own_rate": ("learning_rate", 0, 1, "0.02"),
}
DECLARED = {
    "ddp fp16_hook clip": ({"compression": "fp16"}, "approximate"),
    "hand own_buffers same_data": ({"expect": ["buffers_differ", "duplicate_samples"]}, "consistent"),
    "hand sum own_buffers": ({"expect": ["buffers_differ", "gradient_scale"]}, "unchecked"),
    "hand own_buffers sum clip_value": ({"expect": "buffers_differ"}, "different"),
    "ddp damp": ({}, "unchecked"),
    "hand two_views divide_again": ({}, "unchecked"),
    "hand weighted sum": ({}, "unchecked"),
    "ddp overflow": ({}, "unchecked"),
    "hand tensor_hooks no_exchange": ({}, "unchecked"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each way, on each rank: the hash without watching, the hash with it, and what was found."""

    def every_way(job, rank):
        backward, engine, found = torch.autograd.backward, torch.autograd._engine_run_backward, {}
        for way in (*CORRECT, *WRONG, *DECLARED):
            settings = DECLARED.get(way, [{}])[0]
            found[way] = (
                plain_loop.train(way.split(), False)[0],
                *plain_loop.train(way.split(), True, **settings),
            )
        assert torch.autograd.backward is backward
        assert torch.autograd._engine_run_backward is engine
        assert not torch.nn.modules.module._has_any_global_hook()
        return found

    return on_every_rank("nodes=3", every_way, tmp_path_factory.mktemp("logs"))


def test_watching_changes_no_bit_and_all_ranks_learn_the_same(outcomes):
    for way, (_, _, watched) in outcomes[0].items():
        assert [rank[way][0] == rank[way][1] and rank[way][2] == watched for rank in outcomes] == [
            True
        ] * 3, way


def test_correct_scripts_raise_no_alarm(outcomes):
    found = {way: outcomes[0][way][2] for way in CORRECT}
    assert {
        way: str(watched)
        for way, watched in found.items()
        # A fused optimizer is called for the step that overflows, which must not count as checked.
        if (watched.verdict, watched.steps_checked) != ("consistent", 4 - ("fused overflow" in way))
    } == {}
    assert "same dropout masks" in str(found["hand penalty one_seed"])
    assert found["ddp"].notes == found["ddp scaler fused overflow"].notes == []
    # Eight roundings to bfloat16 on three ranks, of 2**-8 each.
    assert "errors of under 3.1% in the exchange" in str(found["ddp bfloat16 clip"])
    assert "errors of under" not in str(found["ddp"])


def test_each_mistake_is_named(outcomes):
    found = {way: outcomes[0][way][2].finding for way in WRONG}
    assert {
        way: finding and (finding.cause, finding.step, finding.rank) for way, finding in found.items()
    } == {way: expected[:3] for way, expected in WRONG.items()}
    assert [way for way, finding in found.items() if WRONG[way][3] not in finding.message] == []


def test_what_is_declared_or_cannot_be_seen_is_never_called_consistent_by_mistake(outcomes):
    assert {way: outcomes[0][way][2].verdict for way in DECLARED} == {
        way: declared[1] for way, declared in DECLARED.items()
    }


def test_ranks_with_unequal_steps_end_unchecked_and_go_on(tmp_path):
    def uneven(job, rank):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0)
        with bench.watch(model, optimizer) as watched:
            for _ in range(1 + rank):
                optimizer.step()
        dist.barrier()
        return watched

    for watched in on_every_rank("nodes=2", uneven, tmp_path):
        assert watched.verdict == "unchecked"
        assert "same number of steps" in str(watched)


@pytest.mark.exhaustive
def test_the_script_in_the_docs_runs_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/watching.md").read_text(), re.S)[0]
    )
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    result = subprocess.run([*command, "train.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "lockstep: different: at step 0 ranks 0 and 1 were fed the same inputs" in result.stderr
