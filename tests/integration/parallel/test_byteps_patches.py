"""Each of BytePS's own faults, on the real library. `make test-patches` shows each without its patch."""

import time
from pathlib import Path

import psutil
import pytest
import torch
from summing import plain_mean, tensor_of
from support import first_of, on_every_rank

from bench.errors import RunFailure
from bench.parallel.byteps.builder import Build, ensure_built
from bench.parallel.byteps.source import PATCHES
from bench.parallel.byteps.transport import connect, session
from bench.parallel.engine import EngineConfig


def summed(link, tensor, name="t"):
    link.start_sum(tensor, name).wait()
    return tensor


def finishes_many_tensors(spec, rank):
    with session() as link:
        for _ in range(20):
            handles = [link.bps.byteps_push_pull(torch.ones(100), False, f"t{n}") for n in range(20)]
            totals = [link.bps.synchronize(handle).sum().item() for handle in handles]
    return totals == [200] * 20


def keeps_workers_apart(spec, rank):
    with session() as link:
        sums = [summed(link, torch.full((50_000,), 10.0**rank)).unique().tolist() for _ in range(50)]
        shared = "/dev/shm/BytePS" in Path("/proc/self/maps").read_text()
    return sums == [[11]] * 50 and not shared


def sums_back_to_back(spec, rank):
    """A fast worker's next push must not reach a slow worker's pull. Few rounds in thousands show it."""
    wrong = 0
    with session() as link:
        for turn in range(4000):
            total = summed(link, torch.full((43_750,), float(3 * turn + rank)))
            wrong += total.min() != 9 * turn + 3 or total.max() != 9 * turn + 3
    return not wrong


def sums_on_uneven_links(spec, rank):
    """While the sum crawls to the slow worker, the fast one pushes again."""
    with session() as link:
        sums = [
            summed(link, torch.full((2_000_000,), 3.0 * turn + rank)).unique().tolist() for turn in range(2)
        ]
    return sums == [[1], [7]]


def whole_job():
    """This worker, the scheduler and the server."""
    worker = psutil.Process()
    services = [p for p in worker.parent().children() if "import byteps.server" in p.cmdline()]
    assert len(services) == 2
    return [worker, *services]


def sleeps_when_idle(spec, rank):
    """Counts wake-ups and looks at thread states, which a busy machine does not change."""

    def threads():
        return [psutil.Process(thread.id) for process in whole_job() for thread in process.threads()]

    with session() as link:
        summed(link, torch.ones(10))
        watched = threads()
        before = sum(thread.num_ctx_switches().voluntary for thread in watched)
        always_running, started = set(watched), time.monotonic()
        for _ in range(10):
            time.sleep(0.1)
            always_running &= {thread for thread in watched if thread.status() == psutil.STATUS_RUNNING}
        wake_ups = sum(thread.num_ctx_switches().voluntary for thread in watched) - before
        rate = wake_ups / (time.monotonic() - started)
    return rate < 500 and len(always_running) <= 1  # the one that is looking


def leaves_its_input_alone(spec, rank):
    with session() as link:
        given = torch.full((1000,), 1.0 + rank)
        mean = link.bps.push_pull(given, name="t")
    return mean.unique().tolist() == [1.5] and given.unique().tolist() == [1 + rank]


def frees_messages(spec, rank):
    def exchange(rounds):
        for _ in range(rounds):
            for pending in [link.start_sum(torch.ones(1), f"t{n}") for n in range(50)]:
                pending.wait()
        return [process.memory_info().rss for process in whole_job()]

    with session() as link:
        settled, later = exchange(100), exchange(400)
    # Unpatched, these 40,000 messages leave about 10 MB behind.
    return max(b - a for a, b in zip(settled, later, strict=True)) < 2**21


def mean_of_three(rank, dtype):
    """Return whether three nodes get the plain mean, when the last pushes first."""
    options = EngineConfig(range(rank, rank + 1), (1, 1, 1), ordered=True, server_hosts=(3,))
    transport, _ = connect(torch.nn.Module(), options)
    tensor = tensor_of(rank, 1000, dtype)
    time.sleep(0.2 * (2 - rank))
    transport.start_sum(tensor, "t", 3).wait()
    transport.close()
    return torch.equal(tensor, plain_mean([[0], [1], [2]], 1000, dtype))


def adds_in_rank_order(spec, rank):
    return mean_of_three(rank, torch.float32)


def adds_bfloat16(spec, rank):
    return mean_of_three(rank, torch.bfloat16)


WRAPPER = "backend=byteps_optimizer"
CASES = [
    ("01-release-gil", f"{WRAPPER} nodes=2", finishes_many_tensors),
    ("02-private-buffers", f"{WRAPPER} nodes=2", keeps_workers_apart),
    ("04-sleep-when-idle", f"{WRAPPER} nodes=1", sleeps_when_idle),
    ("05-out-of-place", f"{WRAPPER} nodes=2", leaves_its_input_alone),
    ("06-free-messages", f"{WRAPPER} nodes=1", frees_messages),
    ("03-snapshot-sums", f"{WRAPPER} nodes=3", sums_back_to_back),
    (
        "03-snapshot-sums",
        f"{WRAPPER} nodes=2 launcher=emulated link=[50mbit,1gbit,1gbit]",
        sums_on_uneven_links,
    ),
    ("10-rank-order", "backend=byteps nodes=3", adds_in_rank_order),
    ("11-bfloat16", "backend=byteps nodes=3", adds_bfloat16),
]


@pytest.mark.parametrize(("patch", "line", "body"), first_of(CASES, 4))
def test_patched_byteps_is_free_of_the_fault(patch, line, body, tmp_path):
    assert set(on_every_rank(line, body, tmp_path)) == {True}


@pytest.mark.unpatched
@pytest.mark.parametrize(("patch", "line", "body"), CASES)
def test_the_fault_shows_without_its_patch(patch, line, body, tmp_path):
    build = ensure_built(build=Build(patches=tuple(other for other in PATCHES if other.stem != patch)))
    if patch == "01-release-gil":
        with pytest.raises(RunFailure, match="No rank made progress"):
            on_every_rank(line, body, tmp_path, build, timeout=20)
    elif patch == "11-bfloat16":
        with pytest.raises(RunFailure, match="server0"):
            on_every_rank(line, body, tmp_path, build)
    else:
        assert not all(on_every_rank(line, body, tmp_path, build))


def test_the_record_lists_the_patches(train):
    byteps = train("backend=byteps steps=1").record.environment["byteps"]
    assert byteps["version"] == "0.2.5.post15"
    assert {patch for patch, _, _ in CASES} < set(byteps["patches"])
