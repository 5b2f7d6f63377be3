"""Completes a config's layout, and refuses keys that do not go together.

This is all that can be said without looking at the machine or the data, so it needs no torch. Most rules are
rows of two tables. A condition there is `key`, which holds if the key is not at its default, or `key=value`.
"""

from dataclasses import dataclass, replace

from bench.config.fields import dotted, non_default
from bench.config.schema import MAX_RANKS, METHOD_KEYS, PLUGGABLE, Config, OptimizerConfig
from bench.config.settings import validate_keys
from bench.errors import BadInput, as_typed, not_one_of
from bench.records import Cause

# Each of these keys has an effect only under the condition beside it.
_NEEDS = {
    **dict.fromkeys(("paced_speed", "pace_changes"), "paced=true"),
    **dict.fromkeys(("min_global_batch", "max_global_batch", "decisions"), "adaptive_batch=true"),
    **dict.fromkeys(("optimizer.momentum", "optimizer.nesterov"), "optimizer=sgd"),
    **dict.fromkeys(("optimizer.betas", "optimizer.eps"), "optimizer=adamw"),
    "model.mb": "model=payload",
}

_MOST_TIME_SCALE = 100_000
_OVERFLOWS = "it cannot take gradients that overflow. Use autocast=bfloat16"
_ADASCALES = "it scales the rate by AdaScale itself. Leave it out"
_EITHER = "Leave one of them out"
_OF_THE_MEAN = "it needs the ranks' mean gradient in every step. Leave it out"
_NEED_THE_MEAN = (
    *("lr_scaling=adascale", "lr_scaling=lena", "lr_scaling=linear warmup=adaptive"),
    *("statistics", "adaptive_batch"),
)
_METHODS = ("backend=topk", "backend=local_sgd", "backend.lossy")
# The first condition of a row excludes the second ones together. The third column says why, and what to do.
_CONFLICTS = (
    ("autocast", "dtype", "it would leave that type as it is. Use dtype=float32"),
    ("autocast=float16", "reduction=exact", _OVERFLOWS),
    ("autocast=float16", "backend=ddp_powersgd", _OVERFLOWS),
    *(("autocast=float16", setting, _OVERFLOWS) for setting in (*_METHODS, *_NEED_THE_MEAN)),
    *((method, setting, _OF_THE_MEAN) for method in _METHODS for setting in _NEED_THE_MEAN),
    ("compile", "reduction=exact", f"kernels depend on the shapes that a rank has seen. {_EITHER}"),
    ("compile", "paced", f"a timeline is recorded layer by layer. {_EITHER}"),
    ("compile", "backend.stage=3 backend=deepspeed", f"its layers' hooks cannot be compiled. {_EITHER}"),
    ("deterministic", "reduction=exact", "its bits would vary between launches. Use deterministic=true"),
    ("threads", "reduction=exact", "a kernel's result depends on its thread count. Use threads=1"),
    ("checkpoint_every", "fault", f"a checkpoint holds one replica, and a fault can part them. {_EITHER}"),
    ("warmup_steps", "warmup=adaptive", f"each sets the length of the warm-up. {_EITHER}"),
    ("warmup_steps", "warmup_share", f"each sets the length of the warm-up. {_EITHER}"),
    ("lr_scaling=linear", "adaptive_batch", _ADASCALES),
    ("lr_scaling=lena", "adaptive_batch", _ADASCALES),
    ("loader_workers", "adaptive_batch", "they would load ahead of its decisions. Leave it out"),
    ("fault", "adaptive_batch", "faults are made for a fixed batch. Leave it out"),
    ("lr_scaling=lena", "optimizer.factory", "it makes its own parameter groups. Use optimizer=sgd or adamw"),
    ("backend.hook", "backend.factory", "each is a whole backend. Give one"),
)


@dataclass(frozen=True)
class Allocation:
    """The processes that another launcher, such as torchrun or Slurm, has started."""

    ranks_per_node: tuple[int, ...]
    server_hosts: int = 0


