"""What `predict` makes of a model's gradient, of nccl-tests' many outputs, and of untidy CSV files."""

import json
import os
import re
import shutil

import pytest
import torch
import torch.distributed as dist
from support import ROOT, run_command
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn import functional as F

from bench.cli.predict_inputs import read_measured, read_work
from bench.errors import BadInput
from bench.network.collectives import shares
from bench.predict.calibration import EMULATED
from bench.predict.collectives import of_nccl_tests, of_network_record
from bench.predict.settings import PredictConfig
from bench.records.predictions import read_measurements
from tests.integration.predict.test_predict import predict
from tests.integration.predict.test_predict_measured import STEPS, csv_of


class Mixed(nn.Module):
    """Has a tied, a frozen, an unused and a 16-bit parameter, and a sparse table that does not train."""

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(100, 8), nn.Linear(8, 100, bias=False)
        self.head.weight = self.tokens.weight
        self.fixed = nn.Embedding(100, 8, sparse=True).requires_grad_(False)
        self.narrow, self.unused = nn.Linear(8, 8, dtype=torch.bfloat16), nn.Linear(5, 3)

    def forward(self, ids):
        return self.head(self.narrow((self.tokens(ids) + self.fixed(ids)).bfloat16()).float())


class Odd(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.tokens, self.head = nn.Embedding(100, 8), nn.Linear(8, 1)
        self.kind = kind
        match kind:
            case "table" | "bag":
                self.items = (nn.Embedding if kind == "table" else nn.EmbeddingBag)(100, 8, sparse=True)
            case "lazy":
                self.head = nn.LazyLinear(1)
            case "ignored":
                self._ddp_params_and_buffers_to_ignore = ["tokens.weight"]

    def forward(self, ids):
        assert self.kind != "table", "like a recommender, it takes no made-up sample"
        return self.head(F.embedding(ids, self.tokens.weight, sparse=self.kind == "function"))


def profile_of(*keys):
    return read_work(PredictConfig(speed=1), [], keys).profile


def test_the_gradients_bytes_are_those_that_ddp_sends(tmp_path):
    sent = []

    def counting(group, bucket):
        sent.append(bucket.buffer().nbytes)
        return allreduce_hook(group, bucket)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(Mixed(), find_unused_parameters=True)
        model.register_comm_hook(None, counting)
        model(torch.arange(4)).sum().backward()
    finally:
        dist.destroy_process_group()
    predicted = profile_of("model.factory=tests.integration.predict.test_predict_inputs:Mixed").gradient_bytes
    assert sum(sent) == 4 * 800 + 2 * 72 + 4 * 18 == pytest.approx(predicted, abs=2)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("table", "items.weight has a sparse gradient"),
        ("bag", "items.weight has a sparse gradient"),
        ("function", "tokens.weight has a sparse gradient"),
        ("lazy", "head.weight without a shape"),
        ("ignored", "tokens.weight out of DDP's exchange"),
    ],
)
def test_a_model_whose_bytes_cannot_be_known_is_refused(kind, reason):
    with pytest.raises(BadInput, match=reason):
        profile_of(
            "model.factory=tests.integration.predict.test_predict_inputs:Odd", f"model.args.kind={kind}"
        )


# Each program's operation and root, whether it counts one rank's share, and busbw over algbw on 32 ranks.
PROGRAMS = {
    "all_reduce": ("sum -1", False, 62 / 32),
    "reduce_scatter": ("sum -1", True, 31 / 32),
    "all_gather": ("none -1", True, 31 / 32),
    "alltoall": ("none -1", True, 31 / 32),
    "gather": ("none 0", True, 31 / 32),
    "scatter": ("none 3", True, 31 / 32),
    "broadcast": ("none 0", False, 1),
    "reduce": ("sum 0", False, 1),
    "sendrecv": ("sum -1", False, 1),
    "hypercube": ("-1", True, 1),
}


