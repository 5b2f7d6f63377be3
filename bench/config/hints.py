"""What Lockstep calls the things that other tools' users ask for, which no likeness of letters would find."""

from collections.abc import Iterable, Sequence

from bench.errors import BadInput, near, not_one_of

_KEYS = {
    **dict.fromkeys(("world_size", "rank", "ranks", "nnodes", "num_nodes"), "nodes"),
    **dict.fromkeys(("amp", "precision", "mixed_precision"), "autocast"),
    **dict.fromkeys(("bandwidth", "rate"), "link"),
    **dict.fromkeys(("delay", "latency"), "link_delay"),
    "dataset.size": "dataset.samples",
    "model.size": "model.mb",
    "learning_rate": "lr",
    "num_workers": "loader_workers",
    "output": "out",
    "speed": "paced_speed",
    **dict.fromkeys(("schedule", "lr_schedule", "lr_scheduler"), "decay"),
    "zero_stage": "backend.stage",
}
_SETTINGS = {
    **{f"dtype={name}": "autocast=bfloat16" for name in ("bfloat16", "bf16")},
    **{f"dtype={name}": "autocast=float16" for name in ("float16", "fp16", "half")},
    **{f"backend=zero{stage}": f"backend=deepspeed backend.stage={stage}" for stage in (1, 2, 3)},
    **{f"backend={name}": f"transport={name}" for name in ("gloo", "nccl", "mpi")},
    "autocast=fp16": "autocast=float16",
    "autocast=bf16": "autocast=bfloat16",
    "backend.compression=bfloat16": "backend.compression=bf16",
    "backend.compression=float16": "backend.compression=fp16",
    "device=gpu": "device=cuda",
    "dtype=double": "dtype=float64",
}


def keys_like(name: str, keys: Sequence[str]) -> list[str]:
    if _KEYS.get(name) in keys:
        return [_KEYS[name]]
    group, dot, last = name.rpartition(".")
    if elsewhere := [key for key in keys if key.rpartition(".")[2] == last]:
        return elsewhere
    # Without the group's name, which would make all its keys look alike.
    prefix = group + dot
    siblings = [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]
    return [prefix + key for key in near(last, siblings)]


def unavailable(key: str, value: object, choices: Iterable[str]) -> BadInput:
    return not_one_of(key, value, choices, _SETTINGS.get(f"{key}={value}".lower()))