def resolve_layout(config: Config, allocation: Allocation | None = None) -> Config:
    """Return the config validated, with the allocation's nodes, ranks and servers where it has none."""
    if config.gpus:
        has_other_ranks = config.nproc_per_node not in (None, config.gpus) or isinstance(config.nodes, list)
        if has_other_ranks or config.device == "cpu":
            raise BadInput(
                f"gpus={config.gpus} is short for device=cuda nproc_per_node={config.gpus}, and does not go "
                f"with another device, nproc_per_node or list of nodes. {_EITHER}."
            )
        config = replace(config, device="cuda", nproc_per_node=config.gpus)
    config = replace(config, nodes=_nodes(config, allocation))
    config = replace(config, nproc_per_node=_nproc_per_node(config, allocation))
    validate(config)
    if allocation is None or config.servers is not None:
        return config
    if not allocation.server_hosts:
        return replace(config, backend=replace(config.backend, colocate=True))
    colocated = len(config.ranks_per_node) if config.backend.colocate else 0
    return replace(config, servers=colocated + allocation.server_hosts)


def _nodes(config: Config, allocation: Allocation | None) -> object:
    if config.nodes is not None:
        return config.nodes
    if isinstance(config.nproc_per_node, list):
        return len(config.nproc_per_node)
    if allocation:
        return len(allocation.ranks_per_node)
    return 1 if config.gpus else Config.nodes


def _nproc_per_node(config: Config, allocation: Allocation | None) -> object:
    if config.nproc_per_node is not None:
        return config.nproc_per_node
    if allocation and type(config.nodes) is int and 0 < config.nodes <= len(allocation.ranks_per_node):
        counts = allocation.ranks_per_node[: config.nodes]
        return counts[0] if len(set(counts)) == 1 else list(counts)
    return Config.nproc_per_node


def validate(config: Config) -> None:
    """Raise `BadInput` for the first thing that is wrong with a config whose layout is complete."""
    validate_keys(config)
    validate_causes(config.expected_causes)
    _validate_factories(config)
    _validate_topology(config)
    _validate_batch(config)
    _validate_optimizer(config)
    _validate_tables(config)
    _validate_time_scale(config)
    _validate_keys_of_scripts(config)
    if config.model.name == "payload" and config.model.mb is None:
        raise BadInput("model=payload needs a size. Use model.mb=16, say.")
    if config.model.name == "payload" and config.paced and not config.paced_speed:
        raise BadInput("model=payload has no timeline of its own for paced=true. Add paced_speed=100, say.")


def validate_causes(causes: tuple[str, ...]) -> None:
    for cause in causes:
        if cause not in list(Cause):
            raise not_one_of("expect", cause, list(Cause))


def _validate_tables(config: Config) -> None:
    """Apply the rules of `_NEEDS` and `_CONFLICTS`."""
    typed: dict[str, str] = {}  # for each condition that holds, the setting which makes it hold
    for key, value in non_default(dotted(config)).items():
        name = key.removesuffix(".name")
        value = config.backend.kind if name == "backend" else value
        setting = f"{name}={as_typed(value)}"
        typed |= {name: setting, setting: setting}
    for key, need in _NEEDS.items():
        if key in typed and need not in typed:
            raise BadInput(f"{typed[key]} would have no effect. Leave it out, or use {need}.")
    for key in METHOD_KEYS.keys() & typed.keys() if config.backend.kind == "custom" else ():
        own = typed[key].replace("backend.", "backend.args.")
        raise BadInput(
            f"{typed[key]} is for backend={METHOD_KEYS[key]}, and does not reach yours. Use {own}."
        )
    for one, others, why in _CONFLICTS:
        if one in typed and all(other in typed for other in others.split()):
            settings = " ".join(typed[other] for other in others.split())
            raise BadInput(f"{typed[one]} does not go with {settings}: {why}.")


def _validate_time_scale(config: Config) -> None:
    factor, setting = config.time_scale, f"time_scale={as_typed(config.time_scale)}"
    if factor != "auto" and not (type(factor) in (int, float) and 1 <= factor <= _MOST_TIME_SCALE):
        raise BadInput(f"{setting} is not available. Use auto, or a number from 1 to {_MOST_TIME_SCALE:,}.")
    if factor not in ("auto", 1) and not (config.paced and config.launcher == "emulated"):
        raise BadInput(f"{setting} slows the pace and the links alike. Add paced=true launcher=emulated.")


