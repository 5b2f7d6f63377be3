"""The listener in each rank of a check. It posts all that the twin needs to make each update again.

Until the last step it changes nothing, apart from switching dropout off. After that it lists the epoch, and
may cut it short so that the next one is seen to begin.
"""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from bench.errors import plural
from bench.probe import generators
from bench.probe.frames import calling_frameworks
from bench.probe.hooks import Unwatchable
from bench.probe.mailbox import END, wait_until
from bench.probe.positions import Positions
from bench.probe.shards import Shard, is_ordinary
from bench.system.patching import around
from bench.system.tensors import is_dense, tensors_in
from bench.system.tensors.fingerprints import fingerprint
from bench.verify.bounds import COMPRESSIONS, unit_roundoff
from bench.verify.evidence import LEAST_ELEMENTS, Loss
from bench.verify.evidence.twin import RankUpdate
from bench.verify.twin import protocol
from bench.verify.twin.listing import known_by_index, time_allowed
from bench.verify.twin.loader_recording import LoaderRecording
from bench.verify.twin.protocol import (
    DATASETS,
    EPOCHS,
    FOR_TWIN,
    GO_ON,
    LATER,
    RELEASED,
    Event,
    Inputs,
    ProbeSpec,
)
from bench.verify.twin.updates import ModelCall, UpdateListener

_MOST_BYTES_A_STEP = 2**30
# Of one model in one pass. Any more are an evaluation's.
_MOST_CALLS_WITHOUT_GRADIENTS = 8
_GOING_ON = (
    "Lockstep: the steps are compared. The epoch is now cut short, to see how the next begins, so an error "
    "below need not be the script's."
)


