"""The lines that make a change in the user's script, and where they go.

Each table is by the framework through which the script trains, with None for a loop that is written by hand.
"""

from bench.config.schema import METHOD_KEYS, BackendConfig
from bench.records import ScriptLoop
from bench.report.answer.schema import ScriptEdit
from bench.report.runs import Run

_HOOKS = "from torch.distributed.algorithms.ddp_comm_hooks import"
# The usual hook first compresses at step 1000, and Lockstep's at this one.
_POWERSGD_OPTIONS = "matrix_approximation_rank={rank}, start_powerSGD_iter=2"

_LIGHTNING_DDP = "from lightning.pytorch.strategies import DDPStrategy"
_ACCELERATE_DDP = "from accelerate.utils import DDPCommunicationHookType, DistributedDataParallelKwargs"
_AT_THE_TOP = ScriptEdit("At the top of the script", ("import bench", "bench.replace_ddp({settings})"))
_PARALLELIZE = ScriptEdit(
    "Or else, in place of the DDP{at}, once the optimizer is made",
    ("import bench", "model, optimizer = bench.parallelize(model, optimizer, {settings})"),
)
_BUCKET_SIZE = {
    None: ScriptEdit("Give the DDP{at} this argument", ("bucket_cap_mb={mb:g}",)),
    "Trainer": ScriptEdit("Give TrainingArguments this argument", ("ddp_bucket_cap_mb={mb:g}",)),
    "Accelerate": ScriptEdit(
        "Give the Accelerator this handler",
        (
            "from accelerate.utils import DistributedDataParallelKwargs",
            "Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(bucket_cap_mb={mb:g})])",
        ),
    ),
    "Lightning": ScriptEdit(
        "Give the Trainer this strategy",
        (_LIGHTNING_DDP, "Trainer(strategy=DDPStrategy(bucket_cap_mb={mb:g}))"),
    ),
}
_HOOK = {
    None: ScriptEdit("After the DDP{at}", ("{imports}", "model.register_comm_hook({state}, {hook})")),
    "Trainer": ScriptEdit(
        "Before trainer.train()",
        (
            "from accelerate.utils import DDPCommunicationHookType",
            "trainer.accelerator.ddp_handler.comm_hook = DDPCommunicationHookType.{kind}",
            "trainer.accelerator.ddp_handler.comm_state_option = dict({options})",
        ),
    ),
    "Accelerate": ScriptEdit(
        "Give the Accelerator this handler",
        (
            _ACCELERATE_DDP,
            "hook = dict(comm_hook=DDPCommunicationHookType.{kind}, comm_state_option=dict({options}))",
            "Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(**hook)])",
        ),
    ),
    "Lightning": ScriptEdit(
        "Give the Trainer this strategy, whose hook Lightning uses only on GPUs",
        (
            _LIGHTNING_DDP,
            "{imports}",
            "Trainer(strategy=DDPStrategy(ddp_comm_state={state}, ddp_comm_hook={hook}))",
        ),
    ),
}
_WORKERS = ScriptEdit("Give the DataLoader{at} this argument", ("num_workers={workers}",))
_TRAINERS_WORKERS = ScriptEdit("Give TrainingArguments this argument", ("dataloader_num_workers={workers}",))
_NO_SYNC = {
    None: ScriptEdit(
        "Around each micro-batch's forward and backward pass",
        (
            "import contextlib",
            "with contextlib.nullcontext() if is_last_micro_batch else model.no_sync():",
        ),
    ),
    "Accelerate": ScriptEdit(
        "Around each micro-batch's forward and backward pass",
        (
            "import contextlib",
            "with contextlib.nullcontext() if is_last_micro_batch else accelerator.no_sync(model):",
        ),
    ),
}


def for_backend(run: Run) -> list[ScriptEdit]:
    """Return the edits that give a script this run's exchange, or none if no lines would do just that."""
    loop, backend = run.record.loop, run.config.backend
    if not loop or run["reduction"] == "exact" or backend.factory or backend.hook:
        return []
    at = _at(loop.wraps_at)
    if backend.name in ("bucketed", "byteps", "topk", "local_sgd"):
        settings = _settings(run)
        ways = [_AT_THE_TOP] if loop.framework or loop.models > 1 else [_AT_THE_TOP, _PARALLELIZE]
        return [edit.filled(at=at, settings=settings) for edit in ways] if settings else []
    if loop.models > 1:
        at += " and every other DDP"
    is_ddp = backend.name in ("ddp", "ddp_fp16", "ddp_powersgd")
    if not is_ddp or run["reduction"] == "ordered" or loop.framework not in _HOOK:
        return []
    edits = [_BUCKET_SIZE[loop.framework].filled(at=at, mb=backend.bucket_mb)] if backend.bucket_mb else []
    hook = _hook(backend)
    return [*edits, _HOOK[loop.framework].filled(at=at, **hook)] if hook else edits


def for_loader(loop: ScriptLoop, workers: int) -> list[ScriptEdit]:
    edit = _TRAINERS_WORKERS if loop.framework == "Trainer" else _WORKERS
    return [edit.filled(at=_at(loop.loader_at), workers=workers)]


def for_no_sync(loop: ScriptLoop) -> list[ScriptEdit]:
    """Return no edit for the Trainer and Lightning, whose own accumulation exchanges only once."""
    return [_NO_SYNC[loop.framework]] if loop.framework in _NO_SYNC else []


def _at(line: str | None) -> str:
    return f" at {line}" if line else ""


def _settings(run: Run) -> str | None:
    """Return the run's keywords for `bench.replace_ddp`, or None if that cannot place its servers so."""
    backend = run.config.backend
    settings: dict[str, object] = {"backend": backend.name}
    of_method = [key.removeprefix("backend.") for key, name in METHOD_KEYS.items() if name == backend.name]
    for key in of_method or ("bucket_mb", "cross_barrier", "compression"):
        if getattr(backend, key) != getattr(BackendConfig, key):
            settings[key] = getattr(backend, key)
    if run["reduction"] != "native":
        settings["reduction"] = run["reduction"]
    if backend.name == "byteps":
        servers = len(run.record.environment["server_hosts"])
        if run.further_hosts or servers not in (1, run.nodes):
            return None
        if servers < run.nodes:
            settings["colocate"] = False
    return ", ".join(f"{key}={value!r}" for key, value in settings.items()).replace("'", '"')


def _hook(backend: BackendConfig) -> dict[str, str]:
    """Return how torch and Accelerate name the backend's communication hook, if it has one."""
    if backend.name == "ddp_powersgd":
        options = _POWERSGD_OPTIONS.format(rank=backend.powersgd_rank)
        return {
            "imports": f"{_HOOKS} powerSGD_hook",
            "hook": "powerSGD_hook.powerSGD_hook",
            "state": f"powerSGD_hook.PowerSGDState(None, {options})",
            "kind": "POWER_SGD",
            "options": options,
        }
    if backend.compression == "fp16":
        return {
            "imports": f"{_HOOKS} default_hooks",
            "hook": "default_hooks.fp16_compress_hook",
            "state": "None",
            "kind": "FP16",
            "options": "",
        }
    return {}
