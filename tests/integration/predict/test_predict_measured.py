"""`predict` from measured steps and collectives, and its predictions in a report."""

import itertools
import json
import random

import pandas as pd
import pytest
from support import run_command

from bench.errors import BadInput
from bench.predict.collectives import of_nccl_tests
from bench.predict.fit import Fit
from bench.records.predictions import Layout, Measurement, read_measurements
from tests.integration.predict.test_predict import predict

STEPS = [(1, 1, 32, 100.5), (2, 2, 32, 150.25), (3, 3, 32, 166.5), (4, 4, 32, 175.5)]


def ring_seconds(layout):
    """2 ms a sample, and then a ring that is not overlapped."""
    return 0.002 * layout.batch_size + 0.2 * (layout.nodes - 1) / layout.nodes


def csv_of(rows, separator=","):
    return "\n".join(
        separator.join(map(str, row)) for row in [("nodes", "ranks", "batch_size", "step_ms"), *rows]
    )


def test_a_fit_finds_a_ring_in_noisy_steps_and_its_ranges_hold_most_others():
    pick = random.Random(0)

    def runs(sizes):
        layouts = [
            Layout(n, n * each, batch) for n, each, batch in itertools.product(sizes, (1, 4), (16, 64, 256))
        ]
        return [Measurement(at, ring_seconds(at) * pick.gauss(1, 0.03)) for at in layouts * 3]

    large = runs((8, 16))
    fitted = Fit.of(runs((1, 2, 3, 4))).at([step.layout for step in large])
    assert [one.seconds for one in fitted] == pytest.approx([ring_seconds(s.layout) for s in large], rel=0.1)
    assert sum(
        one.low < step.seconds < one.high for one, step in zip(fitted, large, strict=True)
    ) >= 0.8 * len(large)


def test_the_rows_of_at_come_back_in_their_order_and_a_report_draws_them(tmp_path):
    (tmp_path / "small.csv").write_text(csv_of(STEPS))
    (tmp_path / "large.csv").write_text("nodes,ranks,batch_size\n16,16,32\n6,6,32\n64,64,32\n8,8,64\n")
    line = "predict measured=small.csv at=large.csv out=predicted.csv"
    status, printed = run_command(*line.split(), cwd=tmp_path)
    table = pd.read_csv(tmp_path / "predicted.csv")
    assert (status, "too few" in printed, table["nodes"].tolist()) == (0, False, [16, 6, 64, 8])
    assert table["extrapolated"].tolist() == [False, False, True, True]
    assert table["step_ms_low"][0] < 100 + 100 * 15 / 16 < table["step_ms_high"][0]
    assert run_command("report", ".", cwd=tmp_path)[0] == 0
    reported = pd.read_csv(tmp_path / "report/predictions.csv")
    assert reported["step ms high"].tolist() == pytest.approx(table["step_ms_high"].tolist())
    assert (tmp_path / "report/predictions.png").exists()


def test_it_says_when_the_measurements_are_too_few(tmp_path):
    widths = []
    for count in (2, 4):
        (tmp_path / "small.csv").write_text(csv_of(STEPS[:count]))
        printed, table = predict("measured=small.csv nodes=8", tmp_path)
        row = table.set_index("nodes").loc[8]
        assert ("too few to extrapolate" in printed.partition("\n\n")[0], row["extrapolated"]) == (
            count == 2,
        ) * 2
        widths.append(row["step_ms_high"] / row["step_ms_low"])
    assert widths[0] > widths[1]
    (tmp_path / "small.csv").write_text(csv_of(STEPS[:1]))
    status, printed = run_command("predict", "measured=small.csv", cwd=tmp_path)
    assert (status, "too few" in printed) == (2, True)


