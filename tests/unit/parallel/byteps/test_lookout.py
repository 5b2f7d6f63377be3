"""The ranks' lookouts and the first keeper's switchboard, as threads of one process."""

import socket
import threading
from concurrent.futures import Future

import pytest

from bench.errors import RunFailure
from bench.parallel.byteps import notices
from bench.parallel.byteps.keeper import Switchboard
from bench.parallel.byteps.lookout import Lookout
from bench.parallel.byteps.notices import Arrival, Cutoff

PATIENCE = 60


class Watch:
    """Three ranks and a second node's keeper. A line that hangs up is what a death looks like."""

    def __init__(self, listener):
        self.address = listener.getsockname()
        self.lines = [notices.connect(self.address, Arrival(f"rank {n}", is_rank=True)) for n in range(3)]
        self.other_keeper = notices.connect(self.address, Arrival("keeper 1", is_rank=False))
        self.ranks = [Lookout(line, f"rank {n}", "keeper 0") for n, line in enumerate(self.lines)]
        self.serving = threading.Thread(target=self._serve, args=[Switchboard(listener, 3)], daemon=True)
        self.serving.start()

    def _serve(self, switchboard):
        while switchboard.is_needed:
            switchboard.serve_a_moment()

    def start(self):
        """Return an operation of each rank's, and what each rank waits on."""
        operations = [Future() for _ in self.ranks]
        return operations, [rank.guard(one) for rank, one in zip(self.ranks, operations, strict=True)]

    def has_ended(self):
        self.serving.join(PATIENCE)
        return not self.serving.is_alive()


@pytest.fixture
def watch():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        watch = Watch(listener)
        yield watch
        for line in (*watch.lines, watch.other_keeper):
            line.hang_up()
        assert watch.has_ended()


def error_of(future):
    error = future.exception(PATIENCE)
    assert isinstance(error, RunFailure)
    return str(error)


def test_a_rank_that_has_finished_is_no_error_until_the_others_go_further(watch):
    operations, guarded = watch.start()
    operations[0].set_result("sum")
    watch.lines[0].hang_up()
    (cutoff,) = watch.other_keeper.receive()
    assert cutoff.operations == 1
    operations[1].set_result("sum")
    assert watch.serving.is_alive()  # rank 2 still needs the servers
    operations[2].set_result("sum")
    assert [one.result(PATIENCE) for one in guarded] == ["sum"] * 3
    assert watch.has_ended()
    assert "rank 0 has ended" in error_of(watch.ranks[1].guard(Future()))


def test_a_rank_that_goes_within_an_operation_is_named_on_the_others(watch):
    _, guarded = watch.start()
    watch.lines[1].hang_up()
    assert all("rank 1 has ended or died" in error_of(guarded[rank]) for rank in (0, 2))
    assert watch.has_ended()


def test_one_ranks_failure_reaches_the_others(watch):
    operations, guarded = watch.start()
    operations[2].set_exception(TimeoutError("no answer"))
    assert set(map(error_of, guarded)) == {"The exchange failed: on rank 2: TimeoutError: no answer"}


def test_a_death_that_shows_just_after_the_failure_it_caused_is_the_reason(watch):
    _, guarded = watch.start()
    watch.lines[0].send(Cutoff(0, "on rank 0: connection reset"))
    watch.lines[1].hang_up()
    assert "rank 1 has ended or died" in error_of(guarded[2])


def test_a_lost_server_fails_what_a_rank_that_left_had_finished(watch):
    operations, guarded = watch.start()
    operations[0].set_result(None)
    watch.ranks[0].leave(PATIENCE)
    watch.other_keeper.send(Cutoff(0, "server1 was killed."))
    assert all(error_of(one) for one in guarded[1:])


def test_a_lost_keeper_is_named(watch):
    _, guarded = watch.start()
    watch.other_keeper.hang_up()
    assert all("keeper 1 died" in error_of(one) for one in guarded)


def test_a_connection_that_is_not_the_jobs_changes_nothing(watch):
    operations, guarded = watch.start()
    with socket.create_connection(watch.address) as stranger:
        stranger.sendall(b"GET / HTTP/1.0\n")
        assert stranger.recv(1) == b""
    for operation in operations:
        operation.set_result(1)
    assert [one.result(PATIENCE) for one in guarded] == [1] * 3
    assert watch.serving.is_alive()
