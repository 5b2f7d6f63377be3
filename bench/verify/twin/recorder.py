"""The listener in each rank of a check. It posts all that the twin needs to make each update again.

Until the last step it changes nothing, apart from switching dropout off. After that it lists the epoch, and
may cut it short so that the next one is seen to begin.
"""

import itertools
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from bench.errors import plural
from bench.probe import frames, libraries, parallelized
from bench.probe.arrangement import arrangement_of
from bench.probe.hooks import BackwardPass, Hook, Unwatchable
from bench.probe.mailbox import END, wait_until
from bench.probe.shards import is_ordinary
from bench.system.patching import around
from bench.system.tensors import fingerprint, tensors_in
from bench.verify.bounds import COMPRESSIONS, unit_roundoff
from bench.verify.evidence import Loss
from bench.verify.evidence.twin import RankUpdate, Rehearsal
from bench.verify.twin import optimizers, protocol
from bench.verify.twin.protocol import RELEASED, Inputs
from bench.verify.twin.rank_data import RankData
from bench.verify.twin.replica import ReplicaHashes
from bench.verify.twin.updates import UpdateListener
from bench.verify.twin.weights import Shards, Use

_GOING_ON = (
    "Lockstep: the steps are compared. The epoch is now cut short, to see how the next begins, so an error "
    "below need not be the script's."
)


