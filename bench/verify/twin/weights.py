"""Decides which weights belong to a step, and when they are synced: posted by a rank, or taken by the twin.

A model is synced before its first call in a step, and again before its first with gradients. What an
optimizer holds is synced with the first model that trains, even if no call of it is ever heard, since a
script may compute with a module's parameters and not call it.

A script's set-up may go on after a dummy pass, with a broadcast or a checkpoint. So from the making of an
optimizer to the next backward pass, a model is synced anew whenever a call finds its weights changed.
"""

from collections.abc import Callable, Iterable
from enum import IntEnum

from torch import Tensor, nn
from torch.optim import Optimizer

from bench.probe.hooks import Unwatchable
from bench.probe.models import SEPARATOR, Model, Models, has_parameters, parameters_of
from bench.probe.shards import GradientHooks, Shard, shard_of, shards_of, ties_of
from bench.system.tensors import fingerprint
from bench.verify.evidence import Hashes

LOOSE = f"optimizer{SEPARATOR}"  # stands for a model, in the name of a parameter that is no module's

Shards = dict[str, Shard]


class Use(IntEnum):
    """What a model's weights are synced for. A sync serves all lesser uses in its step."""

    NONE = 0
    UNCALLED = 1  # an optimizer holds it, and it has never been called with gradients
    EVALUATION = 2
    TRAINING = 3


