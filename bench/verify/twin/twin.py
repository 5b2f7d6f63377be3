"""The probe in the twin. It follows the ranks a step behind, and makes each of their updates anew."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bench.errors import plural
from bench.system.tensors.batches import tensors_in
from bench.verify.twin.handover import Handover
from bench.verify.twin.inputs import Inputs, draw_name
from bench.verify.twin.layout import Layout, Source
from bench.verify.twin.listing import known_by_index, time_allowed
from bench.verify.twin.loader_feeding import LoaderFeeding
from bench.verify.twin.mailbox import DATASETS, END, EPOCHS, wait_until
from bench.verify.twin.messages import ProbeSpec, RankUpdate, Side, TensorError, TwinUpdate
from bench.verify.twin.operations import Operations
from bench.verify.twin.probe import LOOSE, Call, Probe
from bench.verify.twin.shards import Piece, Shard, assemble
from bench.verify.twin.sketch import real, sketch
from bench.verify.watch.rendezvous import Unwatchable

# The control's weights are disturbed by one rounding of the coarsest type, or by this much if that is more.
_LEAST_DISTURBANCE = 2.0**-18
_REPLACED = (
    "The twin was handed the ranks' inputs where they enter the model, so what the script does to a batch "
    "before that was not compared."
)


class Twin(Probe):
    update: TwinUpdate

    def __init__(self, spec: ProbeSpec) -> None:
        super().__init__(spec)
        self.update = TwinUpdate()
        self._loaders = LoaderFeeding(self, spec.strategy.interleaved)
        self._steps_read: dict[int, tuple[list[RankUpdate], list[Inputs]]] = {}
        self._handover: Handover | None = None
        self._loaded_sizes: list[int] = []
        self._has_same_state, self._model_gives_loss = True, False
        self._own_hyperparameters: list[tuple[dict[str, Any], dict[str, Any]]] = []

    @property
    def name(self) -> str:
        return self.spec.side

    def install(self, modes: Sequence[TorchFunctionMode]) -> None:
        super().install([*modes, Operations(self)])
        self._loaders.install()

    def on_process_group(self, rank: int, world_size: int) -> None:
        if world_size > 1:
            self.give_up(
                f"the twin asked for {world_size} ranks as well. Give it the script's own argument for one "
                'rank, as in twin_args="--world-size 1".'
            )

    # The ranks' steps.

    def ranks_inputs(self) -> list[Inputs]:
        if not self._read(self.step):
            self._end()
            self.halt()
        return self._steps_read[self.step][1]

    def look_ahead(self) -> None:
        self._read(self.step + 1)

    @property
    def _ranks(self) -> list[RankUpdate]:
        self.ranks_inputs()
        return self._steps_read[self.step][0]

    @property
    def handover(self) -> Handover:
        if self._handover is None:
            passes = [update.passes for update in self._ranks]
            self._handover = Handover(self.ranks_inputs(), passes, self.spec.strategy.interleaved)
        return self._handover

    def _read(self, step: int) -> bool:
        """Wait for the ranks to make that step. False if they end before it."""
        mailbox = self.mailbox

        def arrives(rank: int) -> bool:
            wait_until(lambda: mailbox.has(f"{step}/rank{rank}") or mailbox.has(f"{END}.rank{rank}"))
            return mailbox.has(f"{step}/rank{rank}")

        if step not in self._steps_read:
            if not (
                arrives(0) and all(map(arrives, ranks := range(mailbox.read(f"{step}/rank0").world_size)))
            ):
                return False
            with self.paused():
                updates = [mailbox.read(f"{step}/rank{rank}") for rank in ranks]
                inputs = [mailbox.read(f"{step}/rank{rank}.inputs") for rank in ranks]
            self._steps_read[step] = updates, inputs
            self._loaders.add(updates, inputs)
        return True

    def _pieces(self, files: Iterable[str]) -> dict[str, list[Piece]]:
        pieces = defaultdict(list)
        for file in files:
            for name, piece in self.mailbox.read(file).items():
                pieces[name].append(piece)
        return pieces

    # Its inputs.

    def sync(self, model: str, shards: dict[str, Shard], is_training: bool) -> None:
        ranks = self.ranks_inputs()
        if model not in ranks[0].weights:
            if is_training and shards:
                self.handover.doubt(f"the ranks did not use {model} on this step")
            return
        theirs = self._pieces(file for inputs in ranks for file in inputs.weights.get(model, ()))
        for name, shard in shards.items():
            shape = theirs[name][0].shape if theirs[name] else None
            if shape == shard.weights.shape or (shape is not None and shard.is_buffer):
                self._replace_weights(name, shard, assemble(theirs[name]))
            elif shard.weights.values.numel() and not shard.is_buffer and model != LOOSE:
                raise Unwatchable(
                    f"the twin's {name} has the shape {shard.weights.shape}, and the ranks "
                    f"{f'have {shape}' if shape else 'lack it'}. Only data parallelism can be checked."
                )

    def _replace_weights(self, name: str, shard: Shard, given: Tensor) -> None:
        own = shard.weights.values
        is_trained = self.spec.side == Side.TWIN and self.step and shard.held.requires_grad
        if is_trained and not torch.equal(own.flatten(), given.to(own).flatten()):
            self.update.replaced_weights.setdefault(name, (sketch(own), sketch(given)))
        shard.write(self._disturbed(given, shard))

    def _disturbed(self, weights: Tensor, shard: Shard) -> Tensor:
        if self.spec.side != Side.CONTROL or shard.is_buffer or not weights.is_floating_point():
            return weights
        size = max(_LEAST_DISTURBANCE, self._ranks[0].roundoff)
        noise = torch.randn(
            weights.shape, generator=torch.Generator().manual_seed(self.step + weights.numel())
        )
        return (real(weights) * noise.mul_(size).add_(1)).to(weights.dtype)

    def on_loaded(self, sizes: list[int], asked_for: int | None) -> None:
        self._loaded_sizes = sizes
        self.update.is_enlarged |= sum(sizes) > (asked_for or sizes[0])

    def on_starved(self) -> None:
        self._relaunch_interleaved()
        self.give_up("the twin needs more batches for a step than all the ranks together.")

    def on_call(self, call: Call) -> dict[str, Tensor]:
        self.handover.has_loaded = bool(self._loaded_sizes)
        return self.handover.call(call)

    def on_output(self, module: nn.Module, output: Any) -> None:
        if len(self.callers) == 1:
            self._model_gives_loss |= any(t.requires_grad and not t.dim() for t in tensors_in(output))

    def on_dropout(self) -> None:
        pass

    def on_draw(self, operation: str, draw: Callable[[], Tensor]) -> Tensor:
        own = draw()
        if not self.optimizers or own.is_meta:
            return own
        name, is_training = draw_name(operation), torch.is_grad_enabled()
        # Like dropout's, the masks of stochastic depth are a matter for a note.
        is_mask = "bernoulli" in operation or any(
            "drop" in type(m).__name__.lower() for m in self.callers[-1:]
        )
        given = self.guarded(lambda: self.handover.draw(name, own, is_training, is_mask))
        return own if given is own else self.guarded(own.copy_, given)  # type: ignore[no-any-return]

    def on_target(self, operation: str, prediction: Tensor, target: Tensor) -> Tensor:
        given: Tensor = self.guarded(lambda: self.handover.target(operation, prediction, target))
        return given

    def on_batch_norm(self, normalize: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        """As under DDP, each rank's share has statistics of its own."""
        module = "".join(self.models.name_of(caller) for caller in self.callers[-1:])
        if module not in self.ranks_inputs()[0].batch_norms:
            return normalize(batch)
        layout = self.handover.layout
        layout = layout or Layout.joined({Source(0, rank): n for rank, n in enumerate(self._loaded_sizes)})
        if (shares := layout.shares(len(batch))) is None:
            if torch.is_grad_enabled():
                self.handover.doubt(f"the ranks' shares of the batch of {module} could not be told apart")
            return normalize(batch)
        if len(shares) == 1:
            return normalize(batch)
        shares = [share.to(batch.device) for share in shares]
        result = torch.cat([normalize(batch[share]) for share in shares])[torch.cat(shares).argsort()]
        if not self.step and torch.is_grad_enabled():
            with torch.no_grad():
                whole = real(normalize(batch))
                change = float((real(result) - whole).norm() / whole.norm()), module
            if whole.any():
                self.update.batch_norm = max(change, self.update.batch_norm or change)
        return result

    def on_backward(self, loss: Tensor | None) -> None:
        self.handover.end_pass()
        if self.update.passes > self.handover.passes_needed > 0:
            self._relaunch_interleaved()

    def _relaunch_interleaved(self) -> None:
        """Its code divides the accumulation by the number of ranks."""
        if not (self.spec.strategy.interleaved or self.step):
            self.relaunch(interleaved=True)

    # Its update.

    def on_gradients(self, shards: dict[str, Shard], optimizer: Any, is_writable: bool) -> None:
        if self._ranks[0].was_skipped:
            optimizer.zero_grad()  # so that its state stays as the ranks' does
            return
        theirs = self._pieces(f"{self.step}/rank{rank}.gradients" for rank in range(len(self._ranks)))
        if theirs.keys() - shards.keys():
            self.handover.doubt("the twin's optimizer does not hold what the ranks' does")
        for name, shard in shards.items():
            given, own = assemble(theirs[name]) if theirs[name] else None, shard.gradient
            if given is not None and own is not None:
                given = given.to(own.device).view(own.shape)
                error, norm = float((real(given) - real(own)).norm()), float(real(own).norm())
                if is_writable and not own.is_sparse:
                    own.copy_(given)
            else:
                error, norm = (0.0 if t is None else float(real(t).norm()) for t in (given, own))
                error, self._has_same_state = max(error, norm), self._has_same_state and given is own
            self.update.errors[name] = TensorError(error, norm)
        self._has_same_state &= is_writable and self._take_hyperparameters(optimizer)

    def _take_hyperparameters(self, optimizer: Any) -> bool:
        """With the ranks' gradients and rates, its update must be theirs."""
        theirs, groups = self._ranks[0].hyperparameters, optimizer.param_groups
        if len(theirs) != len(groups):
            return False
        for group, own, given in zip(groups, self.update.hyperparameters, theirs, strict=True):
            other = {key: value for key, value in given.items() if own.get(key, value) != value}
            self._own_hyperparameters.append((group, {key: group[key] for key in other}))
            group.update(other)
        return True

    def on_step_end(self) -> None:
        update, handover, ranks = self.update, self.handover, self._ranks
        while self._own_hyperparameters:
            group, own = self._own_hyperparameters.pop()
            group.update(own)
        if update.passes != handover.passes_needed:
            made = plural(update.passes, "backward pass")
            handover.doubt(f"the twin made {made} where the ranks made {handover.passes_needed}")
        if len({(rank.calls, rank.passes) for rank in ranks}) > 1:
            handover.doubt("the ranks did not all make the same passes")
        if handover.has_replaced:
            update.notes["replaced"] = _REPLACED
            if not self._model_gives_loss:
                handover.doubt("its inputs were replaced, and its loss may use others that could not be")
        for source in sorted({source for rank in ranks for source in rank.unseen_randomness}):
            handover.doubt_draw(f"the step draws from {source}, which cannot be handed over")
        self._has_same_state &= ranks[0].was_skipped or not update.was_skipped
        update.uncertain, update.has_same_state = handover.uncertain, self._has_same_state
        update.other_draw = handover.other_draw
        update.is_enlarged |= handover.is_enlarged
        update.slices_batches = self._loaders.slices_batches
        update.shared_draw, update.shared_mask = handover.shared_draw, handover.shared_mask
        self.mailbox.post(f"{self.step}/{self.name}", update)
        del self._steps_read[self.step]
        self._handover, self._model_gives_loss = None, False

    def on_end(self) -> None:
        """If the ranks have ended too, list the epochs that one process would have had."""
        mailbox, listed = self.mailbox, {}

        def ranks_ended(series: int) -> bool:
            wait_until(lambda: mailbox.has(f"{EPOCHS}.rank0"))
            theirs = mailbox.read(f"{EPOCHS}.rank0") or {}
            return series in theirs and theirs[series].is_whole

        is_wanted = self.spec.side == Side.TWIN and not self.spec.strategy.in_float32
        if is_wanted and (self.step == self.spec.steps or not self._read(self.step)):
            wait_until(lambda: mailbox.has(f"{DATASETS}.rank0"))
            wanted, seconds = mailbox.read(f"{DATASETS}.rank0"), time_allowed(self.spec.timeout)
            by_index = known_by_index(mailbox, self._loaders.world_size, seconds)
            with suppress(Exception):  # the verdict then says that the epoch was not judged
                listed = self._loaders.list_epochs(wanted, by_index, seconds, ranks_ended)
        mailbox.post(f"{EPOCHS}.{self.name}", listed)
