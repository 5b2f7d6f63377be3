"""`python -m bench doctor` says what this machine can run, and gives the fix for what it cannot.

Each check is a function that returns what it found, or raises `BadInput` with the fix.
"""

import io
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stderr, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist

from bench import simulator
from bench.config.hydra_config import compose
from bench.config.schema import Config
from bench.errors import BadInput, RunFailure, plural
from bench.harness.workloads.datasets import is_missing, load_data
from bench.launch.emulation import try_emulation
from bench.launch.placement import place, this_machine
from bench.launch.prepare import free_shared_memory, prepare
from bench.launch.run import execute
from bench.parallel.building.builder import Library, LibraryBuild
from bench.parallel.building.toolchain import ninja_command
from bench.parallel.byteps.builder import Build
from bench.parallel.byteps.toolchain import find_cuda
from bench.parallel.horovod.builder import HorovodBuild
from bench.parallel.horovod.runtime import HorovodRuntime
from bench.parallel.registry import backend_for
from bench.simulator import building as simulator_building
from bench.system import environment
from bench.system.membership import Membership, card_of, cards, chosen_address, is_loopback, resolved
from bench.system.processes import in_child

PROBLEM = "PROBLEM"
_AMPLE_SHARED_MEMORY = 256e6
_LONGEST_WAIT = 60


class _Undecided(Exception):
    """A check neither passed nor failed: it was not tried, or the first run will see to it."""


@dataclass(frozen=True)
class Examined:
    """What one check found."""

    name: str
    state: str  # ok, lacking, PROBLEM, or - if it is undecided
    text: str


def examine(config: Config, membership: Membership | None, build: bool) -> Iterator[Examined]:
    """Make each check in turn. A lack is a problem only if a run with `config` would meet it.

    With `build`, it builds Horovod if that is the config's backend, and otherwise BytePS.
    """
    backend = backend_for(config)
    on_gpu = config.device == "cuda"
    needs_horovod = isinstance(backend.runtime, HorovodRuntime)
    needs_byteps = (build or bool(backend.runtime)) and not needs_horovod
    needs_cuda = on_gpu and (build or backend.sends_for_each_rank)
    chosen = HorovodBuild() if needs_horovod else Build(cuda=needs_cuda)
    must_compile = (needs_byteps or needs_horovod) and not chosen.folder.exists()
    has_problem = False

    def trial(check: Callable[[Config], str]) -> str:
        """Make a check that needs all before it to be in order."""
        if has_problem or build:
            raise _Undecided("not tried")
        return check(config)

    # Each check, and whether such a run needs it to pass.
    checks: dict[str, tuple[Callable[[], str], bool]] = {
        "torch": (_torch, True),
        # An image may be built for GPUs on a machine that has none.
        "GPUs": (lambda: _gpus(config), (on_gpu and not build) or config.transport in ("nccl", "mpi")),
        "training": (lambda: trial(_training), True),
        "compiler": (lambda: _compiler(chosen.library), must_compile),
        "BytePS": (lambda: _built(Build(), config, build and needs_byteps), needs_byteps),
        "BytePS, CUDA": (lambda: _byteps_for_cuda(config, build and needs_cuda), needs_cuda),
        "Horovod": (
            lambda: _built(HorovodBuild(), config, build and needs_horovod, " backend=horovod"),
            needs_horovod,
        ),
        "simulated GPUs": (_simulated_gpus, False),
        "shared memory": (_shared_memory, False),
        "namespaces": (_namespaces, config.launcher == "emulated"),
        "interface": (lambda: _interface(config, membership), bool(membership or config.interface)),
        "data": (lambda: _data(config), True),
        "settings": (lambda: trial(_settings), True),
    }
    for name, (check, is_needed) in checks.items():
        try:
            state, text = "ok", check()
        except _Undecided as pending:
            state, text = "-", str(pending)
        except (BadInput, RunFailure) as error:
            state, text = PROBLEM if is_needed else "lacking", str(error)
            has_problem |= is_needed
        yield Examined(name, state, text)


def _torch() -> str:
    def trial() -> None:
        import torchvision

        torchvision.models.resnet18()(torch.ones(2, 3, 32, 32)).sum().backward()

    facts = environment.machine()
    try:
        in_child(trial)
    except (RuntimeError, ImportError) as error:
        raise BadInput(f"It cannot train: {error}. Reinstall torch and torchvision together.") from error
    transports = [name for name in ("gloo", "nccl", "mpi") if dist.is_backend_available(name)]
    if "gloo" not in transports:
        raise BadInput("It was built without gloo, which every run needs. Install torch from PyPI.")
    return f"{facts['torch']} with {', '.join(transports)}; Python {facts['python']}; {facts['cores']} cores"


def _gpus(config: Config) -> str:
    machine = this_machine()
    if not machine.gpus and config.transport not in ("nccl", "mpi"):
        if torch.version.cuda is None:
            raise BadInput(
                "This torch is built for the CPU. For GPUs, install a CUDA build from pytorch.org."
            )
        raise BadInput(
            f"torch finds none, so runs use the CPU. If there is one, see that nvidia-smi shows a driver for "
            f"CUDA {torch.version.cuda}, and that CUDA_VISIBLE_DEVICES does not hide it."
        )
    placement = place(config, config.launcher, [machine] * config.world_size)
    if placement.notes and not placement.gpus:
        raise BadInput(" ".join(placement.notes))
    names = ", ".join(gpu.name for gpu in machine.gpus)
    device = f"{placement.device}, shared" if placement.shares_gpus else placement.device
    return f"{names}; {config.world_size} ranks would use {device} over {placement.transport}"