class StepWeights:
    """The models that a script's steps use, and the state of their syncing in the present step."""

    def __init__(
        self, models: Models, hooks: GradientHooks, sync: Callable[[str, Shards, Use], None]
    ) -> None:
        self.trained: dict[str, Model] = {}  # those that have been called with gradients
        # For a parameter in whose place an optimizer holds a copy, as one in float32, the name of that copy.
        self.masters: dict[str, str] = {}
        self._models = models
        self._hooks = hooks
        self._sync = sync
        self._known: dict[str, Model] = {}
        self.is_setting_up = True  # an optimizer has been made since the last step
        # Of this step:
        self._synced: dict[str, Use] = {}  # by model
        self._covered: dict[int, Use] = {}  # by the id of a module
        self._state_hashes: Hashes = {}
        self._first_hashes: dict[str, Hashes] = {}  # by model, and only while it is setting up

    def covers(self, module: nn.Module, use: Use) -> bool:
        """Return whether a call needs no sync. It is asked at every call, and so is quick."""
        return self._covered.get(id(module), Use.NONE) >= use

    @property
    def has_trained(self) -> bool:
        """Whether all that the optimizers hold has been synced for this step."""
        return LOOSE in self._synced

    def sync_for_call(self, module: nn.Module, use: Use) -> None:
        """Sync the model of a module that is about to be called."""
        self._covered[id(module)] = use
        # A script may make one of torch's losses for each batch, with that batch's weights as its buffer.
        if type(module).__module__ == nn.MSELoss.__module__:
            return
        model = self._models.model_of(module)
        self._sync_model(model, use)
        if use == Use.TRAINING and model.name in self._known:
            self.trained[model.name] = model
            if has_parameters(module):
                self.sync_held()

    def sync_held(self) -> None:
        """Sync what the optimizers hold, and what no call may ever bring up."""
        if self.has_trained:
            return
        for model in self._models.held_by(self._models.optimizers()):
            if model.name not in self.trained:
                self._sync_model(model, Use.UNCALLED)
        loose = self._loose_shards()
        self._sync_shards(LOOSE, loose, Use.TRAINING, modules=())
        if loose and self.is_setting_up:
            self.masters |= _masters(self._unheld(), loose)

    def have_changed(self) -> bool:
        """Return whether a model's trained weights have changed since a sync during the set-up."""
        for name, hashes in self._first_hashes.items():
            shards = self._loose_shards() if name == LOOSE else shards_of(self._known[name])
            if _trained_hashes(shards) != hashes:
                return True
        return False

    def have_no_gradient(self) -> bool:
        """Return whether all gradients are known to be zero. FSDP and DeepSpeed keep some out of sight."""
        return all(
            not (s.is_sharded or s.has_master_copy)
            and (s.gradient is None or not s.gradient.to_dense().any())
            for s in (self._model_shards() | self._loose_shards()).values()
        )

    def leave_out(self, module: nn.Module) -> None:
        """Sync nothing for a module's calls in this step."""
        self._covered[id(module)] = Use.TRAINING

    def forget(self) -> None:
        """Have every model synced anew at its next call."""
        for table in (self._synced, self._covered, self._state_hashes, self._first_hashes):
            table.clear()

    def end_step(self) -> None:
        self.is_setting_up = False
        self.forget()

    def optimized(self, optimizer: Optimizer) -> Shards:
        """Return an optimizer's tensors, or raise `Unwatchable` if one that has a gradient cannot be read."""
        held = {id(parameter): parameter for parameter in parameters_of(optimizer)}
        shards = {name: shard for name, shard in self._model_shards().items() if id(shard.held) in held}
        if len({id(shard.held) for shard in shards.values()}) < len(held):
            self._known = {model.name: model for model in self._models.held_by([optimizer])} | self._known
            everything = self._model_shards() | self._loose_shards()
            shards = {name: shard for name, shard in everything.items() if id(shard.held) in held}
        for key in held.keys() - {id(shard.held) for shard in shards.values()}:
            if held[key].grad is not None:
                kind, shape = type(held[key]).__name__, tuple(held[key].shape)
                raise Unwatchable(f"its optimizer holds a {kind} of the shape {shape}, which no model has.")
        return shards

    def changed_state(self) -> Shards:
        """Return the buffers and frozen parameters that have changed since they were synced."""
        return {
            name: shard
            for name, shard in self._model_shards().items()
            if shard.is_state and name in self._state_hashes
            if fingerprint(shard.held) != self._state_hashes[name]
        }

    def ties(self) -> dict[str, str]:
        """Return the further names of all tied parameters, each with the name that it is known by."""
        return {alias: name for model in self._known.values() for alias, name in ties_of(model).items()}

    def _sync_model(self, model: Model, use: Use) -> None:
        synced = self._synced.get(model.name, Use.NONE)
        if synced >= use:
            return
        shards = shards_of(model)
        self._covered |= {id(module): use for _, module in model.modules()}
        # Since its last call FSDP may have kept gathered copies, which a sync would not reach.
        may_be_gathered = synced >= Use.EVALUATION and any(shard.is_sharded for shard in shards.values())
        if shards and not may_be_gathered:
            self._known[model.name] = model
            self._sync_shards(model.name, shards, use, model.modules())

    def _sync_shards(
        self, model: str, shards: Shards, use: Use, modules: Iterable[tuple[str, nn.Module]]
    ) -> None:
        self._synced[model] = use
        self._sync(model, shards, use)
        self._state_hashes |= {name: fingerprint(s.held) for name, s in shards.items() if s.is_state}
        if self.is_setting_up:
            self._first_hashes[model] = _trained_hashes(shards)
        self._hooks.add(shards, modules)

    def _model_shards(self) -> Shards:
        """Return all known models' tensors. One that two share has its name in the one that trained first."""
        return shards_of(*(self.trained | self._known).values())

    def _loose_shards(self) -> Shards:
        """Return the optimizers' parameters that are no module's, such as a learned temperature."""
        # After a call without gradients, FSDP leaves views in the modules in place of their parameters.
        in_modules = self._models.parameter_ids() | {id(s.held) for s in self._model_shards().values()}
        loose = [
            parameter
            for key, parameter in self._models.held_parameters().items()
            if key not in in_modules and type(parameter) in (Tensor, nn.Parameter)
        ]
        if loose and any(shard.has_master_copy for shard in self._model_shards().values()):
            return {}  # they are DeepSpeed's partitions
        return {f"{LOOSE}parameter {number}": shard_of(p, "a parameter") for number, p in enumerate(loose)}

    def _unheld(self) -> Shards:
        """Return the parameters that get a gradient in training, and that no optimizer holds."""
        held = self._models.held_parameters()
        shards = shards_of(*self.trained.values())
        return {name: s for name, s in shards.items() if s.held.requires_grad and id(s.held) not in held}


def _trained_hashes(shards: Shards) -> Hashes:
    return {
        name: fingerprint(shard.weights.values)
        for name, shard in shards.items()
        if shard.held.requires_grad and not shard.is_sharded
    }


def _masters(unheld: Shards, loose: Shards) -> dict[str, str]:
    """Pair each parameter with the first loose tensor that rounds to it, and that no other has taken."""
    masters: dict[str, str] = {}
    left = dict(loose)
    for name, shard in unheld.items():
        own = shard.weights.values
        for candidate, copy in left.items():
            if copy.held.shape == own.shape and copy.held.to(own).equal(own):
                masters[name] = candidate
                del left[candidate]
                break
    return masters
