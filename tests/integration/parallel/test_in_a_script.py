"""`bench.parallelize` in a script that no launcher of ours has started: how it joins, fails and ends."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import launched_script
import psutil
import pytest
import torch
import torch.distributed as dist
from launched_script import STEPS, hash_of, hashes_in, plain_hash, train
from script_jobs import FORK, free_port, script_job
from support import exhaustive, first_of, until

from bench.config.links import Link
from bench.errors import BadInput
from bench.launch.emulation import emulated_network
from bench.parallel.byteps import builder
from bench.parallel.byteps.runtime import Runtime
from bench.parallel.job import join
from bench.system.membership import detect

BACKENDS = ("bucketed", "byteps")


@pytest.fixture(scope="module", autouse=True)
def ready():
    builder.ensure_built()
    plain_hash([1])  # so that the forks find all of torch's lazy imports done


@pytest.fixture
def job():
    with script_job() as job:
        yield job


def hosts(count, bits_per_second=10e9):
    return emulated_network([Link(f"node{n}", bits_per_second, 0) for n in range(count)])


def both_hashes(_=None):
    return {hash_of(train(backend)) for backend in BACKENDS}


def with_own_group(rank, ranks, folder, seconds=120):
    """Make the default group as a script under `mp.spawn` might."""
    timeout = timedelta(seconds=seconds)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, ranks, rank)


def listening():
    """Return the addresses on which this rank and its descendants listen."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize("layout", first_of([[2], [3], [2, 1]]), ids=str)
