"""Which process is blamed for a failure or a stall, given made-up statuses."""

from bench.launch.processes import ProcessStatus
from bench.launch.supervision import blame_exit, blame_stall


def test_a_failures_cause_leaves_out_the_logs_that_its_message_names(tmp_path):
    (tmp_path / "rank1.log").touch()
    victim = ProcessStatus("rank0", 0, True, 1, "RuntimeError: Connection reset", error_at=1)
    culprit = ProcessStatus("rank1", 0, True, 1, "ValueError: Its log is odd", error_at=2)
    exited = blame_exit([victim, culprit], tmp_path)
    assert exited.cause == "rank1 failed: ValueError: Its log is odd."
    stalled = blame_stall([ProcessStatus("rank0", 0, True)], [], 5, tmp_path)
    for failure in (exited, stalled):
        assert str(failure).startswith(failure.cause)
        assert (str(tmp_path) in str(failure), str(tmp_path) in failure.cause) == (True, False)


def test_a_stopped_service_is_blamed_for_a_stall(tmp_path):
    statuses = [ProcessStatus("server0", 0, False, stopped=True), ProcessStatus("rank0", 0, True)]
    assert "timeout=8 seconds. server0 was stopped" in blame_stall(statuses, [], 8, tmp_path).cause
