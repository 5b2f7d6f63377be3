"""Every key of a run, with its type, default, limits and meaning.

A key is a dataclass field that `key` has made. Hydra, `--help` and the validation all read these same
declarations. A group, such as `backend`, is a dataclass of its own, and has its options as files in conf/.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

_PACKAGE = Path(__file__).parents[1]
# A wheel holds conf/ inside the package, and a checkout has it beside.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

MAX_RANKS = 128
DEFAULT_EPOCHS = 3
SIZES = ("quick", "medium", "full")
SAMPLERS = ("seeded", "distributed", "none", "extra_call", "rank_seed", "rank_generator", "in_order")
SHARDED = ("zero", "fsdp", "deepspeed")
# People write these for themselves, so the user's own code may take their names.
REPLACEABLE = ("backend=topk", "backend=local_sgd", "model=resnet20")
# The settings of the built-in methods, each with the backend that reads it.
METHOD_KEYS = {"backend.ratio": "topk"}
METHOD_KEYS |= dict.fromkeys(("backend.period", "backend.outer_lr", "backend.outer_momentum"), "local_sgd")
GROUPS = ("backend", "model", "dataset", "loss", "optimizer", "scheduler", "experiment")
PLUGGABLE = GROUPS[:-1]  # the groups in which the user's own code can stand
# The command `network` takes these of a run's keys.
NETWORK_KEYS = (
    *("nodes", "nproc_per_node", "launcher", "link", "link_delay", "interface", "device", "gpus"),
    *("transport", "threads", "paced", "paced_speed", "pace_changes", "out", "label", "timeout"),
)


@dataclass(frozen=True)
class Key:
    """What a key means, and which values it takes."""

    help: str
    choices: tuple[str | bool, ...] = ()
    least: float | None = None
    most: float | None = None
    # It is taken from the command line letter for letter, and not through Hydra's grammar.
    text: bool = False
    # It changes neither what is computed nor how fast, so runs that differ in it are the same work.
    incidental: bool = False


def key(default: Any, help: str, **rules: Any) -> Any:
    """Declare a dataclass field as a key. `rules` are the further fields of `Key`."""
    return field(default=default, metadata={"key": Key(help, **rules)})


@dataclass(frozen=True)
class BackendConfig:
    """How the ranks exchange their gradients."""

    name: str = ""
    compression: str = key("none", "send gradients in 16 bits", choices=("none", "fp16", "bf16"))
    bucket_mb: float | None = key(
        None,
        "MiB in a bucket: up to 4 for bucketed and byteps, 128 for horovod, else 25",
        least=1e-6,
        most=2000,
    )
    cross_barrier: Any = key(
        "auto",
        "bucketed and byteps: overlap the exchange with the next forward pass",
        choices=("auto", True, False),
    )
    powersgd_rank: int = key(1, "rank of ddp_powersgd's approximation", least=1, most=1024)
    ratio: float = key(0.01, "topk: the share of each tensor that a rank sends", least=1e-9, most=1)
    period: int = key(16, "local_sgd: updates from one average to the next", least=1, most=10**9)
    outer_lr: float = key(1.0, "local_sgd: rate of the outer update; DiLoCo has 0.7", least=1e-9, most=1000)
    outer_momentum: float = key(0.0, "local_sgd: its Nesterov momentum; DiLoCo has 0.9", least=0, most=0.999)
    shard: int | None = key(None, "fsdp: ranks that share one copy; by default all", least=1, most=MAX_RANKS)
    stage: int = key(2, "deepspeed: ZeRO's stage", least=1, most=3)
    colocate: bool = key(False, "put a server on each node; any more get hosts of their own")
    release: str = key(
        "0.2.5.post15", "of BytePS; the other one sums", choices=("0.2.5.post15", "0.2.5.post1")
    )
    archive: str | None = key(
        None, "a local copy of BytePS's or Horovod's release", text=True, incidental=True
    )
    factory: str | None = key(None, "custom: your backend's class, as module:Class")
    hook: str | None = key(None, "custom: or your DDP communication hook, as module:function")
    args: Any = key(None, "the class's further arguments, or the hook's state")
    lossy: bool = key(False, "custom: it changes the gradient, or synchronises rarely")

    @property
    def kind(self) -> str:
        """Which backend it runs: `custom` for the user's own, whatever they call it."""
        return "custom" if self.factory or self.hook else self.name


