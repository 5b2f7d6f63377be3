"""What the roll call gives, and what is made of it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from bench.errors import BadInput, RunFailure
from bench.parallel.job import join, ranks_per_node
from bench.parallel.roll_call import Seat, call_roll, own_address

HERE = Seat("a", "kernel a", "", ("10.0.0.1",), chosen=None, routed=None, gpu=None, refusal=None)
THERE = replace(HERE, hostname="b", network="kernel b", addresses=("10.0.0.2",), routed="10.0.0.2")
MINUTE = timedelta(minutes=1)


def test_a_node_is_a_run_of_ranks_on_one_host_and_under_one_agent():
    second_agent = replace(HERE, node="1")
    assert ranks_per_node([HERE, HERE, second_agent, THERE, THERE, HERE]) == (2, 1, 2, 1)


def test_ranks_on_one_machine_meet_on_loopback_whatever_card_was_named():
    assert own_address([replace(HERE, chosen="10.0.0.1"), HERE], 0) == "127.0.0.1"


def test_a_card_that_the_user_named_wins_over_the_route():
    assert own_address([HERE, THERE], 1) == "10.0.0.2"
    assert own_address([HERE, replace(THERE, chosen="10.1.0.2")], 1) == "10.1.0.2"


def test_loopback_is_refused_between_hosts():
    with pytest.raises(BadInput, match="Rank 1 on b has no IPv4 address that the other hosts can reach"):
        own_address([HERE, replace(THERE, chosen="127.0.0.1")], 1)


def test_a_roll_call_takes_no_answer_from_an_earlier_one_even_if_that_was_cut_short():
    store = dist.HashStore()

    def roll(seats):
        with ThreadPoolExecutor(len(seats)) as ranks:
            # Rank 0 comes last, so that the others first find the earlier call.
            calls = [ranks.submit(call_roll, store, rank, 3, seats[rank], MINUTE) for rank in (2, 1, 0)]
        return [call.result() for call in calls]

    assert roll([HERE] * 3) == [([HERE] * 3, 0)] * 3
    with pytest.raises(RunFailure, match="rank 1 and rank 2 had not come"):
        call_roll(store, 0, 3, HERE, timedelta(seconds=0.01))
    assert roll([THERE, HERE, THERE]) == [([THERE, HERE, THERE], 2)] * 3


def test_half_of_a_launchers_variables_do_not_make_each_rank_train_alone(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(BadInput, match="WORLD_SIZE=4 is set without RANK or MASTER_PORT"):
        join(torch.device("cpu"))


def test_a_model_that_is_on_no_real_device_is_refused():
    with pytest.raises(BadInput, match="The model is on meta"):
        join(torch.device("meta"))
