"""The listener in the twin. It follows the ranks a step behind, and makes each of their updates anew.

It takes the ranks' weights and inputs, computes its own gradient, and notes how far theirs is from it. It
then takes their gradient and hyperparameters too, so that its update must be theirs as well.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from bench.probe.hooks import Unwatchable
from bench.probe.shards import Piece, Shard, assemble
from bench.verify.evidence.twin import TensorError, TwinUpdate
from bench.verify.sketch import real, sketch
from bench.verify.twin.loader_feeding import Feed
from bench.verify.twin.protocol import EPOCHS, ListenerSpec, Side
from bench.verify.twin.twin_data import TwinData
from bench.verify.twin.updates import LOOSE, UpdateListener

# The control's weights are disturbed by one rounding of the coarsest type, or by this much if that is more.
_LEAST_DISTURBANCE = 2.0**-18


class Twin(UpdateListener):
    """Makes one process train on all the ranks' samples. As the control, it also disturbs the weights."""

    update: TwinUpdate

    def __init__(self, spec: ListenerSpec) -> None:
        super().__init__(spec, spec.side, TwinUpdate())
        self._feed = Feed(self)
        self.data = TwinData(self, self._feed)
        self._has_same_state = True
        self._after_update = ExitStack()  # puts the twin's own hyperparameters back

    def joining(self, rank: int, world_size: int) -> AbstractContextManager[None]:
        """Return the context in which the script joins its process group."""
        if world_size > 1:
            self.give_up(
                f"the twin asked for {world_size} ranks as well. Give it the script's own argument for one "
                'rank, as in twin_args="--world-size 1".'
            )
        return nullcontext()

    def _pieces(self, files: Iterable[str]) -> dict[str, list[Piece]]:
        """Return the ranks' pieces of each tensor in some files, and none for any other name."""
        pieces = defaultdict(list)
        for file in files:
            for name, piece in self.mailbox.read(file).items():
                pieces[name].append(piece)
        return pieces

    # Its inputs.

    def sync(self, model: str, shards: dict[str, Shard], is_training: bool) -> None:
        ranks = self._feed.present().inputs
        if model not in ranks[0].weights:
            if is_training and shards:
                self.update.doubt(f"the ranks did not use {model} on this step")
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
        has_been_trained = self.spec.side == Side.TWIN and self.step and shard.held.requires_grad
        if has_been_trained and not torch.equal(own.flatten(), given.to(own).flatten()):
            self.update.replaced_weights.setdefault(name, (sketch(own), sketch(given)))
        if self.spec.side == Side.CONTROL and given.is_floating_point() and not shard.is_buffer:
            size = max(_LEAST_DISTURBANCE, self._feed.present().updates[0].roundoff)
            generator = torch.Generator().manual_seed(self.step + given.numel())
            noise = torch.randn(given.shape, generator=generator)
            given = (real(given) * noise.mul_(size).add_(1)).to(given.dtype)
        shard.write(given)

    def on_pass_end(self, loss: Tensor | None) -> None:
        self.data.on_pass_end()

    # Its update.

    def on_gradients(self, shards: dict[str, Shard], optimizer: Any, is_writable: bool) -> None:
        ranks = self._feed.present().updates
        if ranks[0].was_skipped:
            optimizer.zero_grad()  # so that its state stays as the ranks' does
            return
        theirs = self._pieces(f"{self.step}/rank{rank}.gradients" for rank in range(len(ranks)))
        if theirs.keys() - shards.keys():
            self.update.doubt("the twin's optimizer does not hold what the ranks' does")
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
        theirs, groups = self._feed.present().updates[0].hyperparameters, optimizer.param_groups
        if len(theirs) != len(groups):
            return False
        for group, own, given in zip(groups, self.update.hyperparameters, theirs, strict=True):
            other = {key: value for key, value in given.items() if own.get(key, value) != value}
            self._after_update.callback(group.update, {key: group[key] for key in other})
            group.update(other)
        return True

    def on_step_end(self) -> None:
        update = self.update
        ranks = self._feed.present().updates
        self._after_update.close()
        self.data.on_step_end()
        self._has_same_state &= ranks[0].was_skipped or not update.was_skipped
        update.has_same_state = self._has_same_state
        self.mailbox.post(f"{self.step}/{self.name}", update)
        del self._feed.steps[self.step]

    # After the steps.

    def after_last_step(self) -> None:
        self.end()
        self.halt()

    def on_end(self) -> None:
        """If the ranks have ended too, list the epochs that one process would have had."""
        listed = {}
        is_wanted = self.spec.side == Side.TWIN and not self.spec.strategy.in_float32
        if is_wanted and (self.step == self.spec.steps or not self._feed.read(self.step)):
            with suppress(Exception):  # the verdict then says that the epoch was not judged
                listed = self._feed.list_epochs()
        self.mailbox.post(f"{EPOCHS}.{self.name}", listed)


def _norm(tensor: Tensor | None) -> float:
    return 0.0 if tensor is None else float(real(tensor).norm())
