"""What `predict` makes of sparse gradients: their rows, their bytes, and what it says of them."""

import numpy as np
import pytest
import torch
from lookups import GENRES, WIDTH
from predicting import predict
from reporting import run_here
from torch import nn

from bench.cli.predict import read_work
from bench.harness.workloads.rows import RowCounter
from bench.predict.settings import PredictConfig
from bench.records.sparse_rows import SparseRows

MODEL, DATA = "model.factory=lookups:Recommender", "dataset.factory=lookups:clicks"


def profile_of(*keys, **settings):
    return read_work(PredictConfig(speed=1, **settings), [], keys).profile


@pytest.mark.parametrize(("batch_size", "accumulate"), [(64, 1), (64, 4), (50, 3)])
def test_rows_are_counted_in_real_batches(batch_size, accumulate):
    profile = profile_of(MODEL, DATA, batch_size=batch_size, accumulate=accumulate)
    rows = batch_size * accumulate, GENRES
    assert profile.sparse_bytes(accumulate) == pytest.approx([n * (4 * WIDTH + 8) for n in rows])
    assert profile.gradient_bytes == 4 * (2 * WIDTH + 2)


@pytest.mark.parametrize(
    ("keys", "sparse_bytes"),
    [
        ("way=table", [3 * 5 * (32 + 8)]),
        ("way=bag", [3 * 5 * (32 + 8)]),
        ("way=function", [3 * 5 * (32 + 8)]),
        ("way=table device=meta", [3 * 5 * (32 + 8)]),
        ("way=gather", [3 * 5 * 8 * (4 + 2 * 8)]),
        ("way=tied", []),
    ],
)
def test_without_data_no_two_lookups_share_a_row(keys, sparse_bytes):
    arguments = (f"model.args.{key}" for key in keys.split())
    profile = profile_of("model.factory=lookups:Reader", *arguments, batch_size=3, input=[5])
    assert profile.sparse_bytes() == pytest.approx(sparse_bytes)
    assert profile.gradient_bytes == 4 * (18 if sparse_bytes else 8018)


@pytest.mark.parametrize("skew", [0, 1])
def test_the_rows_of_other_batches_are_near_their_expectation(skew):
    """A row of probability p is among n draws with probability 1 - (1 - p)^n."""
    table = nn.Embedding(5000, 1, sparse=True)
    chances = np.arange(1, 5001.0) ** -skew
    chances /= chances.sum()
    counter, random = RowCounter(table), np.random.RandomState(0)
    for _ in range(8):
        loss = table(torch.from_numpy(random.choice(5000, 256, p=chances))).sum()
        counter.see("weight", *torch.autograd.grad(loss, table.weight))
        counter.end_pass()
    rows = counter.counted(256)["weight"]
    for samples in (128, 256, 700, 2048, 4096):
        assert rows.rows(samples) == pytest.approx((1 - (1 - chances) ** samples).sum(), rel=0.12)
    assert rows.rows(10**9) == 5000


@pytest.mark.parametrize("touched", [(), ((0, 1),), ((2, 1), (1, 1)), ((1, 11),), ((1, float("nan")),)])
def test_impossible_rows_are_refused(touched):
    with pytest.raises(ValueError, match="sparse rows"):
        SparseRows(10, 4, 8, touched)


def test_the_answer_says_where_the_rows_come_from_and_what_is_left_out(tmp_path):
    line = f"{MODEL} speed=1000 batch_size=64 link=1gbit"
    printed, table = predict(line, tmp_path)
    assert "64 of users.weight and 64 of genres.weight. That is assumed" in printed
    assert set(table["variant"]) == {"ddp", "bucketed", "byteps", "byteps +hosts", "allreduce"}
    assert "fsdp are left out, since they take no sparse gradients" in printed
    assert table["extrapolated"].all()
    # torch's own DDP would raise there, in the user's script.
    assert set(table.query("advised")["variant"]) == {"bucketed"}
    printed, table = predict(f"{line} {DATA} fabric=emulated memory_gb=0.001", tmp_path)
    assert "64 of users.weight and 3 of genres.weight. They were counted" in printed
    assert "none shards a sparse gradient" in printed
    assert set(table.query("advised")["variant"]) == {"ddp"}


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        (f"model=vgg16 {DATA}", "your own model"),
        (f"{MODEL} {DATA} input=[3]", "real samples"),
        (f"{MODEL} dataset=text", "failed on dataset=text"),
        (f"{MODEL} dataset.factory=lookups:nothing", "has no nothing"),
    ],
)
def test_data_that_cannot_be_used_is_refused(tmp_path, line, fix):
    status, printed = run_here("predict", "link=1gbit", "speed=1", *line.split(), cwd=tmp_path)
    assert (status, fix in printed) == (2, True), printed
