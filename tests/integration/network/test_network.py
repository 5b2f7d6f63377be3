"""`network`: its schedule, which hosts it names in made-up measurements, and real ranks on emulated links."""

import itertools
import json

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from support import exhaustive, run_command

from bench.launch import network_test, slowdown
from bench.launch.slowdown import with_outliers
from bench.network import compute
from bench.network.outliers import bad_paths, compute_outliers, link_outliers
from bench.network.schedule import rounds
from bench.records import Outlier, Shift
from bench.records.network import Links
from bench.report.summary import format_run
from bench.system.patching import around
from benchmarks.networks import Fault, measured_with

EMULATED = "launcher=emulated out=out"
SLOWED = "model=payload model.mb=0.1 launcher=emulated nodes=4 link=50mbit steps=20 check=none"
SLOWED += " link_changes=[{step:12,host:2,link:4mbit}]"


@pytest.mark.parametrize("hosts", [1, 2, 3, 4, 7, 16, 1024])
def test_all_hosts_meet_once_in_disjoint_pairs_in_as_few_rounds_as_can_be(hosts):
    schedule = list(rounds(hosts))
    assert len(schedule) == (0 if hosts == 1 else hosts if hosts % 2 else hosts - 1)
    assert all(len({host for pair in pairs for host in pair}) == 2 * len(pairs) for pairs in schedule)
    met = sorted(tuple(sorted(pair)) for pairs in schedule for pair in pairs)
    assert met == list(itertools.combinations(range(hosts), 2))


def links_of(hosts, faults=(), noise=lambda: 1):
    """A pair has the rate of its slower end, and the delays of both."""
    links = Links.empty(hosts)
    for a, b in itertools.permutations(range(hosts), 2):
        is_slow = Fault("send", a) in faults or Fault("receive", b) in faults
        links.bits_per_second[a][b] = (5e9 if is_slow else 10e9) * noise()
        links.latency[a][b] = (50e-6 + sum(0.005 for h in (a, b) if Fault("latency", h) in faults)) / noise()
    return links


def named(links):
    return link_outliers(links, [f"node{host}" for host in range(len(links.latency))])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.integers(4, 12), st.lists(st.sampled_from(["send", "receive", "latency"]), max_size=2), st.randoms()
)
def test_up_to_two_faults_are_named_through_noise_and_nothing_else_is(hosts, kinds, pick):
    faults = set(map(Fault, kinds, pick.sample(range(hosts), len(kinds))))
    assert set(map(Fault.of, named(links_of(hosts, faults, lambda: pick.uniform(0.8, 1))))) == faults


def test_a_ratio_is_to_the_median_of_the_sound_pairs():
    found = named(links_of(5, {Fault("send", 3), Fault("receive", 3), Fault("latency", 1)}))
    assert [(o.name, o.what, o.direction, o.ratio) for o in found] == [
        ("node3", "link", "both", pytest.approx(0.5)),
        ("node1", "latency", None, pytest.approx(101)),
    ]


def test_a_host_that_hears_only_from_slow_senders_is_not_blamed():
    assert named(links_of(3, {Fault("send", 0), Fault("send", 1)})) == []


def test_one_slow_path_is_no_hosts_fault():
    links = links_of(6)
    links.bits_per_second[4][1] /= 3
    assert (named(links), bad_paths(links, [])) == ([], {"link": {(4, 1): pytest.approx(3)}})


