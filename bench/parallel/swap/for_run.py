"""The swap in a run of a script, whose launcher has chosen the backend and started its services."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bench.config.schema import Config
from bench.errors import Inapplicable, plural
from bench.parallel.engine import Engine, EngineConfig
from bench.parallel.gradients import declared_sparse, trainable
from bench.parallel.horovod.runtime import HorovodRuntime
from bench.parallel.registry import BACKENDS, Backend, backend_for
from bench.parallel.swap import optimizers
from bench.parallel.swap.driven import DrivenExchange
from bench.parallel.swap.exchange import SHORT_TYPES, ScriptExchange, Swapped, Wording, refuse_unfit
from bench.parallel.swap.interception import Choice, choose, with_choice
from bench.parallel.swap.methods import refuse_scalers
from bench.parallel.swap.wrapped import WrappedExchange
from bench.parallel.transport import measure_link
from bench.parallel.wrapper import entry
from bench.probe.private.distributed import communication_hooks
from bench.system.collectives import new_group, using_group
from bench.system.devices import Cpu, Cuda


def refuse_unswappable(config: Config) -> None:
    """Refuse a backend, or a key of it, that cannot take the place of DDP's exchange in a script."""
    name = config.backend.name
    if name in BACKENDS and BACKENDS[name].single_process:
        raise Inapplicable(
            f"backend={name} cannot play a script's ranks in one process. Use backend=ddp with nodes=1."
        )
    if name in BACKENDS and BACKENDS[name].shards:
        raise Inapplicable(
            f"backend={name} shards the optimizer, which a script makes itself. Have the script shard, and "
            "leave backend out to time it as it is."
        )
    if config.reduction == "exact":
        raise Inapplicable(
            "reduction=exact needs each micro-batch's gradient, which a script adds up itself. Use "
            "reduction=ordered."
        )
    backend_for(config)


def swap_ddp(config: Config, options: EngineConfig, on_swapped: Callable[[Swapped], None]) -> None:
    """Give each DDP wrapper that this process makes from now on the config's backend, and tell `on_swapped`.

    `options` are this rank's, without what only the model can tell. A script that calls `parallelize` or
    `replace_ddp` keeps its own choice, and `on_swapped` does not hear of those models.
    """
    backend = backend_for(config)
    bucket_mb = options.bucket_mb if backend.wraps_ddp else None
    choose(Choice(_RunsBackend(config, backend, options).make_exchange, on_swapped, bucket_mb))