@dataclass(frozen=True)
class ModelConfig:
    """The model to train: one of ours, one of torchvision's, or the user's own."""

    name: str = ""
    mb: float | None = key(None, "payload only: megabytes of gradient; 16", least=1e-5, most=1024)
    factory: str | None = key(None, "custom: module:function, which returns an nn.Module")
    args: Any = key(None, "its arguments, or torchvision's: model.args.width=64, or {width:64}")
    find_unused: bool = key(True, "custom: a step may leave parameters unused; false saves an exchange")


@dataclass(frozen=True)
class DatasetConfig:
    """The samples to train and test on."""

    name: str = ""
    samples: int | None = key(None, "use only the first N training samples", least=1)
    test_samples: int | None = key(None, "use only the first N test samples; 0 skips the test", least=0)
    shape: list[int] | None = key(None, "synthetic and folder: [channels,height,width]")
    classes: int | None = key(None, "synthetic and custom: the number of classes", least=2, most=100_000)
    factory: str | None = key(None, "custom: module:function, which returns a Dataset, or (train, test)")
    args: Any = key(None, "its arguments")


@dataclass(frozen=True)
class LossConfig:
    """The loss, and how the losses of a step's micro-batches are weighted."""

    name: str = "cross_entropy"
    factory: str | None = key(None, "custom: module:function, which returns loss(output, target)")
    args: Any = key(None, "its arguments")
    weighting: str = key("auto", "what a micro-batch is weighed by", choices=("auto", "samples", "targets"))
    ignore_index: int | None = key(None, "the label that does not count; -100, or your loss's own")


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer. Its learning rate is the top-level key `lr`."""

    name: str = ""
    momentum: float = key(0.0, "SGD's momentum", least=0, most=1)
    nesterov: bool = key(False, "use Nesterov's form of momentum")
    weight_decay: float = key(0.0, "weight decay; 0.01 under adamw", least=0, most=10**12)
    betas: list[float] | None = key(None, "AdamW's; [0.9,0.999]")
    eps: float | None = key(None, "AdamW's epsilon; 1e-8", least=0, most=1)
    factory: str | None = key(None, "custom: module:function, which takes the model or its params")
    args: Any = key(None, "its further arguments")


@dataclass(frozen=True)
class SchedulerConfig:
    """The user's own learning-rate scheduler, if there is one."""

    name: str = ""
    factory: str | None = key(None, "module:function, which takes the optimizer and returns an LRScheduler")
    args: Any = key(None, "its further arguments")


