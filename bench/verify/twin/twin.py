"""The listener in the twin. It follows the ranks a step behind, and makes each of their updates anew.

It takes the ranks' weights and inputs, computes its own gradient, and notes how far theirs is from it. It
then takes their gradient and hyperparameters too, so that its update must be theirs as well.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from bench.probe import frames
from bench.probe.hooks import BackwardPass, Unwatchable
from bench.probe.shards import Piece, Shard, assemble
from bench.verify.evidence.twin import TensorError, TwinUpdate
from bench.verify.sketch import precise_sketch, real
from bench.verify.twin import in_step, optimizers
from bench.verify.twin.loader_feeding import Feed
from bench.verify.twin.protocol import EPOCHS, ListenerSpec, Side
from bench.verify.twin.twin_data import TwinData
from bench.verify.twin.updates import UpdateListener
from bench.verify.twin.weights import LOOSE, Shards, Use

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
        self._taken: set[str] = set()  # the tensors whose weights it has ever had from the ranks
        self._has_rehearsed = False  # in this step
        self._passes_to_rehearse = 0  # meanwhile it does not listen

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

    def sync(self, model: str, shards: Shards, use: Use) -> None:
        updates, ranks = self._feed.present().updates, self._feed.present().inputs
        if model not in ranks[0].weights:
            if use == Use.TRAINING and any(not shard.is_buffer for shard in shards.values()):
                self.update.doubt(f"the ranks did not use {model} on this step")
            return
        theirs = self._pieces(file for inputs in ranks for file in inputs.weights.get(model, ()))
        for name, shard in shards.items():
            pieces = theirs[name] or theirs[updates[0].tied.get(name, name)]
            shape = pieces[0].shape if pieces else None
            if shape == shard.weights.shape or (shape is not None and shard.is_buffer):
                self._replace_weights(name, shard, assemble(pieces))
            elif shard.weights.values.numel() and not shard.is_buffer and model != LOOSE:
                raise Unwatchable(
                    f"the twin's {name} has the shape {shard.weights.shape}, and the ranks "
                    f"{f'have {shape}' if shape else 'lack it'}. Only data parallelism can be checked, and "
                    "not tensor, pipeline or expert parallelism."
                )

    def _replace_weights(self, name: str, shard: Shard, given: Tensor) -> None:
        own = shard.weights.values
        has_been_trained = self.spec.side == Side.TWIN and self.step and shard.held.requires_grad
        if has_been_trained and not torch.equal(own.flatten(), given.to(own).flatten()):
            self.update.replaced_weights.setdefault(name, (precise_sketch(own), precise_sketch(given)))
        shard.write(given if shard.is_buffer else self._disturbed(given))
        self._taken.add(name)

    def _disturbed(self, given: Tensor, seed: int = 0) -> Tensor:
        """Return the tensor itself, or in the control one whose elements are off by about a rounding."""
        if self.spec.side != Side.CONTROL or not given.is_floating_point():
            return given
        size = max(_LEAST_DISTURBANCE, self._feed.present().updates[0].roundoff)
        generator = torch.Generator().manual_seed(self.step + given.numel() + seed)
        noise = torch.randn(given.shape, generator=generator)
        return (real(given) * noise.mul_(size).add_(1)).to(given.dtype)

    def on_pass_end(self, backward: BackwardPass) -> None:
        self.data.on_pass_end()

    # A rehearsal, in which it follows rank 0.

    def before_training_call(self) -> None:
        rehearsal = self._feed.present().updates[0].rehearsal
        if rehearsal and not self._has_rehearsed and rehearsal.lines == frames.script_lines():
            self.update.doubt("the step may depend on the passes before it, which were taken for a rehearsal")
            self._has_rehearsed = True
            self._passes_to_rehearse = rehearsal.passes
            self._is_listening = False

    def after_backward(self, backward: BackwardPass) -> None:
        super().after_backward(backward)
        if self._passes_to_rehearse:
            self._passes_to_rehearse -= 1
            self._is_listening = not self._passes_to_rehearse
            self._weights.forget()

    def before_step(self, optimizer: Optimizer) -> None:
        if self._passes_to_rehearse:
            self.give_up("the twin made fewer backward passes before an update than rank 0 discarded.")

    # Its update.

    def reads_gradients(self, optimizer: Optimizer, depth: int) -> bool:
        return depth == (
            self._feed.present().updates[0].step_depth if optimizers.has_own_step(optimizer) else 0
        )

    @cached_property
    def _gradients(self) -> dict[str, list[Piece]]:
        """The ranks' gradients in the present step."""
        return self._pieces(
            f"{self.step}/rank{rank}.gradients.{file}"
            for rank, update in enumerate(self._feed.present().updates)
            for file in range(update.gradient_files)
        )

    def on_gradients(self, shards: Shards, optimizer: Any, is_writable: bool) -> None:
        ranks = self._feed.present().updates
        if any(rank.was_skipped for rank in ranks):
            optimizer.zero_grad()  # so that its state stays as the ranks' does
            return
        for name, shard in shards.items():
            pieces = self._gradients[name]
            if pieces and pieces[0].shape != shard.weights.shape:
                raise Unwatchable(
                    f"the twin's {name} has the shape {shard.weights.shape}, and the ranks have "
                    f"{pieces[0].shape}. An optimizer cannot be followed on shards that the script has cut."
                )
            if shard.gradient is not None and name not in self._taken:
                self.update.doubt(f"{name} was used before the twin could be given the ranks' weights")
                self._has_same_state = False
        means = self._exchange({name: shards[name] for name in in_step.exchanged(ranks) & shards.keys()})
        for name, shard in shards.items():
            given = assemble(self._gradients[name]) if self._gradients[name] else None
            self.update.errors[name] = self._take_gradient(
                shard.gradient, means.get(name, given), is_writable
            )
        self._has_same_state &= is_writable and self._take_hyperparameters(optimizer)

    def _exchange(self, shards: Shards) -> dict[str, Tensor]:
        """Return the mean of the ranks' own gradients, or their sum if that is nearer to the twin's."""
        ranks = len(self._feed.present().updates)
        sums = {}
        size = overlap = 0.0
        for name, shard in shards.items():
            first, *others = (self._disturbed(p.values, n + 1) for n, p in enumerate(self._gradients[name]))
            sums[name] = sum(others, first.to(torch.promote_types(first.dtype, torch.float32)))
            if shard.gradient is not None:
                size += _norm(sums[name]) ** 2
                overlap += float((real(sums[name]).flatten() * real(shard.gradient).flatten().cpu()).sum())
        if size and overlap / size > (1 + 1 / ranks) / 2:
            self.update.exchange_factor = ranks
            return sums
        return {name: total / ranks for name, total in sums.items()}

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
        first, own = self._feed.present().updates[0], self.update.hyperparameters
        theirs = first.hyperparameters[: len(own)] if first.gradient_files > 1 else first.hyperparameters
        if len(theirs) != len(own):
            return False
        for place, group in enumerate(optimizer.param_groups, len(own) - len(optimizer.param_groups)):
            other = {
                key: value for key, value in theirs[place].items() if own[place].get(key, value) != value
            }
            self._after_update.callback(group.update, {key: group[key] for key in other})
            group.update(other)
        return True

    def on_step_end(self) -> None:
        update = self.update
        ranks = self._feed.present().updates
        self._after_update.close()
        self.data.on_step_end()
        was_skipped = any(rank.was_skipped for rank in ranks)
        if ranks[0].step_depth and not (update.optimized or update.was_skipped):
            raise Unwatchable("the ranks' optimizer steps through its parent class, and the twin's does not.")
        if ranks[0].evidence.gradients.keys() - update.errors.keys() and not (
            was_skipped or update.was_skipped
        ):
            update.doubt("the twin's optimizer does not hold what the ranks' does")
        self._has_same_state &= was_skipped or not update.was_skipped
        update.has_same_state = self._has_same_state
        self.mailbox.post(f"{self.step}/{self.name}", update)
        del self._feed.steps[self.step]
        vars(self).pop("_gradients", None)
        self._has_rehearsed = False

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
