"""Jobs that another launcher starts, across emulated hosts.

One test uses torchrun itself. The others set its variables on forked commands, which spares each the import.
"""

import errno
import gzip
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from multiprocessing import get_context

import psutil
import pytest
import timed_script
import torch.distributed.run
from support import (
    LOSSLESS,
    LOSSY,
    ROOT,
    exhaustive,
    has_steps,
    is_gone,
    mount_privately,
    named_children,
    start_command,
    suspend,
    until,
    verdict_under,
    when_rank_reaches,
)

from bench import records
from bench.config.links import Link
from bench.errors import as_typed
from bench.harness.workloads.workload import Workload
from bench.launch.emulation import emulated_network
from bench.system import environment
from bench.system.membership import detect

BRIEF = "steps=4 dataset.test_samples=0"


class Cluster:
    """Each host works in a folder of its own, as if they shared no file system."""

    def __init__(self, network, root):
        self.network, self.root, self.members = network, root, []
        self.out = self.folder(0) / "out"

    def folder(self, host):
        (self.root / f"host{host}").mkdir(exist_ok=True)
        return self.root / f"host{host}"

    def start(self, host, line, variables=(), before=lambda: None):
        def on_host():
            self.network.enter(host)
            os.environ.update(variables)
            before()

        with (self.root / f"printed{len(self.members)}").open("w") as printed:
            options = {"cwd": self.folder(host), "output": printed.fileno(), "before": on_host}
            self.members.append(start_command(*line.split(), **options))

    def rank(self, rank, line, world=2, host=None, before=lambda: None, **variables):
        host = rank if host is None else host
        torchruns = {"RANK": rank, "WORLD_SIZE": world, "GROUP_RANK": host, "MASTER_PORT": 29500}
        variables = {"MASTER_ADDR": "10.77.0.1"} | {name: str(v) for name, v in torchruns.items()} | variables
        self.start(host, f"out=out {line}", variables, before)

    def both(self, line, **options):
        for rank in (0, 1):
            self.rank(rank, line, **options)

    def statuses(self):
        until(lambda: all(member.exitcode is not None for member in self.members))
        assert not any("Traceback" in self.printed(member) for member in range(len(self.members)))
        return [member.exitcode for member in self.members]

    def printed(self, member=0):
        return (self.root / f"printed{member}").read_text()

    def family(self):
        alive = [member for member in self.members if member.is_alive()]
        return [child for m in alive for child in psutil.Process(m.pid).children(recursive=True)]


LINKS = [Link(f"node{n}", 10e9, 0) for n in range(3)]
# For a test that changes the network, or counts its traffic.
NEW_NETWORK = pytest.mark.parametrize("cluster", ["new"], indirect=True)


@pytest.fixture(scope="module")
def shared_network():
    with emulated_network(LINKS) as network:
        yield network