class Recorder(UpdateListener):
    """Records one rank's weights, inputs, random draws and gradients, step by step."""

    update: RankUpdate
    data: RankData

    def __init__(self, spec: protocol.ListenerSpec) -> None:
        super().__init__(spec, "rank-1", RankUpdate())
        self._rank = -1  # until the script joins its process group
        self._world_size = 0
        self._inputs = Inputs()
        self.data = RankData(self)
        self._dtypes: set[torch.dtype] = set()  # all that were computed in
        self._compression: str | None = None
        # By model and whether they are trained, the last file of weights and the hashes of its tensors.
        self._posted: dict[tuple[str, bool], tuple[str, dict[str, int]]] = {}
        self._superseded: list[str] = []  # files that the twin may still need for its present step
        self._file_numbers = itertools.count()
        self._replica = ReplicaHashes()
        # Of this step:
        self._call_lines: list[tuple[str, ...]] = []  # the script's, at each call of a model with gradients
        self._rehearsal: Rehearsal | None = None
        self._has_set_up_since_pass = False

        self.positions.track_collectives()
        around(nn.parallel.DistributedDataParallel, "register_comm_hook")(self._register_comm_hook)

    def joining(self, rank: int, world_size: int) -> AbstractContextManager[None]:
        """Return the context in which the script joins its process group."""
        if world_size == 1 and "mpi4py.MPI" in sys.modules:
            self.give_up(
                "it finds its ranks through mpi4py, and a check has no MPI. Have it read RANK and WORLD_SIZE."
            )
        if world_size == 1 or not (self.spec.spawns or world_size == self.spec.ranks):
            self.give_up(
                f"the script asked for {plural(world_size, 'rank')}, and not ranks={self.spec.ranks}. Set "
                "ranks, or the script's own argument for it."
            )
        self._rank = rank
        self._world_size = world_size
        self.name = f"rank{rank}"
        self.positions.open(rank, world_size)
        return self.positions.inside("init_process_group")

    # The inputs of a step.

    def sync(self, model: str, shards: Shards, use: Use) -> None:
        self._inputs.weights[model] = []
        # Frozen weights have a file of their own, so that they are written once.
        for is_trained in (True, False):
            group = {name: shard for name, shard in shards.items() if shard.held.requires_grad == is_trained}
            hashes = {name: fingerprint(shard.weights.values) for name, shard in group.items()}
            self._inputs.weights[model].append(self._post_weights((model, is_trained), group, hashes))
            self._replica.on_sync(group, hashes, is_evaluation=use == Use.EVALUATION)
        self._dtypes |= {shard.held.dtype for shard in shards.values() if shard.held.requires_grad}

    def _post_weights(self, key: tuple[str, bool], shards: Shards, hashes: dict[str, int]) -> str:
        """Return the file that holds these weights, and write it if they have changed.

        Where each rank has all of a tensor, only rank 0 posts it.
        """
        file, posted = self._posted.get(key, ("", None))
        if hashes != posted and not self.mailbox.has(RELEASED):
            if file:
                self._superseded.append(file)
            file = f"weights/{self.name}.{next(self._file_numbers)}"
            self.mailbox.post(
                file, {name: s.weights for name, s in shards.items() if s.is_sharded or not self._rank}
            )
            self._posted[key] = file, hashes
        return file

    def during_call(self, module: nn.Module) -> AbstractContextManager[object]:
        if id(module) not in self._replica.called and self.models.are_built:
            self.guarded(self._replica.on_first_call, module)
        return super().during_call(module)

    def after_call(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self.is_on and torch.is_grad_enabled() and self.models.are_built:
            with self.as_ours():
                self._dtypes |= {tensor.dtype for tensor in tensors_in(output)}

    # Rehearsals.

    def on_new_module(self, module: nn.Module) -> None:
        super().on_new_module(module)
        self._has_set_up_since_pass |= isinstance(module, nn.parallel.DistributedDataParallel)

    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        super().on_new_optimizer(optimizer)
        self._has_set_up_since_pass = True

    def before_training_call(self) -> None:
        """Begin the step anew if the script has discarded its passes so far, and now calls from elsewhere.

        A pass that has moved the weights is no rehearsal, though. Sharpness-aware minimization makes such.
        """
        if frames.is_in_pipeline():
            raise Unwatchable("it uses pipeline parallelism. Only data parallelism can be checked.")
        lines = frames.script_lines()
        is_elsewhere = self.update.passes and self._call_lines and lines not in self._call_lines
        is_discarded = self._weights.is_setting_up and is_elsewhere and self._weights.have_no_gradient()
        if is_discarded and (self._has_set_up_since_pass or not self._weights.have_changed()):
            earlier = self._rehearsal.passes if self._rehearsal else 0
            self._rehearsal = Rehearsal(self._call_lines[0], earlier + self.update.passes)
            self._begin_step()
            self._weights.forget()
            self._passes[-1].clear()
            self._replica = ReplicaHashes()
            self.data.forget_passes()
        self._call_lines.append(lines)

    # Its results.

    @contextmanager
    def during_backward(self) -> Iterator[None]:
        """End the pass only with its exchange, so that a hang or an error in that is seen as the script's."""
        with super().during_backward():
            yield
            parallelized.wait_for_exchanges()

    def on_pass_end(self, backward: BackwardPass) -> None:
        self.data.on_pass_end()
        self._replica.on_pass_end()
        self._has_set_up_since_pass = False
        loss = next(filter(torch.is_tensor, backward.outputs), None)
        if loss is not None and is_ordinary(loss) and loss.numel() == 1 and not loss.is_complex():
            scale = backward.scaler.get_scale() if backward.scaler else 1
            self.update.evidence.loss = Loss(value=float(loss) / scale)

    def _register_comm_hook(self, original: Hook, ddp: Any, state: Any, hook: Any) -> None:
        name = getattr(hook, "__name__", "")
        if any(word in name.lower() for word in ("compress", "powersgd", "quantization")):
            self._compression = f"DDP's {name}"
            self._dtypes |= {dtype for word, dtype in COMPRESSIONS.items() if dtype and word in name}
        original(ddp, state, hook)

    def reads_gradients(self, optimizer: Optimizer, depth: int) -> bool:
        self.update.step_depth = depth
        return True

    def on_gradients(self, shards: Shards, optimizer: Any, is_writable: bool) -> None:
        update = self.update
        if not self._has_stepped_in_pass:
            update.evidence.gradients, update.gradient_files = {}, 0
        if self._weights.is_setting_up:  # a broadcast may have followed a pass that we took for the step's
            self._replica.rehash(shards if is_writable else ())
        # Of equal gradients only rank 0's are needed. Whether the step exchanges shows only afterwards.
        posts_all = self._rank == 0 or (is_writable and optimizers.has_own_step(optimizer))
        pieces = {}
        for name, shard in shards.items():
            if shard.is_sharded:
                update.shards[name] = shard.weights.start, shard.weights.values.numel()
            if shard.gradient is not None:
                dense = shard.gradient.to_dense()
                update.evidence.gradients[name] = fingerprint(dense)
                if posts_all or shard.is_sharded:
                    pieces[name] = shard.weights._replace(values=dense)
        update.evidence.rates = [float(group.get("lr", 0)) for group in update.hyperparameters]
        if not self.mailbox.has(RELEASED):
            self.mailbox.post(f"{self.step}/{self.name}.gradients.{update.gradient_files}", pieces)
        update.gradient_files += 1

    def on_updated(self, shards: Shards, optimizer: Optimizer) -> None:
        if optimizers.has_own_step(optimizer):
            whole = {name: shard for name, shard in shards.items() if not shard.is_sharded}
            self.update.updated |= {name: fingerprint(shard.weights.values) for name, shard in whole.items()}

    def on_step_end(self) -> None:
        if self._rank < 0:
            raise Unwatchable("the script trains without calling init_process_group, so it has no ranks.")
        self.positions.updates += 1
        update = self.update
        inputs, self._inputs = self._inputs, Inputs()
        replica, self._replica = self._replica, ReplicaHashes()
        replica.fill_in(update, self.models.held_parameters(), self._reached)
        update.rehearsal, self._rehearsal = self._rehearsal, None
        self._call_lines.clear()
        update.evidence.step = self.step
        update.evidence.passes = update.passes
        self.data.on_step_end()
        update.strategies = parallelized.strategies()
        for strategy in (each for each in update.strategies if each.is_method):
            raise Unwatchable(
                f"the script trains under {strategy.backend}, which is not meant to train what one process "
                'would. To check the rest of it, use backend="bucketed".'
            )
        if libraries.compression() or any(strategy.is_compressed for strategy in update.strategies):
            self._compression = libraries.compression() or "the compression to float16"
            self._dtypes.add(torch.float16)
        update.roundoff = max(unit_roundoff(d) for d in {torch.float32, *self._dtypes} if d.is_floating_point)
        update.compression = self._compression
        update.frameworks = frames.calling_frameworks()
        update.arrangement = arrangement_of(self._weights.trained.values(), self.models.optimizers())
        update.world_size = self._world_size
        if self.step >= self.spec.steps and self._rank == 0:
            self.mailbox.post(f"{protocol.LATER}.{self.step - self.spec.steps}", update.batches)
        if self.mailbox.has(RELEASED):
            return
        self.mailbox.post(f"{self.step}/{self.name}.inputs", inputs)
        self.mailbox.post(f"{self.step}/{self.name}", update)
        with self.positions.inside(protocol.FOR_TWIN, uses_gpu=False):
            wait_until(lambda: not self.mailbox.has(str(self.step - 1)) or self.mailbox.has(RELEASED))
        while self._superseded:
            self.mailbox.remove(self._superseded.pop())

    # After the steps.

    def on_end(self) -> None:
        # The end is posted only after the listing, lest an error in the script look like a hang.
        if self.step < self.spec.steps:
            self.data.post_epochs(self._world_size)
            self.mailbox.post(f"{END}.{self.name}", (self.step,))

    def after_last_step(self) -> None:
        """Wait here, unless the launcher wants to see how the script begins its next epoch."""
        self.mailbox.post(f"{END}.{self.name}", (self.step,))
        self.guarded(self.data.post_epochs, self._world_size)
        wait_until(lambda: self.mailbox.has(protocol.GO_ON))
        print(_GOING_ON, file=sys.stderr)
        self.data.cut_short()