@dataclass(frozen=True)
class ExperimentConfig:
    """A study's runs at each size. An entry is a line of overrides, which may be a sweep."""

    name: str = ""
    quick: list[str] = field(default_factory=list)
    medium: list[str] = field(default_factory=list)
    full: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Config:
    """All that describes one run. A key is typed `Any` if its value may have several types."""

    backend: BackendConfig = field(default_factory=BackendConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    experiment: ExperimentConfig = field(default_factory=ExperimentConfig)
    script: list[str] | None = None  # the words after `--`, if the user's own script is to train

    # Where it runs.
    nodes: Any = key(2, "number of nodes")
    nproc_per_node: Any = key(1, "ranks on each node; a list such as [4,3] gives uneven nodes")
    servers: int | None = key(None, "BytePS servers; one, or one a node if colocated", least=1, most=64)
    launcher: str = key("local", "where the nodes run", choices=("local", "emulated"))
    link: Any = key(None, "emulated: each host's rate, such as 200mbit, or a list by host")
    link_delay: Any = key(None, "emulated: each link's one-way delay, such as 5ms, or a list by host")
    link_changes: Any = key(None, "emulated: new rates, such as [{step:10,host:1,link:50mbit}]")
    paced: bool = key(False, "wait out the model's recorded timeline in place of computing")
    paced_speed: float | None = key(None, "replay it at this many samples a second for each rank", least=0.01)
    pace_changes: Any = key(None, "paced: slow a rank down, such as [{step:10,rank:1,times:2.5}]")
    time_scale: Any = key("auto", "paced and emulated: slow both by this factor, so that the CPU keeps up")
    interface: str | None = key(None, "on a cluster: the network card to use", text=True, incidental=True)
    device: str = key(
        "auto",
        "auto is cuda where there is a GPU; only a script's can be simulated",
        choices=("auto", "cpu", "cuda", "simulated"),
    )
    gpus: int = key(0, "short for N CUDA processes a node", least=0, most=MAX_RANKS)
    transport: str = key("auto", "of torch's collectives", choices=("auto", "gloo", "nccl", "mpi"))
    deterministic: bool = key(True, "on a GPU, use kernels that give the same bits each time")
    tf32: bool = key(False, "on a GPU, let float32 products round to TF32")
    autocast: str = key("none", "run the forward pass in this type", choices=("none", "bfloat16", "float16"))
    compile: bool = key(False, "torch.compile each of the model's blocks, or all of it if it has none")
    threads: int = key(1, "compute threads for each rank", least=1, most=1024)

    # What the ranks are fed.
    data_dir: str | None = key(
        None, "read the data set from this folder and download nothing", text=True, incidental=True
    )
    shuffle: bool = key(True, "draw a new order for each epoch")
    sampler: str = key("seeded", "the others are real DataLoaders, one a rank", choices=SAMPLERS)
    same_masks: bool = key(False, "all ranks draw the same dropout masks, as with one seed")
    record_samples: bool = key(False, "keep each micro-batch's seed and samples in samples.csv")
    drop_last: bool = key(False, "drop an epoch's short last step")
    augment: str = key("none", "random crops and flips", choices=("none", "crop", "flip", "crop_flip"))
    loader_workers: int = key(0, "data-loading processes for each rank", least=0, most=64)
    pin_memory: bool = key(False, "load batches into pinned memory, where there is an accelerator")

    # The steps and their updates.
    batch_size: int = key(32, "samples in a micro-batch", least=1)
    accumulate: int = key(1, "micro-batches for each rank and step", least=1)
    global_batch: int | None = key(None, "or: samples in a step, dealt out as micro-batches", least=1)
    steps: int | None = key(None, "stop after this many steps; 30 for a script", least=1, most=10**9)
    epochs: int | None = key(None, f"stop after this many epochs; {DEFAULT_EPOCHS} without steps", least=1)
    seed: int = key(1234, "fixes the weights, the order, dropout and augmentation", least=0, most=2**32 - 1)
    dtype: str = key("float32", "of weights and gradients", choices=("float32", "float64"))
    lr: float | None = key(
        0.0, "learning rate; 0.001 under adamw, and your own under custom", least=0, most=10**12
    )
    lr_scaling: str = key(
        "none", "of the rate with the batch", choices=("none", "linear", "adascale", "lena")
    )
    warmup: str = key("none", "warm-up of the rate", choices=("none", "fixed", "adaptive"))
    warmup_share: float = key(0.05, "of the run's micro-batches", least=1e-9, most=1)
    warmup_steps: int = key(0, "or: warm up from zero over this many steps, and decay after them", least=0)
    decay: str = key(
        "none", "decay of the rate over the run", choices=("none", "linear", "exponential", "cosine", "step")
    )
    clip: float | None = key(None, "clip the mean gradient to this norm", least=1e-30)
    reduction: str = key(
        "native",
        "ordered gives serial's bits; exact, the same at any world size",
        choices=("native", "ordered", "unordered", "exact"),
    )

    # Gradient statistics, and the adaptive batch.
    statistics: str = key("needed", "when to gather gradient norms", choices=("needed", "always", "adaptdl"))
    adaptive_batch: bool = key(False, "choose the global batch by goodput as the run goes")
    min_global_batch: int | None = key(None, "adaptive: the least; by default the first", least=1)
    max_global_batch: int = key(1024, "adaptive: the most", least=1, most=2**24)
    decisions: Any = key(None, "adaptive: take these decisions, as replay=DIR does, and make none")

    # Tests and checks.
    test_every: float | None = key(None, "also test after every N epochs, such as 1 or 0.25", least=1e-3)
    target_accuracy: float | None = key(
        None, "give the time, steps and bytes to this test accuracy, such as 0.97", least=1e-9, most=1
    )
    check: str = key("auto", "which steps are replayed", choices=("auto", "every_step", "none"))
    fault: str = key("none", "inject a mistake, such as sum_not_mean; any unknown name lists them")
    expect: Any = key(None, "causes that are intended, such as [duplicate_samples]")

    # The launch and its folder.
    out: str | None = key(None, "the run's folder; by default under runs/", text=True, incidental=True)
    label: str | None = key(None, "your own name for the run", text=True)
    timeout: float = key(
        300.0, "seconds without progress that end a run", least=1, most=10**6, incidental=True
    )
    network: bool = key(False, "let a script reach other machines and servers", incidental=True)
    in_place: bool = key(
        False, "where no sandbox is allowed, run a script on the real files", incidental=True
    )
    resume: str | None = key(None, "carry on the run or sweep in this folder", text=True, incidental=True)
    replay: str | None = key(None, "run this folder's run again, in a new one", text=True, incidental=True)
    checkpoint_every: int | None = key(None, "steps between checkpoints", least=1, incidental=True)
    save_model: bool = key(False, "keep the final state dict as model.pt", incidental=True)
    tensorboard: bool = key(False, "write the run's curves for TensorBoard", incidental=True)
    profile: int = key(0, "trace so many of the last steps with torch.profiler", least=0, most=20)
    repeats: int = key(1, "independent launches of each run, interleaved", least=1, most=100)
    size: str = key("quick", "of an experiment", choices=SIZES)
    clones: str | None = key(
        None, "studies of public scripts: the folder with the clones", text=True, incidental=True
    )
    case: str | None = key(None, "repositories and first_try: check only this case")
    dry_run: bool = key(False, "print the processes that would start, and stop", incidental=True)

    @property
    def ranks_per_node(self) -> tuple[int, ...]:
        for value in (self.nodes, self.nproc_per_node):
            if isinstance(value, list):
                return tuple(value)
        return (int(self.nproc_per_node),) * int(self.nodes)

    @property
    def world_size(self) -> int:
        return sum(self.ranks_per_node)

    @property
    def samples_per_step(self) -> int:
        return self.global_batch or self.batch_size * self.accumulate * self.world_size

    @property
    def expected_causes(self) -> tuple[str, ...]:
        return causes_in(self.expect)


def scales_by_norms(lr_scaling: str, warmup: str) -> bool:
    """Return whether these settings make the learning rate depend on the gradients' norms."""
    return lr_scaling in ("adascale", "lena") or (lr_scaling, warmup) == ("linear", "adaptive")


def causes_in(expect: Any) -> tuple[str, ...]:
    """Return the causes in a value of `expect`, which is none, one cause or a list."""
    if expect in (None, "none"):
        return ()
    return tuple(expect) if isinstance(expect, list) else (expect,)


def keys(section: Any, prefix: str = "") -> Iterator[tuple[str, Key, Any]]:
    """Yield the dotted name, the rules and the value of each key that a user may set."""
    for member in dataclasses.fields(section):
        value = getattr(section, member.name)
        if dataclasses.is_dataclass(value):
            yield from keys(value, f"{member.name}.")
        elif member.metadata:
            yield prefix + member.name, member.metadata["key"], value


def key_types(section: type, prefix: str = "") -> Iterator[tuple[str, type]]:
    """Yield each dotted name with its value's plain type, such as `list` for `list[int] | None`."""
    for name, hint in get_type_hints(section).items():
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            yield from key_types(hint, f"{name}.")
        else:
            kind = get_args(hint)[0] if isinstance(hint, UnionType) else hint
            yield prefix + name, get_origin(kind) or kind
