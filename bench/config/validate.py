"""What can be said against a config without looking at the machine or the data."""

import math

from bench.config.hints import unavailable
from bench.config.schema import MAX_RANKS, PLUGGABLE, SIZES, Config, keys, scales_by_norms
from bench.errors import BadInput, as_typed, not_one_of
from bench.records import Cause


def validate_keys(config: object) -> None:
    """Each key by itself."""
    for name, rules, value in keys(config):
        if value is None:
            continue
        if rules.choices and not any(value == c and type(value) is type(c) for c in rules.choices):
            raise unavailable(name, value, map(as_typed, rules.choices))
        if isinstance(value, float) and not math.isfinite(value):
            raise BadInput(f"{name}={value} is not a finite number. Use one, or leave {name} out.")
        if rules.least is not None and value < rules.least:
            raise BadInput(f"{name}={value} is too small. Use {name}={rules.least} or more.")
        if rules.most is not None and value > rules.most:
            raise BadInput(f"{name}={value} is too large. Use {name}={rules.most} or less.")


def validate_size(config: Config) -> None:
    """Only of a composed config. A recorded one keeps its experiment's name, and not its runs."""
    sizes = [size for size in SIZES if getattr(config.experiment, size)]
    if config.size not in (sizes or ["quick"]):
        fix = f"Use size={sizes[0]}" if sizes else "Add an experiment, such as experiment=faults"
        raise BadInput(f"size={config.size} selects no runs here. {fix}.")


def validate_causes(causes: tuple[str, ...]) -> None:
    for cause in causes:
        if cause not in list(Cause):
            raise not_one_of("expect", cause, list(Cause))


def validate(config: Config) -> None:
    validate_keys(config)
    validate_causes(config.expected_causes)
    _validate_factories(config)
    _validate_topology(config)
    _validate_batch(config)
    _validate_optimizer(config)
    _validate_adaptation(config)
    _validate_kernels(config)
    if config.paced_speed and not config.paced:
        raise BadInput(f"paced_speed={config.paced_speed:g} applies only to paced compute. Add paced=true.")
    if config.pace_changes is not None and not config.paced:
        raise BadInput(f"pace_changes={as_typed(config.pace_changes)} needs paced compute. Add paced=true.")
    if config.model.name == "payload" and config.model.mb is None:
        raise BadInput("model=payload needs a size. Use model.mb=16, say.")
    if config.model.name == "payload" and config.paced and not config.paced_speed:
        raise BadInput("model=payload has no timeline of its own for paced=true. Add paced_speed=100, say.")
    if config.model.name != "payload" and config.model.mb:
        raise BadInput(f"model.mb={config.model.mb:g} applies only to model=payload. Leave it out.")
    if config.autocast != "none" and config.dtype != "float32":
        raise BadInput(f"autocast={config.autocast} leaves dtype={config.dtype} as it is. Use dtype=float32.")
    if config.checkpoint_every and config.fault != "none":
        raise BadInput(
            f"checkpoint_every={config.checkpoint_every} does not go with fault={config.fault}: a checkpoint "
            "holds one replica, and a fault can drive them apart. Leave one of them out."
        )
    if config.reduction == "exact" and not config.deterministic:
        raise BadInput("deterministic=false does not go with reduction=exact. Use deterministic=true.")
    if config.reduction == "exact" and config.threads != 1:
        raise BadInput(
            f"threads={config.threads} does not go with reduction=exact, since a kernel's result depends on "
            "its thread count. Use threads=1."
        )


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
    if config.backend.factory and config.backend.hook:
        raise BadInput(f"backend.hook={config.backend.hook} does not go with backend.factory. Give one.")


def _validate_topology(config: Config) -> None:
    nodes, per_node = config.nodes, config.nproc_per_node
    for name, value in (("nodes", nodes), ("nproc_per_node", per_node)):
        counts = value if isinstance(value, list) else [value]
        if not counts or not all(type(count) is int and 1 <= count <= MAX_RANKS for count in counts):
            raise BadInput(
                f"{name}={as_typed(value)} is not a whole number from 1 to {MAX_RANKS}, or a list of them. "
                f"Use {name}=2, for example."
            )
    if isinstance(nodes, list) and per_node != 1:
        raise BadInput(
            f"nodes={as_typed(nodes)} gives each node's ranks. Leave nproc_per_node={as_typed(per_node)} out."
        )
    if isinstance(per_node, list) and len(per_node) != nodes:
        raise BadInput(
            f"nproc_per_node={as_typed(per_node)} describes {len(per_node)} nodes, but nodes={nodes}. "
            f"Use nodes={len(per_node)}."
        )
    if config.world_size > MAX_RANKS:
        raise BadInput(
            f"nodes={as_typed(nodes)} with nproc_per_node={as_typed(per_node)} makes {config.world_size} "
            f"ranks. Use at most {MAX_RANKS}."
        )


