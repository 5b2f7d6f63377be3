"""What a user's backend or a method remembers from step to step, such as a residual, for the checkpoints."""

import json
from collections import Counter
from typing import Any

import torch.distributed as dist
from torch import Tensor

from bench.config.factories import Factory
from bench.errors import RunFailure, listed
from bench.harness.callback import Callback
from bench.harness.checkpoint import BACKEND, FROM_THE_START, why_unsaved
from bench.harness.state import graph
from bench.harness.state.attributes import Attributes, Changes, lost_in, storage_of
from bench.harness.state.encoding import decode, encode
from bench.harness.trainer import Trainer
from bench.harness.workloads.plan import Step
from bench.parallel.custom import UsersEngine
from bench.parallel.engine import Engine
from bench.probe.private.optimizers import step_hooks
from bench.probe.private.tensors import leaves_by_path
from bench.records.privacy import mask_secrets, secrets_in
from bench.system.collectives import all_gather_object

# Of torch's own objects, a backend may keep state in these.
_PARTS_OF_TORCH = {"torch.distributed.algorithms", "torch.optim", "torch.amp"}
_SHORTEST_PART = 8  # a shorter string could be a part of anything


class BackendState(Callback):
    """Asks a lossy method for its state, or follows the backend's objects as `RankState` does a model's.

    State that it cannot save is named in the checkpoint, which a resume then refuses.
    """

    checkpoint_key = BACKEND

    def __init__(self, trainer: Trainer, factory: Factory | None) -> None:
        self._trainer = trainer
        self._factory = factory
        self._awaits_state = bool(trainer.spec.plan.first_step)

    def after_setup(self, engine: Engine) -> None:
        self._method = engine.method
        if self._method:
            return
        assert isinstance(engine, UsersEngine)
        assert self._factory
        model, replica, optimizer = self._trainer.model, engine.replica, engine.given_optimizer
        # By their order, since the keys of hooks differ from process to process.
        self._step_hooks = step_hooks(optimizer)
        code = self._factory.imported()
        roots = {"step_hooks": self._step_hooks, "backend": replica, "optimizer": optimizer, "code": code}
        roots |= {"backend.model": replica.model}
        roots |= {f"model.{name}.__dict__": vars(p) for name, p in model.named_parameters()}
        modules = (type(replica).__module__, type(optimizer).__module__, getattr(code, "__module__", ""))
        packages = {module.partition(".")[0] for module in modules} - {"torch", "bench"} | _PARTS_OF_TORCH
        with self._trainer.memory.leaving_out():
            self._attributes = Attributes(
                model, others=roots, packages=packages, saved_elsewhere={"optimizer.state": optimizer.state}
            )

    def before_step(self, step: Step) -> bool:
        # An earlier version saved none of this. The resume's warm-up has shown whether there is any.
        if self._awaits_state and (
            self._step_hooks or self._changes().keys() - self._of_model().objects.keys()
        ):
            raise RunFailure(
                f"the checkpoint is from a version that did not save the state of {self._factory}, so the "
                f"run would end in other weights. {FROM_THE_START}"
            )
        self._awaits_state = False
        return False

    def state_dict(self) -> dict[str, Any]:
        """Gather each rank's changes, and the names of what cannot be saved."""
        if self._method:
            lost: list[object] = []
            own = encode(self._method.state_dict(), {}, lost)
            unsaved = [f"a {type(value).__name__} of its state_dict()" for value in lost]
        else:
            own = self._changes()
            unsaved = self._unsaved(own)
        # As JSON, since a generator's state has integers beyond 64 bits.
        text = json.dumps([own, list(map(mask_secrets, unsaved))])
        for value, name in self._arguments():
            text = text.replace(value, name)
        by_rank = list(map(json.loads, all_gather_object(text)))
        unsaved = list(dict.fromkeys(name for _, names in by_rank for name in names))
        if unsaved and why_unsaved(unsaved) not in self._trainer.notes:
            self._trainer.notes.append(why_unsaved(unsaved))
        return {"ranks": [own for own, _ in by_rank], "unsaved": unsaved, "is_declared": bool(self._method)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        text = json.dumps(state["ranks"][dist.get_rank()])
        for value, name in self._arguments():
            text = text.replace(name, value)
        changes = json.loads(text)
        self._awaits_state = False
        if bool(self._method) != state.get("is_declared", False):
            raise RunFailure(
                f"{self._factory} has gained or lost its state_dict() since the checkpoint. Undo that edit. "
                f"{FROM_THE_START}"
            )
        if self._method:
            self._method.load_state_dict(decode(changes, {}, next(self._trainer.model.parameters()).device))
            return
        gone = [path for path in changes if path not in self._attributes.objects]
        if gone:
            raise RunFailure(
                f"the checkpoint has state for {listed(gone[:3])}, which {self._factory} no longer has. "
                f"Undo that edit. {FROM_THE_START}"
            )
        self._attributes.apply(changes)

    def _arguments(self) -> list[tuple[str, str]]:
        """Return each string among the backend's arguments, and its stand-in, both as JSON.

        It may be a secret that lies beside a count in one dict, and a checkpoint must not hold that.
        """
        arguments = dict(self._factory.args or {}) if self._factory else {}
        found = leaves_by_path(arguments).items()
        whole = [
            (json.dumps(value), json.dumps(f"<backend.args{path}>"))
            for path, value in found
            if isinstance(value, str) and value[:1].isalnum()  # others could match the punctuation of JSON
        ]
        # A secret may also be a part of a string that changes, such as a URL.
        secrets = secrets_in(arguments)
        parts = []
        for path, value in found:
            if isinstance(value, str) and len(value) >= _SHORTEST_PART and value in secrets:
                parts.append((json.dumps(value)[1:-1], json.dumps(f"<in backend.args{path}>")[1:-1]))
        return whole + parts

    def _of_model(self) -> Attributes:
        return self._trainer.rank_state.attributes

    def _changes(self) -> Changes:
        return self._attributes.changes(self._attributes.snapshot())

    def _unsaved(self, changes: Changes) -> list[str]:
        """Name what would not come back as it is. The model's own state is judged before the run."""
        of_model = self._of_model()
        known = set(map(id, self._attributes.objects.values()))
        models = set(map(id, of_model.reachable().values()))
        excused = set(lost_in(of_model.changes(of_model.snapshot())))
        reached = {
            path: value for path, value in self._attributes.reachable().items() if id(value) not in models
        }
        # A tensor that was made in mid-run comes back with memory of its own, even if it was a view.
        tensors = {path: value for path, value in reached.items() if isinstance(value, Tensor)}
        holders = Counter(map(storage_of, (*tensors.values(), *self._trainer.model.parameters())))
        views = [
            path
            for path, tensor in tensors.items()
            if id(tensor) not in known and storage_of(tensor) and holders[storage_of(tensor)] > 1
        ]
        opaque = [
            path for path, value in reached.items() if graph.is_opaque(value, self._attributes.packages)
        ]
        return [*(name for name in lost_in(changes) if name not in excused), *opaque, *views]