def output(program="all_reduce", busbw=12, *, cpu_time=None, extra="", end="", wrong=0, groups=1, top=30):
    """Return a test of 32 ranks on four hosts that does not name its program. A message starts in 40 us."""
    columns, is_shared, factor = PROGRAMS[program]
    lines = ["# nThread 1 nGpus 1 minBytes 1024", "# Using devices"]
    lines += [
        f"#  Rank {r // groups} Group {r % groups} Pid {r} on n{r // 8} device {r % 8}" for r in range(32)
    ]
    lines.append(f"# size count type redop root {'cputime' if cpu_time else 'time'} algbw busbw #wrong")
    for size in (2**power for power in range(10, top + 1, 2)):
        seconds = 20e-6 * factor + size * factor / busbw / 1e9
        figures = (
            f"{cpu_time or 1e6 * seconds:.1f} {size / seconds / 1e9:.2f} {factor * size / seconds / 1e9:.2f}"
        )
        in_place = "N/A" if program in ("alltoall", "sendrecv") else wrong
        count = size // 4 // (32 if is_shared else 1)
        lines.append(f"{size} {count} float {columns} {figures} 0 {extra} {figures} {in_place} {extra} {end}")
    return "\n".join([*lines, ""])


def rows_of(text):
    return text.partition("#wrong\n")[2]


PER_ITERATION = "101.5 130.25 128.00 4.20"
READABLE = {
    "plain": output(),
    "reduce_scatter": output("reduce_scatter"),
    "all_gather": "all_gather_perf\n" + output("all_gather"),
    "per iteration": output(extra=PER_ITERATION, end="2026-07-09 12:00:01"),
    "cpu times": output(cpu_time=7.5),
    "cpu times, no header": output(cpu_time=7.5).replace("cputime", ""),
    "cut off": output()[:-30],
    "repeated": output() + output(),
    "cycles": output() + rows_of(output()),
    "another type too": output(busbw=3).replace("float", "int8") + rows_of(output()),
    "all_gather first": output("all_gather", 3) + output(),
    "a shell's loop": "for t in all_reduce_perf alltoall_perf\n" + output() + output("alltoall", 3),
    **{f"{name} first": output(name, 3) + output() for name in list(PROGRAMS)[3:]},
}


@pytest.mark.parametrize("text", READABLE.values(), ids=READABLE)
def test_nccl_tests_gives_the_bandwidth_of_a_ring(text):
    found = of_nccl_tests(text, "it", gpus=1)
    assert (found.nodes, found.ranks, found.doubts) == (4, 32, [])
    assert found.bytes_per_second == pytest.approx(12e9, rel=0.01)
    assert found.latency == pytest.approx(40e-6 / 4, rel=0.1)


UNREADABLE = {
    "alltoall_perf": output("alltoall"),
    "may be from alltoall": output("all_gather").replace("1073741824 8388608", "1073741824 268435456"),
    "gather_perf": output("gather"),
    "scatter_perf": output("scatter"),
    "broadcast_perf": output("broadcast"),
    "from reduce_perf": output("reduce"),
    "sendrecv_perf": output("sendrecv"),
    "equals its algbw": rows_of(output("sendrecv")),
    "another collective": output("hypercube"),
    "no all_reduce on 32 ranks": "all_reduce_perf\n" + output("sendrecv"),
    "9.6 Gbit/s from line 36, and 96 Gbit/s from line 82": output(busbw=1.2) + output(),
    "disagree": output(busbw=6, top=26) + rows_of(output()),
    "NCCL_TESTS_SPLIT": output(groups=8),
}


@pytest.mark.parametrize(("cause", "text"), UNREADABLE.items(), ids=UNREADABLE)
def test_what_is_no_single_test_of_a_ring_is_named(cause, text):
    with pytest.raises(BadInput, match=cause):
        of_nccl_tests(text, "it", gpus=8)


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        (output(extra=PER_ITERATION, wrong=3), "wrong elements"),
        (output(wrong="1.2e+06"), "wrong elements"),
        (output("all_gather"), "read as all_gather_perf's"),
        (output() + "n1: Test NCCL failure", "a failure"),
    ],
    ids=range(4),
)
def test_a_doubt_about_nccl_tests_is_kept(text, doubt):
    assert [doubt in found for found in of_nccl_tests(text, "it", gpus=8).doubts] == [True]


def test_wrong_elements_in_our_own_network_test_are_a_doubt_too():
    path = ROOT / "tests/fixtures/records/9c6d46b/network/network.json"
    record = json.loads(path.read_text())
    record["collectives"][0]["wrong"] = 1
    assert any("wrong elements" in doubt for doubt in of_network_record(json.dumps(record), path).doubts)