def _validate_batch(config: Config) -> None:
    total, size = config.global_batch, config.batch_size
    if total is None:
        return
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


def _validate_optimizer(config: Config) -> None:
    optimizer = config.optimizer
    if optimizer.name != "sgd" and (optimizer.momentum or optimizer.nesterov):
        given = f"momentum={optimizer.momentum}" if optimizer.momentum else "nesterov=true"
        raise BadInput(
            f"optimizer.{given} does not apply to optimizer={optimizer.name}. "
            "Leave it out, or use optimizer=sgd."
        )
    for key in ("betas", "eps", *["weight_decay"] * bool(optimizer.factory and optimizer.weight_decay)):
        if (value := getattr(optimizer, key)) is not None and optimizer.name != "adamw":
            fix = f"Use optimizer.args.{key}" if optimizer.factory else "Leave it out, or use optimizer=adamw"
            raise BadInput(
                f"optimizer.{key}={as_typed(value)} does not apply to optimizer={optimizer.name}. {fix}."
            )
    if optimizer.betas is not None and not (
        len(optimizer.betas) == 2 and all(0 <= b < 1 for b in optimizer.betas)
    ):
        raise BadInput(
            f"optimizer.betas={as_typed(optimizer.betas)} is not two numbers from 0 to below 1. "
            "Use [0.9,0.95], say."
        )
    if config.lr is None and not optimizer.factory:
        raise BadInput(f"lr=null gives optimizer={optimizer.name} no rate. Use a number, or leave lr out.")
    if optimizer.factory and config.lr_scaling == "lena":
        raise BadInput("lr_scaling=lena makes its own parameter groups. Use optimizer=sgd or adamw.")
    if config.warmup_steps and (config.warmup == "adaptive" or config.warmup_share != Config.warmup_share):
        other = "warmup=adaptive" if config.warmup == "adaptive" else "warmup_share"
        raise BadInput(f"warmup_steps={config.warmup_steps} does not go with {other}. Leave one of them out.")
    if optimizer.nesterov and not optimizer.momentum:
        raise BadInput("optimizer.nesterov=true needs momentum. Add optimizer.momentum=0.9.")


def _validate_kernels(config: Config) -> None:
    overflows = "it cannot take gradients that overflow"
    is_stage_3 = (config.backend.name, config.backend.stage) == ("deepspeed", 3)
    obstacles = {
        ("autocast=float16", config.autocast == "float16", "Use autocast=bfloat16"): [
            ("reduction=exact", config.reduction == "exact", overflows),
            ("backend=ddp_powersgd", config.backend.name == "ddp_powersgd", overflows),
            (f"lr_scaling={config.lr_scaling}", scales_by_norms(config.lr_scaling, config.warmup), overflows),
            (f"statistics={config.statistics}", config.statistics != "needed", overflows),
            ("adaptive_batch=true", config.adaptive_batch, overflows),
        ],
        ("compile=true", config.compile, "Leave one of them out"): [
            (
                "reduction=exact",
                config.reduction == "exact",
                "kernels depend on the shapes that a rank has seen",
            ),
            ("paced=true", config.paced, "a timeline is recorded layer by layer"),
            ("backend.stage=3", is_stage_3, "DeepSpeed's hooks on every layer cannot be compiled"),
        ],
    }
    for (setting, is_set, fix), others in obstacles.items():
        for other, applies, reason in others:
            if is_set and applies:
                raise BadInput(f"{setting} does not go with {other}: {reason}. {fix}.")


def _validate_adaptation(config: Config) -> None:
    if not config.adaptive_batch:
        for key in ("min_global_batch", "max_global_batch", "decisions"):
            if (value := getattr(config, key)) != getattr(Config, key):
                raise BadInput(f"{key}={as_typed(value)} would have no effect. Add adaptive_batch=true.")
        return
    obstacles = {
        "lr_scaling": (config.lr_scaling in ("linear", "lena"), "it scales the rate by AdaScale itself"),
        "loader_workers": (config.loader_workers, "they would load ahead of its decisions"),
        "fault": (config.fault != "none", "faults are made for a fixed batch"),
    }
    for key, (applies, reason) in obstacles.items():
        if applies:
            raise BadInput(
                f"{key}={getattr(config, key)} does not go with adaptive_batch=true: {reason}. Leave it out."
            )
    first = config.samples_per_step
    if first > config.max_global_batch:
        raise BadInput(
            f"max_global_batch={config.max_global_batch} is below the first batch. Use {first} or more."
        )
    if (config.min_global_batch or first) > first:
        raise BadInput(
            f"min_global_batch={config.min_global_batch} is above the first batch. Use {first} or less."
        )