class _RunsBackend:
    """Makes the run's exchange for each of the script's wrappers."""

    def __init__(self, config: Config, backend: Backend, options: EngineConfig) -> None:
        self._config = config
        self._backend = backend
        self._options = options
        chosen = f"backend={config.backend.name}"
        self._wording = Wording(chosen, "use backend=ddp")
        self._is_untouched = config.backend.name == "ddp" and not (options.ordered or options.half_precision)
        if config.backend.name == "ddp" and not self._is_untouched:
            key = "reduction=ordered" if options.ordered else "backend.compression=fp16"
            self._wording = Wording(f"{chosen} with {key}", f"leave {key} out")
        self._models = 0
        # For bookkeeping, by the default group. One that the script has destroyed takes ours with it.
        self._groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup]
        self._groups = weakref.WeakKeyDictionary()

    def make_exchange(self, ddp: DistributedDataParallel) -> ScriptExchange:
        if self._is_untouched:
            return ScriptExchange(self._wording, keeps_hook=True)
        self._models += 1
        refuse_unfit(ddp, self._wording, keeps_reducer=self._backend.wraps_ddp)
        options = self._completed(ddp)
        self._refuse_for_backend(ddp.module, options)
        if self._backend.is_method:
            refuse_scalers(ddp.module, self._wording.backend)
        if self._backend.register_hook:
            self._backend.register_hook(ddp, options)
            communication_hooks(ddp).clear()  # or a copy of the wrapper would have to copy our connections
            exchange = ScriptExchange(self._wording)
        else:
            with using_group(self._bookkeeping_group()):
                exchange = (self._wrap if self._backend.connect else self._drive)(ddp.module, options)
        exchange.compressed_to = SHORT_TYPES.get(self._config.backend.compression)
        exchange.is_lossy = self._backend.error_feedback or self._backend.is_method
        return exchange

    def _completed(self, ddp: DistributedDataParallel) -> EngineConfig:
        """Return the options with what the wrapper tells. It broadcasts the weights and buffers itself."""
        on_gpu, config = ddp.device_type == "cuda", self._config
        transport = "gloo" if self._options.transport == "nccl" and not on_gpu else self._options.transport
        return replace(
            self._options,
            transport=transport,
            device=Cuda() if on_gpu else Cpu(),
            ordered=self._backend.is_ordered(config.reduction, config.backend.compression, transport),
            find_unused=ddp.find_unused_parameters or ddp.static_graph,
            sparse=dict.fromkeys(declared_sparse(ddp.module), 1),
            is_supervised=False,
            broadcast_weights=False,
            broadcast_buffers=False,
        )

    def _refuse_for_backend(self, module: nn.Module, options: EngineConfig) -> None:
        backend, refusal = self._backend, self._wording.refusal
        if dist.get_world_size() != options.world_size:
            raise refusal(
                f"the script's process group has {plural(dist.get_world_size(), 'rank')}, and the run "
                f"{options.world_size}. Have it read WORLD_SIZE"
            )
        if options.sparse and not (
            backend.takes_sparse and not (options.half_precision and backend.wraps_ddp)
        ):
            raise refusal(f"{next(iter(options.sparse))} has a sparse gradient. Build it with sparse=False")
        for name, parameter in module.named_parameters():
            if self._config.backend.name == "ddp_powersgd" and parameter.requires_grad and not parameter.ndim:
                raise refusal(f"{name} is a parameter without an axis. Give it the shape (1,)")
        if isinstance(backend.runtime, HorovodRuntime) and options.device.name != "cpu":
            raise refusal("it is built for CPU tensors only, and the model is on a GPU. Use device=cpu")
        if backend.sends_for_each_rank and self._models > 1:
            raise refusal("it can serve only one model in a process. Use backend=byteps")

    def _bookkeeping_group(self) -> dist.ProcessGroup:
        world = dist.group.WORLD
        assert world is not None
        if world not in self._groups:
            self._groups[world] = new_group("gloo", timeout=self._options.timeout)
        return self._groups[world]

    def _wrap(self, module: nn.Module, options: EngineConfig) -> ScriptExchange:
        assert self._backend.connect
        chosen = self._config.backend
        entry.retire_earlier_wrappers(module)
        known = optimizers.holding(set(module.parameters()))
        options, why_barrier = entry.with_crossing(options, module, known, chosen.cross_barrier, as_key=True)
        settings = {"backend": chosen.name, "compression": chosen.compression}
        settings["cross_barrier"] = chosen.cross_barrier
        wrapper = entry.wrap(module, [], self._backend.connect, measure_link(options), why_barrier)
        wrapper.settings, wrapper.maker = settings, self._wording.backend
        return WrappedExchange(self._wording, wrapper)

    def _drive(self, module: nn.Module, options: EngineConfig) -> ScriptExchange:
        # A user's backend may itself be built on DDP.
        make_engine = partial(with_choice, None, partial(self._make_engine, module, options))
        exchange = DrivenExchange(self._wording, module, make_engine, options.find_unused)
        if not self._backend.needs_optimizer:  # which the script may make as late as its first pass
            exchange.start()
        return exchange

    def _make_engine(self, module: nn.Module, options: EngineConfig) -> Engine:
        if not self._backend.needs_optimizer:  # They need one only to step it, and are never asked to.
            return self._backend.engine(module, lambda _: _idle_optimizer(module), options).__enter__()
        known = optimizers.holding(set(module.parameters()))
        if not known:
            raise self._wording.refusal("the model has no optimizer by its first pass. Make that earlier")
        if len(known) > 1 and self._config.backend.kind == "local_sgd":
            raise self._wording.refusal("the model has several optimizers. Give it one")
        engine = self._backend.engine(module, lambda _: known[0], options).__enter__()
        if engine.optimizer is not known[0]:
            raise self._wording.refusal(
                f"{self._backend.factory} replaces the optimizer, but the script steps its own. Keep the one "
                "that is given, and hook its step"
            )
        return engine


def _idle_optimizer(module: nn.Module) -> Optimizer:
    return torch.optim.SGD(trainable(module))