@pytest.mark.parametrize(("hosts", "rack"), [(4, 2), (6, 2), (8, 4), (16, 2)])
def test_slow_and_long_paths_between_racks_are_found_though_they_are_the_most(hosts, rack):
    links = links_of(hosts)
    across = [(a, b) for a, b in itertools.permutations(range(hosts), 2) if a // rack != b // rack]
    for a, b in across:
        links.bits_per_second[a][b], links.latency[a][b] = 1e9, 0.02
    assert named(links) == []
    assert {what: list(paths) for what, paths in bad_paths(links, []).items()} == {
        "link": across,
        "latency": across,
    }


@pytest.mark.parametrize(("rate", "whats"), [(10e9, ["latency"]), (200e6, ["link", "latency"])])
def test_a_delayed_hosts_link_is_blamed_only_where_tcps_window_cannot_be_the_limit(rate, whats):
    links = links_of(5, {Fault("send", 1), Fault("receive", 1), Fault("latency", 1)})
    for a, b in itertools.permutations(range(5), 2):
        links.bits_per_second[a][b] *= rate / 10e9
    assert [outlier.what for outlier in named(links)] == whats


def test_a_latency_stands_out_on_rdma_too():
    links = links_of(5)
    for a, b in itertools.permutations(range(5), 2):
        links.latency[a][b] = 400e-6 if 3 in (a, b) else 5e-6
    assert [(outlier.host, outlier.seconds) for outlier in named(links)] == [(3, 400e-6)]


@pytest.mark.parametrize(("ratio", "blamed"), [(0.6, None), (0.1, "node1")])
def test_a_slowdown_is_blamed_only_on_a_link_that_explains_it(ratio, blamed):
    shift = Shift(15, "network", None, seconds_before=0.12, seconds_after=0.8)
    assert with_outliers(shift, [Outlier(1, "node1", "link", ratio, "both")]).host == blamed


def test_a_host_alone_in_its_rack_is_as_fast_as_the_median():
    links = links_of(7)
    for a, b in itertools.permutations(range(7), 2):
        links.bits_per_second[a][b] *= 3 if a // 2 == b // 2 else 1
    assert named(links) == []


def test_a_slow_rank_is_named_with_its_host():
    (found,) = compute_outliers([9, 9.2, 8.8, 6], [0, 0, 1, 1], ["a", "b"])
    assert (found.rank, found.host, found.name, found.ratio) == (3, 1, "b", pytest.approx(6 / 9))


def test_the_command_names_a_slow_link_and_a_delayed_host(tmp_path):
    line = f"network {EMULATED} nodes=4 link=[40mbit,40mbit,10mbit,40mbit] link_delay=[0ms,5ms,0ms,0ms]"
    status, printed = run_command(*line.split(), cwd=tmp_path)
    record = json.loads((tmp_path / "out/network.json").read_text())
    assert (status, record["format_version"], len(record["hosts"])) == (4, 1, 4), printed
    found = [(o["host"], o["name"], o["what"]) for o in record["outliers"]]
    assert found == [(2, "node2", "link"), (1, "node1", "latency")]
    assert "node2 (host 2) sends and receives at 0." in printed
    assert "Compute can't be judged: the hosts share cores." in printed
    assert record["hosts"][2]["send_bits_per_second"] < 11e6
    assert record["hosts"][1]["latency"] > 0.005
    factors = {(row["collective"], round(row["busbw"] / row["algbw"], 9)) for row in record["collectives"]}
    assert factors == {("all_reduce", 1.5), ("all_gather", 0.75), ("reduce_scatter", 0.75)}
    assert {row["wrong"] for row in record["collectives"]} == {0}
    assert (tmp_path / "out/network.png").stat().st_size
    assert run_command(*line.split(), cwd=tmp_path)[0] == 2


@pytest.mark.parametrize(
    ("faults", "layout"),
    [
        ({Fault("receive", 1), Fault("compute", 2)}, "nproc_per_node=1"),
        exhaustive({Fault("send", 0)}, "nproc_per_node=[2,3,2]"),
        exhaustive(set(), "nproc_per_node=2"),
    ],
)
def test_real_ranks_find_just_the_faults(faults, layout):
    assert set(map(Fault.of, measured_with(faults, 3, layout, "link=20mbit").outliers)) == faults


@pytest.mark.parametrize(
    ("at_first", "later", "slow_ranks"),
    [([3, 2], [3, 3], []), ([3, 2], [3, 2], [1]), ([2.3, 2], [3, 2], [1])],
)
def test_a_passing_slowdown_neither_names_a_rank_nor_hides_one(tmp_path, at_first, later, slow_ranks):
    def with_made_up_speeds():
        tries = itertools.count()
        compute.flops = lambda _: (at_first if next(tries) < 3 else later)[dist.get_rank()]
        network_test.measure_collectives = lambda *_: []
        network_test._why_not_compute = lambda _: None

    run_command("network", "device=cpu", "out=out", cwd=tmp_path, before=with_made_up_speeds)
    outliers = json.loads((tmp_path / "out/network.json").read_text())["outliers"]
    assert [outlier["rank"] for outlier in outliers] == slow_ranks


def test_wrong_elements_are_counted(tmp_path):
    def corrupt():
        @around(dist, "all_reduce")
        def _(original, tensor, **named):
            original(tensor, **named)
            if tensor.dim() == 2 and dist.get_rank() == 1:
                tensor[0, :3] += 1

    status, printed = run_command(*f"network {EMULATED} link=20mbit".split(), cwd=tmp_path, before=corrupt)
    rows = json.loads((tmp_path / "out/network.json").read_text())["collectives"]
    wrong = {(row["collective"], row["wrong"]) for row in rows}
    assert (status, wrong) == (3, {("all_reduce", 3), ("all_gather", 0), ("reduce_scatter", 0)})
    assert "Bandwidth and latency can't be judged: between two hosts" in printed


def test_a_run_that_a_link_slows_down_names_that_host(train):
    run = train(SLOWED)
    assert (run.record.shift.cause, run.record.shift.host) == ("network", "node2")
    assert "node2 (host 2) sends and receives at 0." in format_run(run)


def test_a_run_stands_if_the_test_after_it_fails(train, monkeypatch):
    monkeypatch.setattr(slowdown, "measure_links", lambda *_: 1 / 0)
    record = train(SLOWED).record
    assert (record.status, record.shift.cause, record.shift.host) == ("ok", "network", None)
    assert any("after the run failed" in note and "ZeroDivisionError" in note for note in record.notes)


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("backend=byteps", "Leave backend out"),
        ("nodes=1", "two ranks or more"),
        ("link=1gbit", "launcher=emulated"),
        ("nodse=3", "nodes"),
        ("nodes=2,3", "one test"),
    ],
)
def test_bad_input_names_the_fix(tmp_path, line, fix):
    status, printed = run_command("network", *line.split(), cwd=tmp_path)
    assert (status, fix in printed, list(tmp_path.iterdir())) == (2, True, [])