def _validate_keys_of_scripts(config: Config) -> None:
    if config.script:
        return
    if config.device == "simulated":
        raise BadInput(
            "device=simulated is for a script after --. For our own loop, put python -m bench.simulator 2 "
            "before the command."
        )
    for key in ("network", "in_place"):
        if getattr(config, key):
            raise BadInput(f"{key}=true is for the sandbox of a script after --. Leave it out.")


def _validate_factories(config: Config) -> None:
    for group in PLUGGABLE:
        section = getattr(config, group)
        if section.args is not None and not isinstance(section.args, dict):
            raise BadInput(
                f"{group}.args={as_typed(section.args)} has no names. Write {group}.args.NAME=VALUE."
            )
        if section.name == "custom" and not (section.factory or getattr(section, "hook", None)):
            other = ", or backend.hook=module:function" if group == "backend" else ""
            raise BadInput(f"{group}=custom needs your code. Add {group}.factory=module:name{other}.")


def _validate_topology(config: Config) -> None:
    nodes, per_node = config.nodes, config.nproc_per_node
    for name, value in (("nodes", nodes), ("nproc_per_node", per_node)):
        counts = value if isinstance(value, list) else [value]
        if not counts or not all(type(count) is int and 1 <= count <= MAX_RANKS for count in counts):
            raise BadInput(
                f"{name}={as_typed(value)} is not a whole number from 1 to {MAX_RANKS}, or a list of them. "
                f"Use {name}=2, for example."
            )
    of_nodes, of_ranks = f"nodes={as_typed(nodes)}", f"nproc_per_node={as_typed(per_node)}"
    if isinstance(nodes, list) and per_node != 1:
        raise BadInput(f"{of_nodes} gives each node's ranks. Leave {of_ranks} out.")
    if isinstance(per_node, list) and len(per_node) != nodes:
        count = len(per_node)
        raise BadInput(f"{of_ranks} describes {count} nodes, but {of_nodes}. Use nodes={count}.")
    if config.world_size > MAX_RANKS:
        raise BadInput(
            f"{of_nodes} with {of_ranks} makes {config.world_size} ranks. Use at most {MAX_RANKS}."
        )


def _validate_batch(config: Config) -> None:
    total, size = config.samples_per_step, config.batch_size
    if total % size:
        below = total - total % size
        nearest = f"{below} or {below + size}" if below else f"{size}, or batch_size={total}"
        raise BadInput(
            f"global_batch={total} is not a multiple of batch_size={size}. Use global_batch={nearest}."
        )
    implied = size * config.accumulate * config.world_size
    if config.accumulate != 1 and implied != total:
        raise BadInput(
            f"accumulate={config.accumulate} makes steps of {implied} samples, but global_batch={total}. "
            "Give only one of the two."
        )
    if config.adaptive_batch and config.max_global_batch < total:
        raise BadInput(f"max_global_batch={config.max_global_batch} is below the first. Use {total} or more.")
    if config.adaptive_batch and (config.min_global_batch or total) > total:
        raise BadInput(f"min_global_batch={config.min_global_batch} is above the first. Use {total} or less.")


def _validate_optimizer(config: Config) -> None:
    optimizer, betas = config.optimizer, config.optimizer.betas
    # AdamW's file sets a weight decay, and a factory beside it is refused later, for being there at all.
    is_own = optimizer.factory and optimizer.name != "adamw"
    for key in ("betas", "eps", "weight_decay"):
        if is_own and getattr(optimizer, key) != getattr(OptimizerConfig, key):
            setting = f"optimizer.{key}={as_typed(getattr(optimizer, key))}"
            raise BadInput(f"{setting} does not reach your optimizer. Use optimizer.args.{key}.")
    if config.lr is None and not optimizer.factory:
        raise BadInput(f"lr=null gives optimizer={optimizer.name} no rate. Use a number, or leave lr out.")
    if betas is not None and not (len(betas) == 2 and all(0 <= beta < 1 for beta in betas)):
        raise BadInput(
            f"optimizer.betas={as_typed(betas)} is not two numbers from 0 to below 1. Use [0.9,0.95], say."
        )
    if optimizer.name == "sgd" and optimizer.nesterov and not optimizer.momentum:
        raise BadInput("optimizer.nesterov=true needs momentum. Add optimizer.momentum=0.9.")
