"""Keeps the known launchers on this machine, and has them start as many workers as Lockstep wants.

Each launcher reads its own options and config, and works out its workers' variables and arguments. It is
patched only after that, where it would look for other hosts or start processes.
"""

import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from bench.config.launch_line import REMOTE, REPEATING, why_not_remote
from bench.probe.lines import messages
from bench.probe.lines.interception import Interceptor, own_module
from bench.probe.lines.messages import Demand
from bench.system.patching import Wrapper, around, once_imported

_ELASTIC = "torch.distributed.launcher.api"
_TORCHRUN, _ACCELERATE = "torch.distributed.run", "accelerate.commands.launch"
_DEEPSPEED = "deepspeed.launcher.runner"
_MAIN_MODULES = (_TORCHRUN, "torch.distributed.launch", _ACCELERATE, _DEEPSPEED)
_LIGHTNING = {
    **{f"{package}.connector": "_Connector" for package in ("lightning.fabric", "lightning_fabric")},
    **{
        f"{package}.trainer.connectors.accelerator_connector": "_AcceleratorConnector"
        for package in ("lightning.pytorch", "pytorch_lightning")
    },
}
_MOST_SLOTS = 256  # that DeepSpeed's --include may name on this host
_COUNT_OPTIONS = ("-np", "--np", "-n", "--n", "-c", "--num-proc")
_HOST_OPTIONS = ("-H", "-host", "--host", "--hosts")
_CLEARLY_A_COMMAND = re.compile(r"python[\d.]*|(ba)?sh|env")


def import_by_name() -> None:
    """Restart `python -m LAUNCHER` so that it imports the launcher. As `__main__` it could not be patched."""
    module = own_module()
    if module in _MAIN_MODULES:
        os.execv(sys.executable, [sys.executable, "-c", f"from {module} import main; main()", *sys.argv[1:]])


def report_any(mailbox: str) -> None:
    """In a process that Lockstep has started itself: say so if it calls a launcher, and go no further."""

    def report(*_: Any, **__: Any) -> NoReturn:
        messages.post_and_halt(mailbox, messages.LAUNCHES)

    for module, name in ((_ELASTIC, "launch_agent"), (_ACCELERATE, "simple_launcher"), (_DEEPSPEED, "main")):
        _patch(module, name, report)


def _patch(module: str, name: str, wrapper: Wrapper) -> None:
    once_imported(module, lambda imported: around(imported, name)(wrapper))


class LauncherAdapters:
    """The patches to the launchers, in one process of a line. Each waits until its launcher is imported."""

    def __init__(self, interceptor: Interceptor) -> None:
        self._interceptor = interceptor

    def install(self) -> None:
        program = Path(sys.argv[0]).name
        if program in REMOTE:
            self._interceptor.refuse(why_not_remote(program))
        if program in REPEATING:
            self._repeat(program, sys.argv[1:])
        _patch(_TORCHRUN, "determine_local_world_size", self._count_for_torchrun)
        _patch(_ELASTIC, "launch_agent", self._elastic)
        _patch(_ACCELERATE, "_validate_launch_command", self._accelerate)
        _patch(_ACCELERATE, "simple_launcher", self._accelerate_without_torchrun)
        for name in ("tpu_launcher", "tpu_pod_launcher", "sagemaker_launcher"):
            _patch(_ACCELERATE, name, self._accelerate_elsewhere)
        _patch(_DEEPSPEED, "parse_args", self._deepspeed)
        for module in _LIGHTNING:
            once_imported(module, self._watch_lightning)

    # torchrun, and with it torch.distributed.launch and whoever calls either.

    def _count_for_torchrun(self, original: Wrapper, wanted: str) -> int:
        return int(original(wanted)) if str(wanted).isdigit() else self._interceptor.spec.ranks

    def _elastic(self, _: Wrapper, config: Any, entrypoint: Any, args: list[Any], **__: Any) -> NoReturn:
        demand = Demand("torchrun", config.min_nodes * config.nproc_per_node, config.min_nodes)
        if getattr(entrypoint, "__name__", "") == "run_script_path":  # by --run-path
            entrypoint = sys.executable
        if callable(entrypoint):
            self._interceptor.refuse(
                "The line gives torch's elastic launcher a function, which cannot be started anew. Put the "
                "training in a script of its own, and give that after --."
            )
        substitute = import_module("torch.distributed.elastic.utils.api").macros.substitute

        def start_of(rank: int) -> tuple[list[str], dict[str, str]]:
            variables = {"ROLE_NAME": config.role}
            if getattr(config, "virtual_local_rank", False):
                variables[messages.GPUS] = str(rank)
            return [entrypoint, *map(str, substitute(args, str(rank)))], variables

        self._interceptor.hand_over(demand, start_of)

    # accelerate launch.

    def _accelerate(self, original: Wrapper, args: Any) -> Any:
        has_count = args.num_processes is not None
        validated = original(args)
        has_config = validated[1] is not None
        count = args.num_processes if has_count or has_config else None
        demand = Demand("accelerate launch", count, args.num_machines or 1)
        args.num_processes = self._interceptor.ranks_for(demand)
        args.num_machines, args.machine_rank, args.mpirun_hostfile = 1, 0, None
        return validated

    def _accelerate_without_torchrun(self, _: Wrapper, args: Any) -> NoReturn:
        """Without GPUs Accelerate leaves the ranks to MPI, and starts one process."""
        command, variables = sys.modules[_ACCELERATE].prepare_simple_launcher_cmd_env(args)
        demand = Demand("accelerate launch", args.num_processes)
        self._interceptor.hand_over(demand, lambda rank: (command, variables))

    def _accelerate_elsewhere(self, *_: Any) -> NoReturn:
        self._interceptor.refuse(
            "The line has Accelerate train on TPUs or on SageMaker, but all ranks have to run on this "
            "machine. Give it a config for several GPUs."
        )

    # deepspeed. Its workers are known by their variables, as they start.

    def _deepspeed(self, original: Wrapper, *arguments: Any, **named: Any) -> Any:
        args = original(*arguments, **named)
        runner: Any = sys.modules[_DEEPSPEED]
        args.num_gpus = self._interceptor.ranks_for(_demand_of_deepspeed(runner, args))
        args.hostfile = args.include = args.exclude = args.autotuning = ""
        args.num_nodes = -1
        args.force_multi = args.no_ssh = args.bind_cores_to_rank = False
        args.launcher = "pdsh"  # which, unlike the others, leaves the ranks' variables to DeepSpeed
        runner.subprocess = SimpleNamespace(Popen=_launch_in_this_process)
        return args

    # Lightning, which would start its program again for each further rank.

    def _watch_lightning(self, module: Any) -> None:
        @around(getattr(module, _LIGHTNING[module.__name__]), "__init__")
        def _(original: Wrapper, connector: Any, **settings: Any) -> None:
            devices = _count_for_lightning(settings["devices"], settings["accelerator"])
            nodes = settings["num_nodes"]
            if devices != 1 or nodes > 1:
                ranks = devices and devices * nodes
                self._interceptor.report_program(Demand("Lightning", ranks, nodes), is_rank=True)
            original(connector, **settings)

    # horovodrun, bpslaunch and mpirun, which only start one command several times.

    def _repeat(self, program: str, words: Sequence[str]) -> NoReturn:
        if program == "bpslaunch" and os.environ.get("DMLC_ROLE", "worker") != "worker":
            os._exit(0)  # the ranks get a scheduler and a server from Lockstep
        start = _start_of_command(words)
        if start is None:
            self._interceptor.refuse(f"The line gives {program} no command that exists here.")
        options = [part for word in words[:start] for part in _split_option(word)]
        pairs = list(pairwise(options))
        demand = _demand_of_bpslaunch() if program == "bpslaunch" else _demand_in(program, pairs)
        exported = dict(value.split("=", 1) for option, value in pairs if option == "-x" and "=" in value)
        ranks = self._interceptor.ranks_for(demand)

        def start_of(rank: int) -> tuple[Sequence[str], dict[str, str]]:
            place = {"RANK": rank, "LOCAL_RANK": rank, "SIZE": ranks, "LOCAL_SIZE": ranks}
            of_mpi = {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in place.items()}
            return words[start:], exported | (of_mpi if program.startswith("mpi") else {})

        self._interceptor.hand_over(demand, start_of)


