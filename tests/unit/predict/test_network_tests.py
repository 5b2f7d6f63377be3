"""What `predict` makes of the many outputs of nccl-tests, and of `network`'s record."""

import json

import pytest
from predicting import PROGRAMS, output, predict
from support import ROOT

from bench.errors import BadInput
from bench.predict.network_tests import of_nccl_tests, of_network_record


def nccl_output(columns="float sum -1", unit=1e6, passes=2, hosts="abcd", prefix="", between=""):
    """Two ranks on each host, on a bus of 10 GB/s with 40 us to start."""
    ranks = 2 * len(hosts)
    lines = [
        f"#  Rank {r:2} Group  0 Pid {100 + r} on gpu-{hosts[r // 2]} device {r % 2} [0x07] X"
        for r in range(ranks)
    ]
    factor = passes * (ranks - 1) / ranks
    for size in (8**power for power in range(1, 11)):
        seconds = (40e-6 + size * 2 * (ranks - 1) / ranks / 10e9) * passes / 2
        figures = f"{unit * seconds:9.3f} {size / seconds / 1e9:6.2f} {factor * size / seconds / 1e9:6.2f}  0"
        lines.append(f"{size:12} {size // 4:12} {columns} {between}{figures} {figures}")
    return "".join(f"{prefix}{line}\n" for line in lines)


@pytest.mark.parametrize(
    "text",
    [
        nccl_output(),
        nccl_output("float sum"),
        nccl_output("float sum", unit=1e3),
        "all_gather_perf\n" + nccl_output("float none -1", passes=1),
        "all_gather_perf\n" + nccl_output("float", passes=1),
        nccl_output(prefix="[1,0]<stdout>:"),
        nccl_output(prefix=" 0: "),
        nccl_output(between="gpu-a:100:131 [0] NCCL INFO Launch mode Parallel\n"),
        nccl_output().replace(" ", "\N{NO-BREAK SPACE}"),
        f"$ all_reduce_perf\n{nccl_output(hosts='a')}$ mpirun all_reduce_perf\n{nccl_output()}",
        f"$ alltoall_perf\n{nccl_output(hosts='abcdefgh', passes=1)}$ all_reduce_perf\n{nccl_output()}",
        "\n".join(nccl_output().splitlines()[8:]),
        "$ cd nccl_perf\n" + nccl_output().replace("gpu-", "gpu_perf_"),
    ],
    ids=range(13),
)
def test_nccl_tests_reads_the_same_in_every_form(text):
    found = of_nccl_tests(text, "it", gpus=2)
    assert (found.nodes, found.ranks) == (4, 8)
    assert (found.bytes_per_second, found.latency) == pytest.approx((10e9, 40e-6 / 4), rel=0.01)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "# size count type redop root time algbw busbw\n 1048576 262144 float sum -1 9.1 115.2 0.00 0",
            "one rank",
        ),
        (nccl_output().replace("Rank  2", "Rank  0"), "MPI=1"),
        (f"./sendrecv_perf\n{nccl_output()}", "sendrecv"),
        ("\n".join(nccl_output().splitlines()[:13]), "1 MiB"),
        ("1048576 262144 float sum -1 17476 0.06 0.12 0", "how many ranks"),
    ],
    ids=range(5),
)
def test_output_that_shows_no_network_is_refused(text, cause):
    with pytest.raises(BadInput, match=cause):
        of_nccl_tests(text, "it", gpus=1)


@pytest.mark.parametrize(("first", "second"), [(0, 0), (12, 0), (0, 7)])
def test_wrong_elements_are_seen_without_the_footer(first, second):
    row = f"1048576 262144 float sum -1 104.9 10.00 15.00 {first} 104.9 10.00 15.00 {second}\n"
    doubts = of_nccl_tests(f"# size busbw #wrong\n{row}", "it", gpus=1).doubts
    assert any("wrong elements" in doubt for doubt in doubts) == bool(first or second)


def test_a_prediction_from_nccl_tests_keeps_its_bus_bandwidth(tmp_path):
    (tmp_path / "nccl.txt").write_text(nccl_output(), "utf-16")
    table = predict("measured=nccl.txt model=payload mb=8000 speed=1e9", tmp_path)[1]
    row = table.query("variant == 'allreduce' and nodes == 16").iloc[0]
    assert (row["ranks"], row["step_ms"]) == (32, pytest.approx(800 * 2 * 31 / 32, rel=0.01))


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
