"""The listener in the twin. It follows the ranks a step behind, and makes each of their updates anew.

It takes the ranks' weights and inputs, computes its own gradient, and notes how far theirs is from it. It
then takes their gradient and hyperparameters too, so that its update must be theirs as well.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bench.errors import plural
from bench.probe.hooks import Unwatchable
from bench.probe.mailbox import END, wait_until
from bench.probe.shards import Piece, Shard, assemble
from bench.system.tensors import tensors_in
from bench.verify.evidence.twin import RankUpdate, TensorError, TwinUpdate
from bench.verify.sketch import real, sketch
from bench.verify.twin.handover import Handover
from bench.verify.twin.layout import RowLayout, Source
from bench.verify.twin.listing import known_by_index, time_allowed
from bench.verify.twin.loader_feeding import LoaderFeeding
from bench.verify.twin.protocol import DATASETS, EPOCHS, Inputs, ProbeSpec, Side, draw_name
from bench.verify.twin.updates import LOOSE, ModelCall, UpdateListener

# The control's weights are disturbed by one rounding of the coarsest type, or by this much if that is more.
_LEAST_DISTURBANCE = 2.0**-18
_REPLACED = (
    "The twin was handed the ranks' inputs where they enter the model, so what the script does to a batch "
    "before that was not compared."
)


class RanksStep(NamedTuple):
    """What the ranks posted of one step, by rank, and how far the twin has got with their inputs."""

    updates: list[RankUpdate]
    inputs: list[Inputs]
    handover: Handover


class Twin(UpdateListener):
    """Makes one process train on all the ranks' samples. As the control, it also disturbs the weights."""

    update: TwinUpdate

    def __init__(self, spec: ProbeSpec) -> None:
        super().__init__(spec)
        self.update = TwinUpdate()
        self._loaders = LoaderFeeding(self)
        self._steps_read: dict[int, RanksStep] = {}
        self._loaded_sizes: list[int] = []  # the ranks' shares of the last batch from a loader
        self._has_same_state = True
        self._model_gives_loss = False  # in this step
        self._own_hyperparameters: list[tuple[dict[str, Any], dict[str, Any]]] = []  # with their groups

    @property
    def name(self) -> str:
        return self.spec.side

    def install(self, modes: Sequence[TorchFunctionMode]) -> None:
        super().install(modes)
        self._loaders.install()

    def on_process_group(self, rank: int, world_size: int) -> None:
        if world_size > 1:
            self.give_up(
                f"the twin asked for {world_size} ranks as well. Give it the script's own argument for one "
                'rank, as in twin_args="--world-size 1".'
            )

    # The ranks' steps.

    def ranks(self) -> RanksStep:
        """Wait for the ranks to make the present step. If they end before it, the twin ends here."""
        if not self.read(self.step):
            self.after_last_step()
        return self._steps_read[self.step]

    def read(self, step: int) -> bool:
        """Wait for the ranks to make a step, and queue its batches. Return False if they end before it."""
        mailbox = self.mailbox

        def arrives(rank: int) -> bool:
            wait_until(lambda: mailbox.has(f"{step}/rank{rank}") or mailbox.has(f"{END}.rank{rank}"))
            return mailbox.has(f"{step}/rank{rank}")

        if step in self._steps_read:
            return True
        if not arrives(0):
            return False
        ranks = range(mailbox.read(f"{step}/rank0").world_size)
        if not all(map(arrives, ranks)):
            return False
        with self.paused():
            updates = [mailbox.read(f"{step}/rank{rank}") for rank in ranks]
            inputs = [mailbox.read(f"{step}/rank{rank}.inputs") for rank in ranks]
        handover = Handover(inputs, [update.passes for update in updates], self.spec.strategy.interleaved)
        self._steps_read[step] = RanksStep(updates, inputs, handover)
        self._loaders.add(updates, inputs)
        return True

    def _pieces(self, files: Iterable[str]) -> dict[str, list[Piece]]:
        """Return the ranks' pieces of each tensor in some files, and none for any other name."""
        pieces = defaultdict(list)
        for file in files:
            for name, piece in self.mailbox.read(file).items():
                pieces[name].append(piece)
        return pieces

    # Its inputs.

    def sync(self, model: str, shards: dict[str, Shard], is_training: bool) -> None:
        ranks = self.ranks()
        if model not in ranks.inputs[0].weights:
            if is_training and shards:
                ranks.handover.doubt(f"the ranks did not use {model} on this step")
            return
        theirs = self._pieces(file for inputs in ranks.inputs for file in inputs.weights.get(model, ()))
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
        has_been_trained = self.spec.side == Side.TWIN and self.step and shard.held.requires_grad
        if has_been_trained and not torch.equal(own.flatten(), given.to(own).flatten()):
            self.update.replaced_weights.setdefault(name, (sketch(own), sketch(given)))
        if self.spec.side == Side.CONTROL and given.is_floating_point() and not shard.is_buffer:
            size = max(_LEAST_DISTURBANCE, self.ranks().updates[0].roundoff)
            noise = torch.randn(
                given.shape, generator=torch.Generator().manual_seed(self.step + given.numel())
            )
            given = (real(given) * noise.mul_(size).add_(1)).to(given.dtype)
        shard.write(given)

    def on_loaded(self, sizes: list[int], asked_for: int | None) -> None:
        """A loader whose batch size is `asked_for` has given the ranks' batches of these sizes as one."""
        self._loaded_sizes = sizes
        self.update.is_enlarged |= sum(sizes) > (asked_for or sizes[0])

    def on_starved(self) -> None:
        """A loader is asked for a batch that the ranks have not had."""
        self._relaunch_interleaved()
        self.give_up("the twin needs more batches for a step than all the ranks together.")

    def on_inputs(self, call: ModelCall) -> dict[str, Tensor]:
        return self.ranks().handover.call(call, has_loaded=bool(self._loaded_sizes))

    def on_output(self, output: Any) -> None:
        if len(self.callers) == 1:
            self._model_gives_loss |= any(t.requires_grad and not t.dim() for t in tensors_in(output))

    def on_draw(self, operation: str, draw: Callable[[], Tensor]) -> Tensor:
        own = draw()
        if own.is_meta:
            return own
        name, is_training = draw_name(operation), torch.is_grad_enabled()
        # Like dropout's, the masks of stochastic depth are a matter for a note.
        layer = type(self.callers[-1]).__name__ if self.callers else ""
        is_mask = "bernoulli" in operation or "drop" in layer.lower()
        given = self.guarded(lambda: self.ranks().handover.draw(name, own, is_training, is_mask))
        return own if given is own else self.guarded(own.copy_, given)

    def on_target(self, loss: str, prediction: Tensor, target: Tensor) -> Tensor:
        return self.ranks().handover.target(loss, prediction, target)

    def on_batch_norm(self, normalize: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        """Normalize each rank's share of the batch by its own statistics, as under DDP."""
        ranks = self.ranks()
        module = self.models.name_of(self.callers[-1]) if self.callers else ""
        if module not in ranks.inputs[0].batch_norms:
            return normalize(batch)
        loaded = {Source(0, rank): size for rank, size in enumerate(self._loaded_sizes)}
        shares = (ranks.handover.layout or RowLayout.joined(loaded)).shares(len(batch))
        if not shares and torch.is_grad_enabled():
            ranks.handover.doubt(f"the ranks' shares of the batch of {module} could not be told apart")
        if len(shares) < 2:
            return normalize(batch)
        shares = [share.to(batch.device) for share in shares]
        result = torch.cat([normalize(batch[share]) for share in shares])[torch.cat(shares).argsort()]
        if not self.step and torch.is_grad_enabled():  # a note says how much that matters
            with torch.no_grad():
                whole = real(normalize(batch))
                change = float((real(result) - whole).norm() / whole.norm()), module
            if whole.any():
                self.update.batch_norm = max(change, self.update.batch_norm or change)
        return result

    def on_pass_end(self, loss: Tensor | None) -> None:
        handover = self.ranks().handover
        handover.end_pass()
        if self.update.passes > handover.passes_needed > 0:
            self._relaunch_interleaved()

    def _relaunch_interleaved(self) -> None:
        """Start again with a pass for each of every rank's, since the script accumulates more alone."""
        if not (self.spec.strategy.interleaved or self.step):
            self.relaunch(interleaved=True)

    # Its update.

    def on_gradients(self, shards: dict[str, Shard], optimizer: Any, is_writable: bool) -> None:
        ranks = self.ranks()
        if ranks.updates[0].was_skipped:
            optimizer.zero_grad()  # so that its state stays as the ranks' does
            return
        theirs = self._pieces(f"{self.step}/rank{rank}.gradients" for rank in range(len(ranks.updates)))
        if theirs.keys() - shards.keys():
            ranks.handover.doubt("the twin's optimizer does not hold what the ranks' does")
        for name, shard in shards.items():
            given = assemble(theirs[name]) if theirs[name] else None
            self.update.errors[name] = self._take_gradient(shard.gradient, given, is_writable)
        self._has_same_state &= is_writable and self._take_hyperparameters(optimizer)

    def _take_gradient(self, own: Tensor | None, given: Tensor | None, is_writable: bool) -> TensorError:
        """Return how far the ranks' gradient is from the twin's, and put it in its place."""
        if own is None or given is None:
            self._has_same_state &= own is given
            return TensorError(max(_norm(given), _norm(own)), _norm(own))
        given = given.to(own.device).view(own.shape)
        error = TensorError(_norm(real(given) - real(own)), _norm(own))
        if is_writable and not own.is_sparse:
            own.copy_(given)
        return error

    def _take_hyperparameters(self, optimizer: Any) -> bool:
        """Give the optimizer the ranks' rates and the like for one update. Return whether they fit."""
        theirs, groups = self.ranks().updates[0].hyperparameters, optimizer.param_groups
        if len(theirs) != len(groups):
            return False
        for group, own, given in zip(groups, self.update.hyperparameters, theirs, strict=True):
            other = {key: value for key, value in given.items() if own.get(key, value) != value}
            self._own_hyperparameters.append((group, {key: group[key] for key in other}))
            group.update(other)
        return True

    def on_step_end(self) -> None:
        update = self.update
        ranks, _, handover = self.ranks()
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
        handover.report_to(update)
        self._has_same_state &= ranks[0].was_skipped or not update.was_skipped
        update.has_same_state = self._has_same_state
        update.slices_batches = self._loaders.slices_batches
        self.mailbox.post(f"{self.step}/{self.name}", update)
        del self._steps_read[self.step]
        self._model_gives_loss = False

    # After the steps.

    def after_last_step(self) -> None:
        self.end()
        self.halt()

    def on_end(self) -> None:
        """If the ranks have ended too, list the epochs that one process would have had."""
        mailbox = self.mailbox

        def ranks_listed_all(series: int) -> bool:
            wait_until(lambda: mailbox.has(f"{EPOCHS}.rank0"))
            theirs = mailbox.read(f"{EPOCHS}.rank0") or {}
            return series in theirs and theirs[series].is_whole

        listed = {}
        is_wanted = self.spec.side == Side.TWIN and not self.spec.strategy.in_float32
        if is_wanted and (self.step == self.spec.steps or not self.read(self.step)):
            wait_until(lambda: mailbox.has(f"{DATASETS}.rank0"))
            wanted = mailbox.read(f"{DATASETS}.rank0")
            seconds = time_allowed(self.spec.timeout)
            by_index = known_by_index(mailbox, self._loaders.world_size, seconds)
            with suppress(Exception):  # the verdict then says that the epoch was not judged
                listed = self._loaders.list_epochs(wanted, by_index, seconds, ranks_listed_all)
        mailbox.post(f"{EPOCHS}.{self.name}", listed)


def _norm(tensor: Tensor | None) -> float:
    return 0.0 if tensor is None else float(real(tensor).norm())
