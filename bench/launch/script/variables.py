"""The environment variables of a launch's processes: the user's or their line's, with Lockstep's on top."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench.launch.script.launch import Role, Route, Script, Seating
from bench.probe.lines.messages import GPUS, NO_GPUS, WorkerStart
from bench.system.processes import LOOPBACK

SITE = Path(__file__).with_name("site")
# Lockstep's entries go before the user's in these, where in any other its value takes the place of theirs.
LISTS = ("PATH", "PYTHONPATH", "LD_PRELOAD", "LD_LIBRARY_PATH")
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "false",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "DVCLIVE_TEST": "1",
}
# Hugging Face's libraries then take what is in their cache, and fail at once for the rest.
_HUBS_OFFLINE = dict.fromkeys(["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "TRANSFORMERS_OFFLINE"], "1")
_OF_LAUNCHERS = ("SLURM_", "OMPI_", "PMI_", "PMIX_", "MV2_", "TORCHELASTIC_", "MASTER_", "PET_")
_OF_RANKS = ("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
# Accelerate's, for the two sides of its mesh of data-parallel ranks.
_REPLICAS, _SHARDS = "PARALLELISM_CONFIG_DP_REPLICATE_SIZE", "PARALLELISM_CONFIG_DP_SHARD_SIZE"


def inherited() -> dict[str, str]:
    """Return this process's variables, but for those of a job in which it runs itself."""
    return {"OMP_NUM_THREADS": "1", **_without_a_job(os.environ)}


def imposed(script: Script, role: Role, gpus: int, private: Path) -> dict[str, str]:
    """Return what Lockstep sets for all processes of a role. `private` is their temporary folder.

    Of each of the `LISTS`, it has only Lockstep's own entries.
    """
    variables = {
        "PYTHONPATH": str(SITE),
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(private),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "MLFLOW_TRACKING_URI": f"sqlite:///{private}/mlflow.db",
        **_TRACKERS_OFF,
        **(_HUBS_OFFLINE if script.is_contained else {}),
        **script.devices.variables(gpus, private),
        **role.variables,
    }
    for name in variables.keys() & LISTS:
        variables[name] = variables[name].removesuffix(os.pathsep + os.environ.get(name, ""))
    return variables


def combined(given: Mapping[str, str], ours: Mapping[str, str]) -> dict[str, str]:
    """Return the given variables, with what Lockstep imposes on top."""
    variables = {**given, **ours}
    for name in ours.keys() & given.keys() & set(LISTS):
        variables[name] = os.pathsep.join(filter(None, [ours[name], given[name]]))
    return variables


def without(given: Mapping[str, str], ours: Mapping[str, str]) -> dict[str, str]:
    """Undo `combined`, and keep whatever a line has changed since."""
    variables = {name: value for name, value in given.items() if ours.get(name) != value}
    for name in ours.keys() & variables.keys() & set(LISTS):
        entries = variables[name].split(os.pathsep)
        variables[name] = os.pathsep.join(e for e in entries if e not in ours[name].split(os.pathsep))
    return variables


def of_worker(
    starts: Sequence[WorkerStart], rank: int, ours: Mapping[str, str], port: int, route: Route
) -> dict[str, str]:
    """Return all the variables of one of a role's workers, with those that torchrun would give it."""
    start, count = starts[rank], len(starts)
    variables = combined(start.variables, ours)
    if start.variables.get(GPUS) in NO_GPUS:  # the line wants the CPU
        variables[GPUS] = ""
    if not start.is_rank:
        return _without_a_job(variables)
    variables |= {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port), "TORCHELASTIC_RUN_ID": "none"}
    variables |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], str(count))
    variables |= dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], str(rank))
    variables |= {"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1"}
    variables |= {"TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_MAX_RESTARTS": "0"}
    if "NODE_RANK" in variables:
        variables["NODE_RANK"] = "0"
    gpus = ours[GPUS].split(",")
    line_shows_one = len({start.variables.get(GPUS) for start in starts}) == count
    if (line_shows_one or route.shows_one_gpu) and len(gpus) == count > 1:
        variables |= {GPUS: gpus[rank], "LOCAL_RANK": "0"}
    if _SHARDS in variables and count != start.demand.ranks:
        is_sharded = variables[_SHARDS] != "1"
        variables |= {_SHARDS: str(count if is_sharded else 1), _REPLICAS: str(1 if is_sharded else count)}
    return variables


def of_seat(seating: Seating, rank: int) -> dict[str, str]:
    """Return what a seated rank gets on top of `of_worker`, which knows only its own node."""
    variables = dict.fromkeys(["RANK", "ROLE_RANK"], str(rank))
    variables |= dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE"], str(sum(seating.ranks_per_node)))
    variables |= dict.fromkeys(["GROUP_RANK", "NODE_RANK"], str(seating.node))
    variables["GROUP_WORLD_SIZE"] = str(len(seating.ranks_per_node))
    if seating.master:
        variables |= {"MASTER_ADDR": seating.master[0], "MASTER_PORT": str(seating.master[1])}
    return variables | dict(seating.variables(rank))


def _without_a_job(variables: Mapping[str, str]) -> dict[str, str]:
    return {k: v for k, v in variables.items() if not (k.startswith(_OF_LAUNCHERS) or k in _OF_RANKS)}
