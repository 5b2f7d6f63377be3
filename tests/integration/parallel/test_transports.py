"""Ordered sums are plain sums in every bit, and every transport's operations finish by themselves."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support import ROOT


def run_ranks(cases, folder):
    """Return the four ranks' exit statuses, and each case's results from those that got to the end."""
    command = [sys.executable, ROOT / "tests/fixtures/summing.py", folder, ",".join(cases), "4"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    statuses = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, check=True, timeout=300
    ).stdout
    results = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    return json.loads(statuses), {case: [result[case] for result in results] for case in cases}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    cases = ["sums", "gradients_sent", "measured_link", "leaving_early"]
    statuses, found = run_ranks(cases, tmp_path_factory.mktemp("sums"))
    assert statuses == [0] * 4
    return found


def test_ordered_sums_are_plain_sums_on_any_layout_and_in_any_size_and_type(results):
    assert results["sums"] == [[]] * 4


def test_an_ordered_sum_sends_the_bytes_of_a_ring(results):
    # On two nodes, a first rank sends half a tensor twice to the other node, and hands the whole back.
    assert results["gradients_sent"] == [[2 * 3 / 4, 2], [2 * 3 / 4, 1]] * 2


def test_all_ranks_get_the_same_figures_for_the_link(results):
    first, *others = results["measured_link"]
    assert min(first) > 0
    assert others == [first] * 3


def test_a_rank_that_exits_without_waiting_still_does_its_part(results):
    assert results["leaving_early"][1:] == [[[(0 + 1 + 2 + 3) / 4]] * 2] * 3


def test_a_killed_peer_is_an_error_on_the_others_even_in_the_middle_of_a_message(tmp_path):
    statuses, found = run_ranks(["killed_peer"], tmp_path)
    assert statuses == [0, 0, 0, -signal.SIGKILL]
    assert found["killed_peer"] == [[True] * 4, [True] * 3, [True] * 3]


@pytest.mark.exhaustive
def test_a_silent_peer_is_an_error_after_the_timeout(tmp_path):
    assert run_ranks(["silent_peer"], tmp_path) == ([0] * 4, {"silent_peer": [[True] * 4] * 3 + [[]]})