@pytest.fixture
def cluster(request, shared_network, tmp_path):
    with emulated_network(LINKS) if hasattr(request, "param") else nullcontext(shared_network) as network:
        cluster = Cluster(network, tmp_path)
        yield cluster
        family = cluster.family()
        for member in cluster.members:
            member.kill()
            member.join()
        until(lambda: all(map(is_gone, family)))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("program", "layout", "lossless", "lossy"),
    [
        (
            "--start-method=fork --run-path ../main.py",
            [2, 1],
            ["allreduce", "fsdp"],
            [],
        ),  # spares the imports
        ("-m bench", [4, 3], [*LOSSLESS, "horovod", "zero", "fsdp", "deepspeed"], LOSSY),
    ],
)
def test_torchrun_runs_a_sweep_of_backends_on_uneven_nodes(cluster, train, program, layout, lossless, lossy):
    line = f"-m backend=serial,{','.join(lossless + lossy)} {BRIEF} batch_size=4 out=out"
    (cluster.root / "main.py").write_text("import sys, bench.cli\nassert bench.cli.main(sys.argv[1:]) == 0")

    def torchrun(host, ranks):
        cluster.network.enter(host)
        os.chdir(cluster.folder(host))
        options = f"--nnodes=2 --node-rank={host} --nproc-per-node={ranks} --master-addr=10.77.0.1"
        torch.distributed.run.main(f"{options} {program} {line}".split())

    agents = [get_context("fork").Process(target=torchrun, args=node) for node in enumerate(layout)]
    try:
        for agent in agents:
            agent.start()
        for agent in agents:
            agent.join(600)
        assert [agent.exitcode for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    found = {folder: records.read_record(folder) for folder in sorted(cluster.out.glob("0*"))}
    verdicts = ["identical", *map(verdict_under, lossless)] + ["approximate"] * len(lossy)
    assert [record.verdict for record in found.values()] == verdicts
    world = sum(layout)
    for folder, record in list(found.items())[1:]:
        assert (record.environment["launcher"], record.environment["ranks_per_node"]) == ("torchrun", layout)
        assert record.origin == "local"  # the hosts are one machine
        assert f"rank {world - 1} of {world} joined" in (folder / f"logs/rank{world - 1}.log").read_text()
    alone = train(f"backend=allreduce nproc_per_node={as_typed(layout)} {BRIEF} batch_size=4")
    assert list(found.values())[1].weights_sha256 == alone.record.weights_sha256
    assert not list(cluster.folder(1).iterdir())


@pytest.mark.parametrize("backend", [exhaustive("ddp"), "byteps", exhaustive("horovod")])
@NEW_NETWORK
def test_neither_a_name_for_loopback_nor_a_bridge_as_first_card_misleads(cluster, train, backend):
    for host, address in enumerate(("127.0.1.1", "10.78.0.1")):
        bridge = ["link set eth0 down", "address flush eth0", "link set eth0 name docker0"]
        cluster.network.configure(
            host, "ip", [*bridge, "address add 172.17.0.1/16 dev docker0", "link set docker0 up"]
        )
        (hosts := cluster.root / f"hosts{host}").write_text(
            f"{address} boss\n127.0.1.1 {socket.gethostname()}\n"
        )
        options = {
            "MASTER_ADDR": "boss",
            "before": lambda hosts=hosts: mount_privately("--bind", hosts, "/etc/hosts"),
        }
        cluster.rank(host, f"backend={backend} {BRIEF}", **options)
    assert cluster.statuses() == [0, 0]
    record = records.read_record(cluster.out)
    assert record.environment["settings"]["GLOO_SOCKET_IFNAME"] == "eth1"
    assert record.weights_sha256 == train(BRIEF).record.weights_sha256


@pytest.mark.parametrize("backend", ["ddp", exhaustive("byteps"), exhaustive("horovod")])
@NEW_NETWORK
def test_interface_picks_the_card_that_carries_the_gradients(cluster, backend):
    cluster.both(f"backend={backend} model=payload model.mb=1 steps=4 interface=eth1")
    assert cluster.statuses() == [0, 0]
    assert max(sent for sent, _ in cluster.network.traffic()) < 100_000  # on eth0, where rank 0 was reached


@NEW_NETWORK
def test_one_command_makes_a_host_a_server_and_a_sweep_may_use_fewer_nodes(cluster):
    cluster.both("-m backend=byteps servers=1 nodes=1,2 model=payload model.mb=1 steps=4")
    until(lambda: "On each, run: " in cluster.printed())
    cluster.start(2, cluster.printed().partition("python -m bench ")[2].splitlines()[0])
    assert cluster.statuses() == [0, 0, 0]
    assert [records.read_record(folder).world_size for folder in sorted(cluster.out.glob("00*"))] == [1, 2]
    assert cluster.network.traffic()[2][1] > (4 + 8) * 1e6


@pytest.mark.quick
def test_every_member_exits_with_the_runs_status(cluster):
    cluster.both(f"{BRIEF} fault=sum_not_mean")
    assert cluster.statuses() == [3, 3]
    assert "different: at step 0" in cluster.printed(0)


@NEW_NETWORK
def test_a_job_on_one_node_listens_on_loopback_only(cluster):
    cluster.both("backend=byteps steps=100000", host=0, GROUP_WORLD_SIZE="1")
    until(lambda: has_steps(cluster.out, 1))
    with open(f"/proc/{cluster.members[0].pid}/net/tcp") as table:  # noqa: PTH123
        listening = {fields[1].partition(":")[0] for fields in map(str.split, table) if fields[3] == "0A"}
    assert listening == {"0100007F"}


@pytest.mark.parametrize(
    ("backend", "victim", "stop", "error"),
    [
        ("ddp", "rank1", signal.SIGKILL, "rank1 was killed by SIGKILL"),
        exhaustive("byteps", "server1", signal.SIGKILL, "server1 was killed by SIGKILL"),
        ("ddp", "launcher", signal.SIGKILL, "rank1 on node1 failed: its launcher died"),
        exhaustive("byteps", "launcher", signal.SIGKILL, "rank1 on node1 failed: its launcher died"),
        ("ddp", "launcher", signal.SIGTERM, None),
    ],
)
def test_a_death_on_another_host_is_named_by_rank_0(cluster, backend, victim, stop, error):
    line = f"backend={backend} steps=100000 checkpoint_every=3"
    cluster.both(line)
    until(lambda: has_steps(cluster.out, 5))
    family, launcher = cluster.family(), cluster.members[1].pid
    named_children(launcher).get(victim, psutil.Process(launcher)).send_signal(stop)
    assert cluster.statuses()[0] == 1
    until(lambda: all(map(is_gone, family)))
    record = records.read_record(cluster.out)
    assert record.error.startswith(error) if error else record.status == "interrupted"
    assert record.steps >= 5


def test_a_launchers_death_is_named_though_torchrun_interrupts_rank_0_for_it(cluster):
    cluster.both("steps=100000")
    until(lambda: has_steps(cluster.out, 1))
    lead = psutil.Process(cluster.members[0].pid)
    lead.suspend()  # so that it is interrupted before it can notice the death
    until(lambda: lead.status() == psutil.STATUS_STOPPED)
    family = psutil.Process(cluster.members[1].pid).children(recursive=True)
    cluster.members[1].kill()
    until(lambda: cluster.members[1].exitcode and all(map(is_gone, family)))
    lead.terminate()
    lead.resume()
    assert cluster.statuses()[0] == 1
    assert records.read_record(cluster.out).error.startswith("rank1 on node1 failed: its launcher died")


def test_a_run_resumes_with_its_checkpoint_on_rank_0s_host_alone(cluster, train):
    line = "backend=ddp_powersgd steps=9 optimizer.momentum=0.9 checkpoint_every=4"
    cut = train(line, inject=when_rank_reaches(1, 6, lambda: 1 / 0))
    cut.folder.rename(cluster.out)
    cluster.both("resume=out")
    assert cluster.statuses() == [0, 0]
    record = records.read_record(cluster.out)
    assert (record.resumed[0].step, record.weights_sha256) == (4, train(line).record.weights_sha256)


@pytest.mark.exhaustive
def test_an_exact_run_resumes_under_byteps_with_no_server_host(cluster, train):
    train(
        "reduction=exact steps=4 checkpoint_every=2", inject=when_rank_reaches(1, 3, lambda: 1 / 0)
    ).folder.rename(cluster.out)
    cluster.both("resume=out backend=byteps")
    assert cluster.statuses() == [0, 0]


def test_a_host_that_hangs_while_loading_its_data_is_named(cluster, monkeypatch):
    monkeypatch.setattr("bench.launch.cluster.lead.LEAST_WAIT_FOR_DATA", 0)
    cluster.rank(0, f"{BRIEF} timeout=4")
    cluster.rank(
        1, f"{BRIEF} timeout=4", before=lambda: setattr(Workload, "of", lambda *_, **__: signal.pause())
    )
    until(lambda: cluster.members[0].exitcode is not None)
    assert (cluster.members[0].exitcode, "has not loaded its data" in cluster.printed()) == (1, True)


def test_an_error_on_another_host_reaches_rank_0_with_its_traceback(cluster):
    def break_the_loss():
        Workload.loss = lambda *_: {}["no such layer"]

    cluster.rank(0, BRIEF)
    cluster.rank(1, BRIEF, before=break_the_loss)
    assert cluster.statuses() == [1, 1]
    assert "rank1 failed: KeyError: 'no such layer'" in cluster.printed(0)
    assert "Traceback" in (cluster.out / "logs/rank1.log").read_text()


def test_the_end_of_a_long_log_reaches_rank_0(cluster):
    def print_without_end():
        Workload.loss = lambda *_: print("a line\n" * 2**20) or {}["the last words"]

    cluster.rank(0, BRIEF)
    cluster.rank(1, BRIEF, before=print_without_end)
    assert cluster.statuses() == [1, 1]
    assert (cluster.out / "logs/rank1.log").read_text().endswith("KeyError: 'the last words'\n")


def test_the_others_end_when_rank_0s_launcher_dies(cluster):
    cluster.both("backend=byteps steps=100000")
    until(lambda: has_steps(cluster.out, 1))
    family = cluster.family()
    cluster.members[0].kill()
    assert cluster.statuses()[1] == 1
    assert "Rank 0's launcher died" in cluster.printed(1)
    until(lambda: all(map(is_gone, family)))


@pytest.mark.exhaustive
@NEW_NETWORK
def test_both_sides_outlast_a_suspension_and_end_when_their_link_goes_down(cluster):
    cluster.both("backend=byteps steps=100000 timeout=8")
    until(lambda: has_steps(cluster.out, 1))
    suspend(cluster.members, 8.5, cluster.out)
    assert all(member.is_alive() for member in cluster.members), cluster.printed()
    cluster.network.configure(1, "ip", ["link set eth0 down"])
    assert cluster.statuses() == [1, 1]
    assert records.read_record(cluster.out).error.startswith("rank1 on node1 failed: its launcher")
    assert all("its link is down" in cluster.printed(member) for member in (0, 1))


@pytest.mark.parametrize(
    ("rank", "expected"), [(0, "rank 1 did not join within timeout=1"), (1, "Rank 0 was not reached")]
)
def test_a_node_that_never_joins_is_named(cluster, rank, expected):
    cluster.rank(rank, "timeout=1")
    assert cluster.statuses() == [1]
    assert expected in cluster.printed()


def another_torch():
    environment.machine()["torch"] = "1.0"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("lr=0.1", "lr=0.2", "has lr=0.2, and rank 0 has lr=0.1"),
        exhaustive("backend=ddp", "backend=byteps", "has backend=byteps, and rank 0 has backend=ddp"),
        ("-m seed=1,2", "-m seed=1,3", "another sweep"),
        ("backend=byteps", "backend=byteps torch", "has torch 1.0, and rank 0 has"),
        ("dataset=mnist data_dir=../good", "dataset=mnist data_dir=../bad", "has other data than rank 0"),
        ("dataset=mnist data_dir=../good", "dataset=mnist data_dir=../none", "On rank1 on node1"),
        ("interface=eth1", "interface=ib0", "interface=ib0 is not available"),
        ("interface=lo", "interface=lo", "Name the card that joins the hosts"),
        ("nodes=3", "nodes=3", "more than torchrun started"),
        ("launcher=emulated link=1gbit", "launcher=emulated link=1gbit", "launcher=local link=null"),
    ],
)
def test_a_node_that_does_not_fit_is_bad_input_everywhere(cluster, first, second, expected):
    for name in ("good", "bad"):
        labels = (
            shutil.copytree(ROOT / "bench/harness/workloads/mnist_sample", cluster.root / name)
            / "train-labels-idx1-ubyte.gz"
        )
    labels.write_bytes(gzip.compress(gzip.decompress(labels.read_bytes())[:-2] + bytes([9, 9])))
    cluster.rank(0, first)
    cluster.rank(
        1, second.removesuffix(" torch"), before=another_torch if second.endswith("torch") else lambda: None
    )
    assert cluster.statuses() == [2, 2]
    assert all(expected in cluster.printed(member) for member in (0, 1))
    assert not cluster.out.exists()