class Recorder(UpdateListener):
    """Records one rank's weights, inputs, random draws and gradients, step by step."""

    update: RankUpdate

    def __init__(self, spec: ProbeSpec) -> None:
        super().__init__(spec)
        self.update = RankUpdate()
        self._rank = -1  # until the script joins its process group
        self._world_size = 0
        self._positions = Positions(self.mailbox)
        self._loaders = LoaderRecording(lambda: self.is_on, self._loading)
        self._unseen = generators.UnseenDraws()
        self._inputs = Inputs()
        self._bytes_kept = 0  # in this step's inputs
        self._dtypes: set[torch.dtype] = set()  # all that were computed in
        self._compression: str | None = None
        # By model and whether they are trained, the last file of weights and the hashes of its tensors.
        self._posted: dict[tuple[str, bool], tuple[str, dict[str, int]]] = {}
        self._superseded: list[str] = []  # files that the twin may still need for its present step
        self._file_numbers = itertools.count()

    @property
    def name(self) -> str:
        return f"rank{self._rank}"

    def install(self, modes: Sequence[TorchFunctionMode]) -> None:
        super().install(modes)
        generators.track_numpy_generators()
        self._loaders.install()
        self._positions.track_collectives()
        around(DistributedDataParallel, "register_comm_hook")(self._register_comm_hook)

    def on_process_group(self, rank: int, world_size: int) -> None:
        if world_size == 1 or not (self.spec.strategy.spawns or world_size == self.spec.ranks):
            self.give_up(
                f"the script asked for {plural(world_size, 'rank')}, and not ranks={self.spec.ranks}. Set "
                "ranks, or the script's own argument for it."
            )
        self._rank = rank
        self._positions.open(rank, world_size)

    def inside(self, operation: str) -> AbstractContextManager[None]:
        return self._positions.inside(operation)

    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        self.guarded(self._forget_draws_of_set_up)

    def _forget_draws_of_set_up(self) -> None:
        """Call this after anything from which the first step may begin."""
        if not (self.step or self.update.calls):
            self._unseen.restart()

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """Leave a loader to itself. What it draws reaches the twin with the samples."""
        with self.paused():
            with self._unseen.seen():
                yield
            self._forget_draws_of_set_up()

    # The inputs of a step.

    def sync(self, model: str, shards: dict[str, Shard], is_training: bool) -> None:
        evidence = self.update.evidence
        self._inputs.weights[model] = []
        # Frozen weights have a file of their own, so that they are written once.
        for is_trained in (True, False):
            group = {name: shard for name, shard in shards.items() if shard.held.requires_grad == is_trained}
            hashes = {name: fingerprint(shard.weights.values) for name, shard in group.items()}
            self._inputs.weights[model].append(self._post_weights((model, is_trained), group, hashes))
            for name, shard in group.items():
                if is_training and shard.weights.is_whole and not (shard.is_buffer or shard.is_sharded):
                    evidence.weights[name] = hashes[name]
                    if not is_trained:
                        evidence.may_differ.append(name)
        self._dtypes |= {shard.held.dtype for shard in shards.values() if shard.held.requires_grad}

    def _post_weights(self, key: tuple[str, bool], shards: dict[str, Shard], hashes: dict[str, int]) -> str:
        """Return the file that holds these weights, and write it if they have changed."""
        file, posted = self._posted.get(key, ("", None))
        if hashes != posted and not self.mailbox.has(RELEASED):
            if file:
                self._superseded.append(file)
            file = f"weights/{self.name}.{next(self._file_numbers)}"
            self.mailbox.post(file, {name: s.weights for name, s in shards.items() if self._speaks_for(s)})
            self._posted[key] = file, hashes
        return file

    def _speaks_for(self, shard: Shard) -> bool:
        """Return whether this rank posts a tensor. Where each has all of it, only rank 0 does."""
        return shard.is_sharded or self._rank == 0

    def on_inputs(self, call: ModelCall) -> dict[str, Tensor]:
        name = protocol.call_name(call.name, call.is_training)
        self._loaders.on_model_call(call.is_training)
        if call.is_training and sum(tensor.numel() for tensor in call.tensors.values()) >= LEAST_ELEMENTS:
            self.update.evidence.inputs.append(tuple(map(fingerprint, call.tensors.values())))
        earlier = self._inputs.events.get((self.update.passes, name), ())
        if call.is_training or len(earlier) < _MOST_CALLS_WITHOUT_GRADIENTS:
            self._keep(name, call.rows, call.tensors)
        return {}

    def on_output(self, output: Any) -> None:
        self._dtypes |= {tensor.dtype for tensor in tensors_in(output)}

    def on_dropout(self) -> None:
        self.update.dropout_state = self.update.dropout_state or self.guarded(generators.torch_state)

    def on_draw(self, operation: str, draw: Callable[[], Tensor]) -> Tensor:
        with self.paused(), self._unseen.seen():
            drawn = draw()
        self.guarded(self._keep, protocol.draw_name(operation), 0, {"": drawn})
        return drawn

    def on_target(self, loss: str, prediction: Tensor, target: Tensor) -> Tensor:
        self._keep(protocol.target_name(loss), 0, {"": target})
        return target

    def on_batch_norm(self, normalize: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        if self.callers:
            self._inputs.batch_norms.add(self.models.name_of(self.callers[-1]))
        return normalize(batch)

    def _keep(self, name: str, rows: int, tensors: dict[str, Tensor]) -> None:
        """Add an event to the step's inputs, with copies of its tensors."""
        tensors = {
            place: t for place, t in tensors.items() if is_ordinary(t) and is_dense(t) and not t.is_meta
        }
        self._bytes_kept += sum(tensor.nbytes for tensor in tensors.values())
        if self._bytes_kept > _MOST_BYTES_A_STEP:
            self.update.unseen_randomness.add("more than 1 GiB of inputs and draws")
            return
        with suppress(RuntimeError):
            copies = {place: tensor.detach().to("cpu", copy=True) for place, tensor in tensors.items()}
            for copy in copies.values():
                copy.data_ptr()  # this raises under vmap, where a tensor has no memory of its own
            self._inputs.events.setdefault((self.update.passes, name), []).append(Event(rows, copies))

    # Its results.

    def on_pass_end(self, loss: Tensor | None) -> None:
        self._loaders.on_pass_end()
        if loss is not None and is_ordinary(loss) and loss.numel() == 1 and not loss.is_complex():
            self.update.evidence.loss = Loss(value=float(loss))

    def _register_comm_hook(self, original: Callable[..., None], ddp: Any, state: Any, hook: Any) -> None:
        name = getattr(hook, "__name__", "")
        if any(word in name.lower() for word in ("compress", "powersgd", "quantization")):
            self._compression = name
            self._dtypes |= {dtype for word, dtype in COMPRESSIONS.items() if dtype and word in name}
        original(ddp, state, hook)

    def on_gradients(self, shards: dict[str, Shard], optimizer: Any, is_writable: bool) -> None:
        update = self.update
        pieces = {}
        for name, shard in shards.items():
            if shard.is_sharded:
                update.shards[name] = shard.weights.start, shard.weights.values.numel()
            if shard.gradient is not None:
                dense = shard.gradient.to_dense()
                update.evidence.gradients[name] = fingerprint(dense)
                if self._speaks_for(shard):
                    pieces[name] = shard.weights._replace(values=dense)
        update.evidence.rates = [float(group.get("lr", 0)) for group in update.hyperparameters]
        if not self.mailbox.has(RELEASED):
            self.mailbox.post(f"{self.step}/{self.name}.gradients", pieces)

    def on_step_end(self) -> None:
        if self._rank < 0:
            raise Unwatchable("the script trains without calling init_process_group, so it has no ranks.")
        self._positions.updates += 1
        update = self.update
        inputs, self._inputs = self._inputs, Inputs()
        self._bytes_kept = 0
        update.batches = self._loaders.take(inputs)
        update.evidence.step = self.step
        update.evidence.passes = update.passes
        update.unseen_randomness |= self._unseen.take()
        update.roundoff = max(unit_roundoff(d) for d in {torch.float32, *self._dtypes} if d.is_floating_point)
        update.compression = self._compression
        update.frameworks = calling_frameworks()
        update.world_size = self._world_size = dist.get_world_size()
        if self.step >= self.spec.steps and self._rank == 0:
            self.mailbox.post(f"{LATER}.{self.step - self.spec.steps}", update.batches)
        if self.mailbox.has(RELEASED):
            return
        self.mailbox.post(f"{self.step}/{self.name}.inputs", inputs)
        self.mailbox.post(f"{self.step}/{self.name}", update)
        with self._positions.inside(FOR_TWIN, uses_gpu=False):
            wait_until(lambda: not self.mailbox.has(str(self.step - 1)) or self.mailbox.has(RELEASED))
        while self._superseded:
            self.mailbox.remove(self._superseded.pop())

    # After the steps.

    def on_end(self) -> None:
        # The end is posted only after the listing, lest an error in the script look like a hang.
        if self.step < self.spec.steps:
            self._post_epochs()
            self.mailbox.post(f"{END}.{self.name}", (self.step,))

    def after_last_step(self) -> None:
        """Wait here, unless the launcher wants to see how the script begins its next epoch."""
        self.mailbox.post(f"{END}.{self.name}", (self.step,))
        self.guarded(self._post_epochs)
        wait_until(lambda: self.mailbox.has(GO_ON))
        print(_GOING_ON, file=sys.stderr)
        self._loaders.cut_short()

    def _post_epochs(self) -> None:
        listed = None
        seconds = time_allowed(self.spec.timeout)
        has_crashed = self.step < self.spec.steps and hasattr(sys, "last_value")
        # A launch in float32 follows one that has judged the data.
        if not (self.spec.strategy.in_float32 or has_crashed):
            with suppress(Exception):  # the verdict then says that the epoch was not judged
                digests = self._loaders.dataset_digests()
                self.mailbox.post(f"{DATASETS}.{self.name}", digests)
                has_indices = any(digests.values())
                by_index = known_by_index(self.mailbox, self._world_size, seconds) if has_indices else set()
                listed = self._loaders.list_epochs(by_index, seconds)
        self.mailbox.post(f"{EPOCHS}.{self.name}", listed)
