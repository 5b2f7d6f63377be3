"""docker/compose.yaml on a real engine. The image must have been built: see docs/development.md."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ROOT

from bench import records

pytestmark = pytest.mark.cluster
COMPOSE = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
FILE = ["-f", ROOT / "docker/compose.yaml"]
READ_BY_COMPOSE = ("BACKEND", "NODES", "SERVERS", "ARGS")  # make exports the ARGS that are meant for pytest


@pytest.fixture
def runs(tmp_path):
    """A folder of a user who is neither root nor the image's."""
    (tmp_path / "runs").mkdir()
    if os.geteuid() == 0:
        os.chown(tmp_path / "runs", 4321, 4322)
    return tmp_path / "runs"


def up(runs, *flags, read=records.read_record, **variables):
    """Compose's own status, each container's, and the record."""
    inherited = {name: value for name, value in os.environ.items() if name not in READ_BY_COMPOSE}
    options = {
        "env": inherited | variables | {"RUNS": str(runs), "COMPOSE_PROJECT_NAME": f"test{os.getpid()}"}
    }
    try:
        status = subprocess.run(
            [*COMPOSE, *FILE, "up", "--pull=never", "--no-build", *flags], timeout=600, **options
        )
        listing = [*COMPOSE, *FILE, "ps", "--all", "--format={{.State}} {{.ExitCode}}"]
        containers = subprocess.check_output(listing, text=True, **options).splitlines()
    finally:
        subprocess.run([*COMPOSE, *FILE, "down"], **options)
    (folder,) = runs.iterdir()
    assert {(p.stat().st_uid, p.stat().st_gid) for p in runs.rglob("*")} == {
        (runs.stat().st_uid, runs.stat().st_gid)
    }
    return status.returncode, containers, read(folder)


def test_up_with_no_variables_trains_the_same_model_as_without_containers(runs, train):
    status, containers, record = up(runs)
    assert (status, containers) == (0, ["exited 0"] * 2)
    assert (record.verdict, record.environment["launcher"]) == ("identical", "compose")
    assert record.weights_sha256 == train().record.weights_sha256


def test_variables_choose_the_backend_the_workers_and_the_servers(runs, train):
    line = "steps=20 reduction=exact nproc_per_node=[2,1,1]"
    status, containers, record = up(runs, BACKEND="byteps", NODES="3", SERVERS="2", ARGS=line)
    assert (status, containers) == (0, ["exited 0"] * 5)
    assert (record.world_size, record.environment["server_hosts"]) == (4, [3, 4])
    assert record.weights_sha256 == train(f"backend=serial {line}").record.weights_sha256


@pytest.mark.parametrize("backend", ["zero", "fsdp", "deepspeed"])
def test_a_sharded_backend_trains_the_same_model_in_containers(runs, train, backend):
    status, _, record = up(runs, "--exit-code-from=worker", BACKEND=backend, ARGS="steps=6 optimizer=adamw")
    assert (status, record.verdict) == (0, "identical")
    assert record.weights_sha256 == train("steps=6 optimizer=adamw").record.weights_sha256


def test_the_exit_status_is_the_runs(runs):
    status, containers, _ = up(
        runs, "--exit-code-from=worker", BACKEND="byteps", ARGS="steps=4 fault=sum_not_mean"
    )
    assert (status, containers) == (3, ["exited 3"] * 2)


def test_network_measures_every_pair_of_containers(runs):
    _, containers, folder = up(runs, NODES="3", ARGS="network", read=Path)
    found = records.read_json(folder / records.NETWORK)
    assert (found["environment"]["launcher"], len(found["hosts"])) == ("compose", 3)
    assert containers == [f"exited {4 if found['outliers'] else 0}"] * 3
    assert sum(bool(rate) for row in found["links"]["bits_per_second"] for rate in row) == 6
    assert {row["wrong"] for row in found["collectives"]} == {0}
