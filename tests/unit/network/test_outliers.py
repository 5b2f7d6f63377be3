"""Which hosts are named in made-up measurements."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.network.outliers import bad_paths, compute_outliers, link_outliers
from bench.records.network import Links
from bench.studies.benchmarks.diagnoses import Defect


def links_of(hosts, faults=(), noise=lambda: 1):
    """A pair has the rate of its slower end, and the delays of both."""
    links = Links.empty(hosts)
    for a, b in itertools.permutations(range(hosts), 2):
        is_slow = Defect("send", a) in faults or Defect("receive", b) in faults
        links.bits_per_second[a][b] = (5e9 if is_slow else 10e9) * noise()
        links.latency[a][b] = (50e-6 + sum(0.005 for h in (a, b) if Defect("latency", h) in faults)) / noise()
    return links


def named(links):
    return link_outliers(links, [f"node{host}" for host in range(len(links.latency))])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.integers(4, 12), st.lists(st.sampled_from(["send", "receive", "latency"]), max_size=2), st.randoms()
)
def test_up_to_two_faults_are_named_through_noise_and_nothing_else_is(hosts, kinds, pick):
    faults = set(map(Defect, kinds, pick.sample(range(hosts), len(kinds))))
    assert set(map(Defect.of, named(links_of(hosts, faults, lambda: pick.uniform(0.8, 1))))) == faults


def test_a_ratio_is_to_the_median_of_the_sound_pairs():
    found = named(links_of(5, {Defect("send", 3), Defect("receive", 3), Defect("latency", 1)}))
    assert [(o.name, o.what, o.direction, o.ratio) for o in found] == [
        ("node3", "link", "both", pytest.approx(0.5)),
        ("node1", "latency", None, pytest.approx(101)),
    ]


def test_a_host_that_hears_only_from_slow_senders_is_not_blamed():
    assert named(links_of(3, {Defect("send", 0), Defect("send", 1)})) == []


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
    links = links_of(5, {Defect("send", 1), Defect("receive", 1), Defect("latency", 1)})
    for a, b in itertools.permutations(range(5), 2):
        links.bits_per_second[a][b] *= rate / 10e9
    assert [outlier.what for outlier in named(links)] == whats


def test_a_latency_stands_out_on_rdma_too():
    links = links_of(5)
    for a, b in itertools.permutations(range(5), 2):
        links.latency[a][b] = 400e-6 if 3 in (a, b) else 5e-6
    assert [(outlier.host, outlier.seconds) for outlier in named(links)] == [(3, 400e-6)]


def test_a_host_alone_in_its_rack_is_as_fast_as_the_median():
    links = links_of(7)
    for a, b in itertools.permutations(range(7), 2):
        links.bits_per_second[a][b] *= 3 if a // 2 == b // 2 else 1
    assert named(links) == []


def test_a_slow_rank_is_named_with_its_host():
    (found,) = compute_outliers([9, 9.2, 8.8, 6], [0, 0, 1, 1], ["a", "b"])
    assert (found.rank, found.host, found.name, found.ratio) == (3, 1, "b", pytest.approx(6 / 9))
