"""Open MPI's mpirun as the launcher. torch's wheels have no MPI, so gloo carries the gradients."""

import shutil
import subprocess
import sys

import launched_script
import pytest
from launched_script import hashes_in, plain_hash
from script_jobs import script_job
from support import LOSSLESS, LOSSY, ROOT

from bench import records

pytestmark = pytest.mark.cluster
BRIEF = "steps=4 batch_size=4 dataset.test_samples=0"
# The real MPI is started where torch's process group would start it, and gloo does that group's work.
AS_IF_TORCH_HAD_MPI = """
import ctypes, sys
import torch.distributed as dist
from bench import cli
from bench.system import collectives as groups

def new_group(ranks, timeout, backend, **options):
    library, is_initialized = groups._mpi_library(), ctypes.c_int()
    library.MPI_Initialized(ctypes.byref(is_initialized))
    if backend == "mpi" and not is_initialized:
        library.MPI_Init(None, None)
    return of_torch(ranks, timeout, "gloo", **options)

of_torch, dist.new_group, dist.is_mpi_available = dist.new_group, new_group, lambda: True
groups._mpi_library = lambda: ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
sys.exit(cli.main(sys.argv[1:]))
"""


def mpirun(ranks, *arguments, cwd):
    assert shutil.which("mpirun"), "install Open MPI: apt install openmpi-bin"
    on_loopback = "--mca oob_tcp_if_include lo --mca btl self,tcp --mca btl_tcp_if_include lo --mca pml ob1"
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", *on_loopback.split(), "-n", str(ranks)]
    command += ["-x", f"PYTHONPATH={ROOT / 'tests/fixtures'}:{ROOT}"]
    return subprocess.run(
        [*command, sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, timeout=600
    )


def test_mpirun_runs_every_backend(train, tmp_path):
    backends = f"backend=serial,{','.join(LOSSLESS + LOSSY)}"
    result = mpirun(2, "-m", "bench", "--multirun", backends, *BRIEF.split(), "out=out", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    found = [records.read_record(folder) for folder in sorted(tmp_path.glob("out/00*"))]
    assert [record.verdict for record in found] == ["identical"] * 7 + ["approximate"] * 2
    assert (found[1].environment["launcher"], found[1].environment["ranks_per_node"]) == ("mpirun", [2])
    assert {record.weights_sha256 for record in found[:7]} == {train(BRIEF).record.weights_sha256}


def test_mpirun_passes_a_verdicts_status_on(tmp_path):
    result = mpirun(3, "-m", "bench", "fault=sum_not_mean", *BRIEF.split(), "out=out", cwd=tmp_path)
    assert (result.returncode, "3.000 times the mean" in result.stdout) == (3, True), result.stderr
    assert records.read_record(tmp_path / "out").status == "ok"


@pytest.mark.parametrize("backend", ["backend=allreduce", "backend=custom backend.hook=theirs:mean_hook"])
def test_ranks_that_have_started_mpi_finalise_it(tmp_path, backend):
    line = f"transport=mpi {backend} {BRIEF} out=out"
    result = mpirun(2, "-c", AS_IF_TORCH_HAD_MPI, *line.split(), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert records.read_record(tmp_path / "out").verdict == "identical"


def test_mpirun_runs_a_script_with_parallelize(tmp_path, monkeypatch):
    with script_job() as job:
        monkeypatch.setenv("TMPDIR", str(job.folder))
        result = mpirun(3, launched_script.__file__, tmp_path, "bucketed", "byteps", cwd=tmp_path)
        assert (result.returncode, job.leftovers()) == (0, []), result.stderr
    assert hashes_in(tmp_path) == [plain_hash([3])] * 6