@pytest.mark.parametrize(("ranks", "first"), [(2, 512), (3, 340), (6, 168), (24, 40), (128, 8)])
def test_a_ranks_share_is_the_most_that_is_a_multiple_of_16_bytes(ranks, first):
    assert shares(ranks)[0] == first
    assert not any(4 * share % 16 for share in shares(ranks))


@pytest.mark.parametrize("error", ["#REF!", "#N/A", "#DIV/0!", "#NV", "####"])
def test_a_spreadsheets_error_is_no_comment(error):
    for row in (f"{error},64,64,900", ",".join([error] * 4)):
        with pytest.raises(BadInput, match=f"line 6 has nodes='{error}'"):
            read_measurements(f"{csv_of(STEPS)}\n{row}", "it")


def test_comments_are_left_out_and_labels_are_not():
    steps = read_measurements(csv_of(STEPS), "it")
    assert read_measurements(f"{csv_of(STEPS)}\n#8,8,32,9\n# 8,8,32,9\n#on A100s, in May", "it") == steps
    header, *rows = csv_of(STEPS).split("\n")
    labelled = "\n".join([f"run,{header}", *(f"#{number},{row}" for number, row in enumerate(rows))])
    assert read_measurements(labelled, "it") == steps
    with pytest.raises(BadInput, match=r"line 3.*may or may not be a comment"):
        read_measurements(labelled.replace("#0", "first"), "it")


def with_column(name, cells, steps=STEPS):
    rows = [(*step, cell) for step, cell in zip(steps, cells, strict=True)]
    return csv_of(rows).replace("step_ms", f"step_ms,{name}")


@pytest.mark.parametrize(
    "backends", [("serial", "ddp", "ddp", "ddp"), ("", "ddp", "ddp", "ddp"), ("DDP", "ddp", "Ddp ", "ddp")]
)
def test_a_lone_ranks_row_and_a_backends_spelling_change_nothing(tmp_path, backends):
    tables = []
    for names in (["ddp"] * 4, backends):
        (tmp_path / "steps.csv").write_text(with_column("backend", names))
        tables.append(predict("measured=steps.csv", tmp_path)[1])
    assert tables[0].equals(tables[1])


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        (with_column("backend", [*["ddp"] * 4, "fsdp"], [*STEPS, (1, 8, 32, 120)]), 0, "Left out: fsdp"),
        (with_column("backend", ["ddp", "ddp", "ddp", "dpp"]), 0, "Do not rely on dpp"),
        (with_column("backend", ["ddp", "ddp", "", "ddp"]), 2, "line 4 has backend=''"),
        (with_column("link", ["", "10gbit", "10gbit", "100gbit"]), 2, "2 names under link"),
    ],
    ids=range(4),
)
def test_steps_that_do_not_belong_together_are_named(tmp_path, text, status, message):
    (tmp_path / "steps.csv").write_text(text)
    ended, printed = run_command("predict", "measured=steps.csv", cwd=tmp_path)
    assert (ended, message in printed) == (status, True), printed


def test_the_cell_that_marks_thousands_is_the_one_blamed():
    with pytest.raises(BadInput, match=r"line 6 has step_ms=1,254\.5"):
        read_measurements(f'{csv_of(STEPS)}\n8,8,32,"1,254.5"', "it")


def test_steps_may_come_through_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, csv_of(STEPS).encode())
    os.close(writing)
    found = read_measured(PredictConfig(measured=f"/dev/fd/{reading}"), [])
    os.close(reading)
    assert list(found.by_variant.values()) == [read_measurements(csv_of(STEPS), "it")]


@pytest.mark.parametrize("value", ["NaN", "Infinity", "-1"])
def test_a_calibration_or_a_timeline_with_an_impossible_figure_is_refused(tmp_path, value):
    shutil.copytree(ROOT / "tests/fixtures/records/9c6d46b/unbroken", tmp_path / "run")
    shutil.copy(EMULATED, tmp_path)
    for name, key in (("run/timeline.json", "backward"), ("calibration.json", "ring_share")):
        text = (tmp_path / name).read_text()
        (tmp_path / name).write_text(re.sub(f'"{key}": [^,]+', f'"{key}": {value}', text, count=1))
    for line, named in (
        ("run", "timeline.json"),
        ("model=vgg16 speed=1 calibration=calibration.json", "ring_share"),
    ):
        status, printed = run_command("predict", "link=1gbit", *line.split(), cwd=tmp_path)
        assert (status, named in printed) == (2, True), printed