def _training(config: Config) -> str:
    """Make a real run, with a rank on each GPU that these settings could use, or else two on the CPU."""
    machine = this_machine()
    on_gpu = place(config, config.launcher, [machine] * config.world_size).gpus
    ranks = sum(not gpu.obstacle for gpu in machine.gpus) if on_gpu else 2
    transport = config.transport if config.transport in ("gloo", "nccl") else "auto"  # MPI needs its launcher
    line = f"backend=allreduce nodes=1 nproc_per_node={ranks} transport={transport} timeout={_LONGEST_WAIT}"
    spec = prepare(
        compose([*line.split(), f"device={'cuda' if on_gpu else 'cpu'}", "steps=2", "dataset.test_samples=0"])
    )
    what = f"{plural(ranks, f'{spec.placement.device.upper()} rank')} over {spec.placement.transport}"
    folder = Path(tempfile.mkdtemp(prefix="lockstep-doctor-"))
    with ExitStack() as cleanup, redirect_stderr(io.StringIO()):
        cleanup.callback(shutil.rmtree, folder)
        record = execute(spec, folder)
        if record.error:
            cleanup.pop_all()  # the error names a log in the folder
            raise BadInput(f"Two steps on {what} went wrong: {record.error}")
    if not record.agrees:
        why = record.finding.message if record.finding else f"{record.status}."
        raise BadInput(f"Two steps on {what} went wrong: {why} For the logs, run: python -m bench {line}")
    return f"{what} ran their kernels and all-reduced their gradients correctly"


def _compiler(library: Library) -> str:
    ninja_command(library.name)
    language = "C++20 with OpenMP" if library.needs_openmp else "C++20"
    return f"{' '.join(library.find_compiler())} compiles {language}, and Python's headers are there"


def _built(build: LibraryBuild, config: Config, now: bool, keys: str = "") -> str:
    """Say where a build is, after making it `now` if asked. With `keys`, `doctor --build` would make it."""
    if now:
        build.ensure(config.backend.archive)
    if build.folder.exists():
        return f"{build.release.version} is built, in {build.folder}"
    raise _Undecided(
        "not built yet: the first run that needs it fetches and builds it, and so does "
        f"python -m bench doctor --build{keys}"
    )


def _byteps_for_cuda(config: Config, now: bool) -> str:
    build = Build(cuda=True)
    if not build.folder.exists():
        find_cuda()
    return _built(build, config, now, " device=cuda")


def _simulated_gpus() -> str:
    """Build the simulator, which takes some seconds once, since only that shows whether it can be built."""
    folder = Path(simulator_building.prepare()[simulator.FOLDER_VARIABLE]).parent
    return f"check can run a script on them; they are built, in {folder}"


def _shared_memory() -> str:
    free = free_shared_memory()
    if free < _AMPLE_SHARED_MEMORY:
        raise BadInput(
            f"/dev/shm has only {free / 1e6:,.0f} MB free. That does for CPU runs, but loader_workers, "
            "NCCL and BytePS's CUDA build may need more. Use docker run --shm-size=1g, or have root run "
            "mount -o remount,size=1g /dev/shm."
        )
    return f"{free / 1e6:,.0f} MB free in /dev/shm"


def _namespaces() -> str:
    try_emulation()
    return "launcher=emulated can make hosts and shape their links"


def _interface(config: Config, membership: Membership | None) -> str:
    address = chosen_address(config.interface)
    if address:
        return f"a cluster would use {card_of(address)}, at {address}, as chosen"
    if membership and not membership.on_one_node:
        return _route_to(membership.lead_host)
    others = ", ".join(f"{name} ({ips[0]})" for name, ips in cards().items() if not is_loopback(ips[0]))
    return f"lo on this machine; on a cluster, the card with the route to rank 0: {others or 'none'}"


def _route_to(lead_host: str) -> str:
    found = resolved(lead_host)
    if not found:
        raise BadInput(f"Rank 0's host, {lead_host}, has no IPv4 address. Set MASTER_ADDR to it.")
    with socket.socket(type=socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.connect((found[0], 9))  # sends nothing: it only has the kernel choose a route
        address = probe.getsockname()[0]
        if is_loopback(address):
            return "this is rank 0's host, which uses the card on which the others reach it"
        return f"{card_of(address)}, at {address}, has the route to rank 0"
    raise BadInput(f"There is no route to rank 0 at {found[0]}. Set MASTER_ADDR to an address with one.")


def _data(config: Config) -> str:
    name = config.dataset.name
    torch.set_num_threads(1)
    if not config.data_dir and is_missing(name):
        raise _Undecided(f"{name} is not here yet: the first run downloads it, or give data_dir=FOLDER")
    data = load_data(config.dataset, config.data_dir)
    sizes = f"{len(data.train):,} training and {len(data.test):,} test samples"
    return f"{name}: {sizes}, sha256 {data.sha256[:12]}"


def _settings(config: Config) -> str:
    if not config.data_dir and is_missing(config.dataset.name):
        raise _Undecided("not tried without the data")
    spec = prepare(replace(config, dry_run=True, interface=None))
    return f"{spec.headline}: {spec.plan.total_steps} steps"