@contextmanager
def taken(cluster, port):
    """On host 0, by something that talks but is not Lockstep."""
    script = f"import socket; s = socket.create_server(('', {port})); print(flush=True)\n"
    script += "while 1: s.accept()[0].send(b'220 hi\\n')"
    options = {"preexec_fn": lambda: cluster.network.enter(0), "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", script], **options) as stranger:
        try:
            stranger.stdout.readline()
            yield
        finally:
            stranger.kill()


def test_a_port_that_is_taken_is_passed_over_unless_it_was_chosen(cluster):
    port = detect({"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": "29500", "MASTER_ADDR": "x"}).ports[0]
    with taken(cluster, port):
        cluster.both(BRIEF, LOCKSTEP_LEAD=f"10.77.0.1:{port}")
        assert cluster.statuses() == [2, 2]
        assert all("with a port that is free" in cluster.printed(member) for member in (0, 1))
        cluster.both(f"{BRIEF} backend=byteps")
        assert cluster.statuses()[2:] == [0, 0]


@pytest.mark.exhaustive
@NEW_NETWORK
def test_network_names_the_host_under_another_launcher(cluster):
    for host in range(3):
        cluster.network.shape(host, 40e6)
    cluster.network.shape(2, 10e6, ["send"])
    for rank in range(3):
        variables = {"RANK": rank, "WORLD_SIZE": 3, "GROUP_RANK": rank, "MASTER_PORT": 29500}
        variables = {"MASTER_ADDR": "10.77.0.1"} | {name: str(value) for name, value in variables.items()}
        cluster.start(rank, "network out=out", variables)
    assert cluster.statuses() == [4] * 3
    (outlier,) = records.read_json(cluster.out / records.NETWORK)["outliers"]
    assert (outlier["host"], outlier["what"], outlier["direction"]) == (2, "link", "send")


@pytest.mark.parametrize(("backend", "layout"), [("byteps", [1, 1]), exhaustive("bucketed", [2, 1])])
def test_a_script_runs_on_hosts_that_share_no_files_and_reaches_no_other(cluster, backend, layout):
    hosts = [host for host, ranks in enumerate(layout) for _ in range(ranks)]
    for rank, host in enumerate(hosts):
        shutil.copy(timed_script.__file__, cluster.folder(host) / "train.py")
        cluster.rank(rank, f"backend={backend} steps=5 -- train.py uploads", len(hosts), host)
    assert cluster.statuses() == [0] * len(hosts)
    record = records.read_record(cluster.out)
    assert record.verdict == "consistent"
    assert not list(cluster.root.glob("host*/checkpoint"))
    assert f"connected with {errno.ENETUNREACH}" in (cluster.out / "logs/rank1.log").read_text()
    if layout == [1, 1]:
        assert record.weights_sha256 == timed_script.as_one_process(2, 5)[0]
