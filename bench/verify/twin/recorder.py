"""The probe in each rank. Until the last step it changes nothing, apart from switching dropout off."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from bench.errors import plural
from bench.system.patching import around
from bench.system.tensors import is_dense
from bench.system.tensors.batches import tensors_in
from bench.system.tensors.fingerprints import fingerprint
from bench.verify.bounds import COMPRESSIONS, unit_roundoff
from bench.verify.evidence import Loss
from bench.verify.twin import generators
from bench.verify.twin.frames import frameworks
from bench.verify.twin.inputs import Event, Inputs, call_name, draw_name
from bench.verify.twin.listing import known_by_index, time_allowed
from bench.verify.twin.loader_recording import LoaderRecording
from bench.verify.twin.mailbox import DATASETS, END, EPOCHS, GO_ON, LATER, RELEASED, wait_until
from bench.verify.twin.messages import FOR_TWIN, ProbeSpec, RankUpdate
from bench.verify.twin.operations import Operations
from bench.verify.twin.positions import Positions
from bench.verify.twin.probe import Call, Probe
from bench.verify.twin.shards import Shard
from bench.verify.watch.probe import LEAST_ELEMENTS
from bench.verify.watch.rendezvous import Unwatchable
from bench.verify.watch.unwrap import is_ordinary

_MOST_BYTES_A_STEP = 2**30
# Of one model in one pass. Any more are a test's.
_MOST_CALLS_WITHOUT_GRADIENTS = 8
_GOING_ON = (
    "Lockstep: the steps are compared. The epoch is now cut short, to see how the next begins, so an error "
    "below need not be the script's."
)


class Recorder(Probe):
    update: RankUpdate

    def __init__(self, spec: ProbeSpec) -> None:
        super().__init__(spec)
        self.update, self.rank, self._world_size = RankUpdate(), -1, 0
        self.positions = Positions(self.mailbox)
        self._inputs, self._bytes = Inputs(), 0
        self._loaders = LoaderRecording(lambda: self.is_on, self._loading)
        self._unseen = generators.UnseenDraws()
        self._types: set[torch.dtype] = set()
        self._compression: str | None = None
        # The files of weights, by model and kind, with the hashes of their tensors.
        self._posted: dict[tuple[str, bool], tuple[str, dict[str, int]]] = {}
        self._superseded: list[str] = []
        self._serials = itertools.count()

    @property
    def name(self) -> str:
        return f"rank{self.rank}"

    def install(self, modes: Sequence[TorchFunctionMode]) -> None:
        super().install([*modes, Operations(self)])
        generators.track_numpy_generators()
        self._loaders.install()
        self.positions.track_collectives()
        around(DistributedDataParallel, "register_comm_hook")(self._register_comm_hook)

    def on_process_group(self, rank: int, world_size: int) -> None:
        if world_size == 1 or not (self.spec.strategy.spawns or world_size == self.spec.ranks):
            self.give_up(
                f"the script asked for {plural(world_size, 'rank')}, and not ranks={self.spec.ranks}. Set "
                "ranks, or the script's own argument for it."
            )
        self.rank = rank
        self.positions.open(rank, world_size)

    def inside(self, operation: str) -> AbstractContextManager[None]:
        return self.positions.inside(operation)

    def on_set_up(self) -> None:
        if not (self.step or self.update.calls):
            self._unseen.restart()

    def sync(self, model: str, shards: dict[str, Shard], is_training: bool) -> None:
        evidence, files = self.update.evidence, []
        # Apart, so that frozen weights are written once.
        for is_trained in (True, False):
            group = {name: s for name, s in shards.items() if s.held.requires_grad == is_trained}
            hashes = {name: fingerprint(shard.weights.values) for name, shard in group.items()}
            files.append(self._post_weights((model, is_trained), group, hashes))
            for name, shard in group.items():
                if is_training and shard.weights.is_whole and not (shard.is_buffer or shard.is_sharded):
                    evidence.weights[name] = hashes[name]
                    evidence.may_differ += [] if is_trained else [name]
        self._inputs.weights[model] = files
        self._types |= {shard.held.dtype for shard in shards.values() if shard.held.requires_grad}

    def on_call(self, call: Call) -> dict[str, Tensor]:
        name = call_name(call.name, call.is_training)
        self._loaders.on_call(call.is_training)
        if not call.is_training:
            if len(self._inputs.events.get((self.update.passes, name), ())) >= _MOST_CALLS_WITHOUT_GRADIENTS:
                return {}
        else:
            if sum(tensor.numel() for tensor in call.tensors.values()) >= LEAST_ELEMENTS:
                self.update.evidence.inputs.append(tuple(map(fingerprint, call.tensors.values())))
        self._keep(name, call.rows, call.tensors)
        return {}

    def on_output(self, module: nn.Module, output: Any) -> None:
        self._types |= {tensor.dtype for tensor in tensors_in(output)}

    def on_dropout(self) -> None:
        self.update.dropout_state = self.update.dropout_state or self.guarded(generators.torch_state)

    def on_draw(self, operation: str, draw: Callable[[], Tensor]) -> Tensor:
        if not self.optimizers:  # the script is still making its model and its data
            return draw()
        with self.paused(), self._unseen.handed_over():
            drawn = draw()
        self.guarded(self._keep, draw_name(operation), 0, {"": drawn})
        return drawn

    def on_target(self, operation: str, prediction: Tensor, target: Tensor) -> Tensor:
        self.guarded(self._keep, f"the target of {operation}", 0, {"": target})
        return target

    def on_batch_norm(self, normalize: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        self._inputs.batch_norms |= {self.models.name_of(module) for module in self.callers[-1:]}
        return normalize(batch)

    def on_backward(self, loss: Tensor | None) -> None:
        self._loaders.on_backward()
        if loss is not None and is_ordinary(loss) and loss.numel() == 1 and not loss.is_complex():
            self.update.evidence.loss = Loss(value=float(loss))

    def on_gradients(self, shards: dict[str, Shard], optimizer: Any, is_writable: bool) -> None:
        update, pieces = self.update, {}
        for name, shard in shards.items():
            if shard.is_sharded:
                update.shards[name] = shard.weights.start, shard.weights.values.numel()
            if piece := shard.gradient_piece:
                piece = piece._replace(values=piece.values.to_dense())
                update.evidence.gradients[name] = fingerprint(piece.values)
                if self._posts(shard):
                    pieces[name] = piece
        update.evidence.rates = [float(group.get("lr", 0)) for group in update.hyperparameters]
        if not self.mailbox.has(RELEASED):
            self.mailbox.post(f"{self.step}/{self.name}.gradients", pieces)

    def on_step_end(self) -> None:
        if self.rank < 0:
            raise Unwatchable("the script trains without calling init_process_group, so it has no ranks.")
        self.positions.updates += 1
        update, inputs = self.update, self._inputs
        self._inputs, self._bytes = Inputs(), 0
        update.batches = self._loaders.take(inputs)
        update.evidence.step, update.evidence.passes = self.step, update.passes
        update.unseen_randomness |= self._unseen.take()
        update.roundoff, update.compression = self._roundoff(), self._compression
        update.frameworks, update.world_size = frameworks(), dist.get_world_size()
        self._world_size = update.world_size
        if self.step >= self.spec.steps and self.rank == 0:
            self.mailbox.post(f"{LATER}.{self.step - self.spec.steps}", update.batches)
        if self.mailbox.has(RELEASED):
            return
        self.mailbox.post(f"{self.step}/{self.name}.inputs", inputs)
        self.mailbox.post(f"{self.step}/{self.name}", update)
        with self.inside(FOR_TWIN):
            wait_until(lambda: not self.mailbox.has(str(self.step - 1)) or self.mailbox.has(RELEASED))
        while self._superseded:
            self.mailbox.remove(self._superseded.pop())

    def on_end(self) -> None:
        """The script is exiting. It ends only after the listing, lest an error look like a hang."""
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
        listed, seconds = None, time_allowed(self.spec.timeout)
        has_crashed = self.step < self.spec.steps and hasattr(sys, "last_value")
        # A launch in float32 follows one that has judged the data.
        if not (self.spec.strategy.in_float32 or has_crashed):
            with suppress(Exception):  # the verdict then says that the epoch was not judged
                self.mailbox.post(f"{DATASETS}.{self.name}", digests := self._loaders.dataset_digests())
                has_indices = any(digests.values())
                by_index = known_by_index(self.mailbox, self._world_size, seconds) if has_indices else set()
                listed = self._loaders.list_epochs(by_index, seconds)
        self.mailbox.post(f"{EPOCHS}.{self.name}", listed)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        with self.paused():
            with self._unseen.handed_over():
                yield
            self.on_set_up()

    def _keep(self, name: str, rows: int, tensors: dict[str, Tensor]) -> None:
        tensors = {
            place: t for place, t in tensors.items() if is_ordinary(t) and is_dense(t) and not t.is_meta
        }
        self._bytes += sum(tensor.nbytes for tensor in tensors.values())
        if self._bytes > _MOST_BYTES_A_STEP:
            self.update.unseen_randomness.add("more than 1 GiB of inputs and draws")
            return
        with suppress(RuntimeError):  # under vmap they have no memory of their own
            copies = {place: tensor.detach().to("cpu", copy=True) for place, tensor in tensors.items()}
            list(map(Tensor.data_ptr, copies.values()))
            self._inputs.events.setdefault((self.update.passes, name), []).append(Event(rows, copies))

    def _post_weights(self, key: tuple[str, bool], shards: dict[str, Shard], hashes: dict[str, int]) -> str:
        file, posted = self._posted.get(key, ("", None))
        if hashes != posted and not self.mailbox.has(RELEASED):
            self._superseded += [file] if file else []
            file = f"weights/{self.name}.{next(self._serials)}"
            self.mailbox.post(file, {name: s.weights for name, s in shards.items() if self._posts(s)})
            self._posted[key] = file, hashes
        return file

    def _posts(self, shard: Shard) -> bool:
        """Rank 0 speaks for all where each has the whole tensor."""
        return shard.is_sharded or self.rank == 0

    def _register_comm_hook(self, original: Callable[..., None], ddp: Any, state: Any, hook: Any) -> None:
        name = getattr(hook, "__name__", "")
        if any(word in name.lower() for word in ("compress", "powersgd", "quantization")):
            self._compression = name
            self._types |= {dtype for word, dtype in COMPRESSIONS.items() if dtype and word in name}
        original(ddp, state, hook)

    def _roundoff(self) -> float:
        roundoffs = [unit_roundoff(dtype) for dtype in self._types if dtype.is_floating_point]
        return max([unit_roundoff(torch.float32), *roundoffs])