@pytest.mark.parametrize(
    ("rows", "doubt"),
    [
        ([(1, 1, 32, 180), (2, 2, 32, 185), (4, 4, 32, 420)], "on 4 nodes are"),
        ([*STEPS, *STEPS, (2, 2, 32, 5400)], "5,400 ms on 2 nodes"),
    ],
)
def test_it_says_when_the_formula_does_not_fit(tmp_path, rows, doubt):
    (tmp_path / "small.csv").write_text(csv_of(rows))
    printed, table = predict("measured=small.csv", tmp_path)
    assert doubt in printed.partition("\n\n")[0]
    assert table["extrapolated"].all()
    lows = table.set_index("nodes")["step_ms_low"]
    assert lows.loc[4:].min() == pytest.approx(lows[4])


def test_each_backend_of_a_csv_is_fitted_apart(tmp_path):
    rows = [(*step[:3], times * step[3], name) for name, times in (("a", 1), ("b", 3)) for step in STEPS]
    (tmp_path / "small.csv").write_text(csv_of(rows).replace("step_ms", "step_ms,backend"))
    steps = predict("measured=small.csv", tmp_path)[1].pivot(
        index="nodes", columns="variant", values="step_ms"
    )
    assert (steps["b"] / steps["a"]).tolist() == pytest.approx([3] * 10, rel=0.01)


def test_a_point_between_semicolons_may_mark_thousands():
    with pytest.raises(BadInput, match=r"line 3.*thousands"):
        read_measurements(csv_of([(1, 1, 32, 982), (2, 2, 32, "1.231")], ";"), "it")
    assert (
        read_measurements(csv_of([(1, 1, 32, 9.5), (2, 2, 32, "1.231")], ";"), "it")[1].seconds
        == 1.231 / 1000
    )


def test_it_takes_runs_and_a_network_test(tmp_path):
    hosts = "launcher=emulated link=20mbit"
    line = f"-m {hosts} nodes=1,2,3 model=payload model.mb=0.1 paced=true paced_speed=320 steps=6 out=runs"
    assert run_command(*line.split(), "check=none", cwd=tmp_path)[0] == 0
    printed, table = predict("measured=runs", tmp_path)
    assert (set(table["variant"]), set(table["link"]), "emulated" in printed) == ({"ddp"}, {"20mbit"}, True)

    assert run_command("network", *hosts.split(), "nodes=3", "out=test", cwd=tmp_path)[0] in (0, 4)
    rows = json.loads((tmp_path / "test/network.json").read_text())["collectives"]
    largest = max((row for row in rows if row["collective"] == "all_reduce"), key=lambda row: row["bytes"])
    table = predict(f"measured=test model=payload mb={largest['bytes'] / 1e6} speed=1e9 nodes=3", tmp_path)[1]
    step = table.query("nodes == 3 and variant == 'ddp'")["step_ms"].item()
    assert step == pytest.approx(1000 * largest["seconds"], rel=0.1)


@pytest.mark.parametrize(
    "text",
    [
        csv_of(STEPS, ";").replace(".", ","),
        csv_of(STEPS, "\t"),
        csv_of(STEPS, ", ").replace("batch_size", "Batch Size") + "\n\n,,,\n",
        "sep=,\nOur runs\n"
        + "\n".join(f'note,"{line.replace(",", chr(34) + "," + chr(34))}"' for line in csv_of(STEPS).split()),
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(text):
    assert read_measurements(text, "it") == [Measurement(Layout(*row[:3]), row[3] / 1000) for row in STEPS]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('2,2,32,"1,250"', "thousands"),
        ("2,2,32,12,5", "more cells"),
        ("2,2,32,", "above 0"),
        ("2,2,32,150ms", "no unit"),
        ("4,1,32,150", "all nodes together"),
        ("2.5,4,32,150", "whole number"),
    ],
)
def test_a_bad_row_is_named_by_its_line(row, cause):
    with pytest.raises(BadInput, match=f"line 6.*{cause}"):
        read_measurements(f"{csv_of(STEPS)}\n{row}", "it")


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