def _demand_of_deepspeed(runner: Any, args: Any) -> Demand:
    pool = runner.fetch_hostfile(args.hostfile)
    if not (pool or args.num_gpus > 0 or ":" in args.include):
        return Demand("deepspeed", None)
    hosts = runner.parse_inclusion_exclusion(pool or {"localhost": _MOST_SLOTS}, args.include, args.exclude)
    slots = [args.num_gpus if args.num_gpus > 0 else len(gpus) for gpus in hosts.values()]
    if args.num_nodes > 0:
        slots = slots[: args.num_nodes]
    return Demand("deepspeed", sum(slots), len(slots))


def _launch_in_this_process(command: list[str], env: dict[str, str]) -> None:
    """Run the launcher's second half, for which it would take seconds to import DeepSpeed once more."""
    module = command.index("-m") + 1
    sys.argv = command[module:]
    os.environ.update(env)
    main: Callable[[], None] = import_module(command[module]).main
    main()
    sys.exit()


def _count_for_lightning(devices: Any, accelerator: Any) -> int | None:
    """Return the processes on a node that Lightning's `devices` stands for, or None for one on each GPU."""
    if str(devices) in ("auto", "-1"):
        return 1 if accelerator == "cpu" else None
    if isinstance(devices, str) and "," in devices:
        return len([gpu for gpu in devices.split(",") if gpu.strip()])
    return int(devices) if isinstance(devices, str | int) else len(devices)


def _demand_in(program: str, options: Sequence[tuple[str, str]]) -> Demand:
    counts = (int(value) for option, value in options if option in _COUNT_OPTIONS and value.isdigit())
    hosts = (len(value.split(",")) for option, value in options if option in _HOST_OPTIONS)
    return Demand(program, next(counts, None), next(hosts, 1))


def _demand_of_bpslaunch() -> Demand:
    hosts = int(os.environ.get("DMLC_NUM_WORKER", 1))
    gpus = os.environ.get("NVIDIA_VISIBLE_DEVICES", "all")
    if gpus in ("all", "void", ""):
        return Demand("bpslaunch", hosts if hosts > 1 else None, hosts)
    return Demand("bpslaunch", hosts * len(gpus.split(",")), hosts)


def _start_of_command(words: Sequence[str]) -> int | None:
    """Return where a launcher's options end. The value of an option may happen to be a program's name."""
    for index, (before, word) in enumerate(zip(["", *words], words, strict=False)):
        may_be_value = before.startswith("-") and "=" not in before and before != "--"
        is_clear = _CLEARLY_A_COMMAND.fullmatch(Path(word).name) or word.endswith((".py", ".sh"))
        if shutil.which(word) and (is_clear or not may_be_value):
            return index
    return None


def _split_option(word: str) -> list[str]:
    return word.split("=", 1) if word.startswith("-") else [word]