def test_torchrun_gives_the_plain_loops_weights_in_silence_and_leaves_nothing(job, tmp_path, layout):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--no-python"]
    torchrun += [f"--master-port={free_port()}", f"--nnodes={len(layout)}"]
    script = [*launched_script.COMMAND, tmp_path, *BACKENDS]
    agents = [
        subprocess.Popen(
            [*torchrun, f"--node-rank={node}", f"--nproc-per-node={ranks}", *script],
            env=os.environ | {"TMPDIR": str(job.folder), "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for node, ranks in enumerate(layout)
    ]
    printed = "".join(agent.communicate(timeout=300)[0] for agent in agents)
    assert (printed, [agent.returncode for agent in agents]) == ("", [0] * len(layout))
    assert hashes_in(tmp_path) == [plain_hash(layout)] * 2 * sum(layout)
    assert not job.leftovers()


def test_without_a_launcher_it_is_one_rank_on_loopback(job):
    job.start(lambda: (both_hashes(), listening()), {})
    assert job.answer(0) == ({plain_hash([1])}, {"127.0.0.1"})
    assert (job.statuses(), job.leftovers()) == ([0], [])


@pytest.mark.parametrize("colocate", first_of([True, False]))
def test_hosts_whose_names_give_loopback_meet_on_the_card_that_reached_rank_0(job, colocate):
    together = FORK.Barrier(4)

    def body(rank):
        hashes = {hash_of(train("bucketed")), hash_of(train("byteps", colocate=colocate))}
        options = join(torch.device("cpu")).options
        roles = sorted(role for role, _ in job.processes())
        ours = listening() - {"::", "0.0.0.0"} if rank == 0 else listening()  # rank 0 has torch's store
        services = {c.laddr.ip for _, p in job.processes() for c in p.net_connections() if not c.raddr}
        together.wait(120)
        return hashes, options.ranks_per_node, options.has_network, roles.count("server"), ours | services

    with hosts(2) as network:
        job.start_all(body, [2, 2], network)
        for rank in range(4):
            address = f"10.77.0.{1 + rank // 2}"
            assert job.answer(rank) == ({plain_hash([2, 2])}, (2, 2), True, 1 + colocate, {address})
        assert (job.statuses(), job.leftovers()) == ([0] * 4, [])


def test_hosts_that_met_in_a_file_find_their_cards_too(job, tmp_path):
    def body(rank):
        network.enter(rank)
        # A group over NCCL would need no such help, and leave gloo without it.
        os.environ["GLOO_SOCKET_IFNAME"] = "eth1"
        with_own_group(rank, 2, tmp_path)
        del os.environ["GLOO_SOCKET_IFNAME"]
        return both_hashes()

    with hosts(2) as network:
        for rank in range(2):
            job.start(lambda rank=rank: body(rank), {})
        assert [job.answer(rank) for rank in range(2)] == [{plain_hash([1, 1])}] * 2


def test_it_takes_the_scripts_own_group_and_then_its_next(job, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("store") for _ in range(2)]

    def body(rank):
        seen = []
        for folder, seconds in zip(folders, (100, 200), strict=True):
            with_own_group(rank, 3, folder, seconds)
            seen.append((both_hashes(), join(torch.device("cpu")).options.timeout.total_seconds()))
            dist.destroy_process_group()
        with pytest.raises(BadInput, match="only one BytePS job"):
            train("byteps")  # as a job of one rank
        return seen

    for rank in range(3):
        job.start(lambda rank=rank: body(rank), {})
    expected = {plain_hash([3])}
    assert [job.answer(rank) for rank in range(3)] == [[(expected, 100), (expected, 200)]] * 3
    assert (job.statuses(), job.leftovers()) == ([0] * 3, [])


def test_two_jobs_of_mpirun_whose_ids_give_one_port_keep_apart(job):
    def variables(name, rank, ranks):
        sizes = dict.fromkeys(["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"], str(ranks))
        return sizes | {"OMPI_COMM_WORLD_RANK": str(rank), "PMIX_NAMESPACE": name}

    first, *others = (f"{os.getpid()}-{number}" for number in range(200_000))
    ports = detect(variables(first, 0, 2)).ports
    second = next(name for name in others if detect(variables(name, 0, 2)).ports == ports)
    job.start(both_hashes, variables(first, 0, 2))
    # The first job's rank 0 holds the port for as long as the second job runs.
    until(lambda: any(c.laddr.port in ports for c in psutil.Process(job.ranks[0].pid).net_connections()))
    for rank in range(3):
        job.start(both_hashes, variables(second, rank, 3))
    assert [job.answer(n) for n in (1, 2, 3)] == [{plain_hash([3])}] * 3
    job.start(both_hashes, variables(first, 1, 2))
    assert [job.answer(n) for n in (0, 4)] == [{plain_hash([2])}] * 2


@pytest.mark.exhaustive
def test_a_build_may_outlast_the_timeout_and_its_failure_is_every_ranks(job, tmp_path, monkeypatch):
    def prepare(_):
        if dist.get_rank() == 1:
            time.sleep(3)
            raise BadInput("There is no compiler.")

    def body(rank):
        join(torch.device("cpu")).group.set_timeout(timedelta(seconds=2))
        train("byteps")

    monkeypatch.setattr(Runtime, "prepare", prepare)
    job.start_all(body, [1, 2])
    assert {job.answer(rank) for rank in range(3)} == {f"On {socket.gethostname()}: There is no compiler."}
    assert (job.statuses(), job.leftovers()) == ([1] * 3, [])


def raise_error():
    raise ValueError("the script's own")


ENDINGS = {
    "SIGKILL": lambda: signal.raise_signal(signal.SIGKILL),
    "sys.exit": lambda: sys.exit(3),
    "an exception": raise_error,
    "os._exit": lambda: os._exit(0),
    "SIGTERM": lambda: signal.raise_signal(signal.SIGTERM),
}


@pytest.mark.parametrize(
    ("backend", "lost", "ending"),
    [
        ("bucketed", 1, "SIGKILL"),
        ("byteps", 1, "SIGKILL"),
        ("byteps", 0, "sys.exit"),
        *(exhaustive(backend, 2, ending) for backend in BACKENDS for ending in ENDINGS),
        exhaustive("byteps", 0, "SIGKILL"),
    ],
)
def test_a_lost_rank_is_an_error_on_the_others(job, backend, lost, ending):
    def body(rank):
        return hash_of(train(backend, lambda step: (rank, step) == (lost, 2) and ENDINGS[ending]()))

    job.start_all(body, [2, 1])
    statuses = job.statuses()
    for rank in {0, 1, 2} - {lost}:
        assert statuses[rank] == 1
        if backend == "byteps":
            assert f"rank {lost} ({socket.gethostname()}) has ended or died" in job.answer(rank)
    job.wait_until_nothing_is_left()


@pytest.mark.parametrize(
    ("role", "reason"),
    first_of(
        [
            ("server", "BytePS's server[01] on .* was killed by signal 9"),
            ("scheduler", "BytePS's scheduler on .* was killed by signal 9"),
            ("lockstep-keeper", "the process that keeps BytePS's servers on .* died"),
        ]
    ),
)
def test_a_lost_service_is_named_on_every_rank(job, role, reason):
    def body(rank):
        def kill(step):
            if (rank, step) == (1, 2):
                victim = dict(job.processes())[role]
                victim.kill()
                until(lambda: not job.processes())

        with pytest.raises(Exception, match=reason):
            hash_of(train("byteps", kill))

    job.start_all(body, [1, 2])
    assert job.statuses() == [0] * 3
    until(lambda: not job.processes())


@pytest.mark.exhaustive
def test_a_host_whose_link_goes_down_is_given_up_long_before_the_timeout(job):
    def body(rank):
        def unplug(step):
            if (rank, step) == (1, 2):
                network.configure(1, "ip", ["link set dev eth0 down"])

        return hash_of(train("byteps", unplug, cross_barrier=False))

    with hosts(2) as network:
        job.start_all(body, [1, 1], network)
        assert all("cannot be reached" in job.answer(rank) for rank in range(2))
        assert job.statuses() == [1, 1]
        job.wait_until_nothing_is_left()


def test_nothing_is_left_when_all_ranks_are_killed_with_their_process_groups(job):
    together = FORK.Barrier(2)

    def body(rank):
        os.setsid()  # as under torchrun
        train("byteps")
        together.wait(120)
        os.killpg(0, signal.SIGKILL)

    job.start_all(body, [1, 1])
    assert job.statuses() == [-signal.SIGKILL] * 2
    job.wait_until_nothing_is_left()


LOSING_A_RANK = """
import os, signal, sys
from launched_script import hash_of, train

def die(step):
    if step == 2 and os.environ["RANK"] == "2":
        signal.raise_signal(signal.SIGKILL)

hash_of(train(sys.argv[1], die, cross_barrier=True))
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_survivors_get_through_pythons_own_exit(job, backend):
    """A fork skips that exit, in which threads and C++ destructors could hang or abort."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "3"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", LOSING_A_RANK, backend],
            cwd=Path(launched_script.__file__).parent,
            env=os.environ | shared | {"RANK": rank, "GROUP_RANK": node, "TMPDIR": str(job.folder)},
        )
        for rank, node in zip("012", "001", strict=True)
    ]
    assert [rank.wait(300) for rank in ranks] == [1, 1, -signal.SIGKILL]
    job.wait_until_nothing_is_left()


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_frozen_rank_meets_the_scripts_timeout(job, tmp_path, backend):
    def body(rank):
        with_own_group(rank, 2, tmp_path, seconds=5)
        return hash_of(
            train(backend, lambda step: rank and step == 2 and signal.raise_signal(signal.SIGSTOP))
        )

    for rank in range(2):
        job.start(lambda rank=rank: body(rank), {"GROUP_RANK": rank})
    job.ranks[0].join(120)
    assert job.ranks[0].exitcode == 1
    job.wait_until_nothing_is_left()


@pytest.mark.parametrize(
    "ending", [lambda: None, exhaustive(ENDINGS["os._exit"])], ids=["return", "os._exit"]
)
def test_the_server_serves_a_slow_rank_after_its_own_has_finished(job, ending):
    def body(rank):
        def slow_down(step):
            if (rank, step) == (0, STEPS - 1):
                network.shape(1, 1e6)  # the last sum then reaches rank 1 about a second after rank 0

        weights = hash_of(train("byteps", slow_down, colocate=False))
        return weights if rank else ending()

    with hosts(2) as network:
        job.start_all(body, [1, 1], network)
        assert job.answer(1) == plain_hash([1, 1])
        assert job.statuses() == [0, 0]
        job.wait_until_nothing_is_left()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_rank_that_has_finished_does_its_part_and_does_not_wait_for_the_others_scripts(job, backend):
    may_end = FORK.Event()

    def body(rank):
        model = train(backend, cross_barrier=True)
        return hash_of(model) if rank and may_end.wait(120) else None

    job.start_all(body, [1, 1])
    job.ranks[0].join(120)
    assert job.ranks[0].exitcode == 0
    may_end.set()
    assert (job.answer(1), job.statuses(), job.leftovers()) == (plain_hash([1, 1]), [0, 0], [])


def test_forks_threads_and_a_signal_that_the_script_catches_leave_the_services_alone(job):
    def disturb(step):
        assert len(list(torch.utils.data.DataLoader(range(2), num_workers=1))) == 2
        for _, process in job.processes():  # as Slurm signals all of a job
            process.send_signal(signal.SIGTERM)

    def body(rank):
        with ThreadPoolExecutor(1) as thread:  # which ends before the services are needed again
            thread.submit(train, "byteps").result()
        return hash_of(train("byteps", disturb))

    job.start_all(body, [1, 1])
    assert [job.answer(rank) for rank in range(2)] == [plain_hash([1, 1])] * 2
    assert (job.statuses(), job.leftovers()) == ([0, 0], [])
