"""How a batch reaches the model, how the model's output becomes a loss, and which labels count in it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.config.factories import Factory, factory_of
from bench.config.schema import Config
from bench.errors import not_one_of
from bench.harness.workloads.data import IGNORED, Batch
from bench.system.devices import seed_everything

Model = Callable[..., Any]  # a module, or a backend's wrapper around one
_LABEL_KEYS = ("labels", "label", "targets", "target", "y")
WHOLE_LABELS = f"whole-number labels (a pair's last, or a dict's {' or '.join(_LABEL_KEYS)})"


def labels_in(batch: Batch) -> Tensor | None:
    """Return a batch's labels, or None if it has none that are whole numbers."""
    labels = batch[-1] if isinstance(batch, list | tuple) and batch else None
    if isinstance(batch, Mapping):
        labels = next((batch[key] for key in _LABEL_KEYS if key in batch), None)
    return labels if isinstance(labels, Tensor) and not labels.is_floating_point() else None


def with_labels(batch: Batch, labels: Tensor) -> Batch:
    """Return the batch with other labels. An input stays as it is, even if it was the very same tensor."""
    if isinstance(batch, Mapping):
        return {**batch, next(key for key in _LABEL_KEYS if key in batch): labels}
    return [*batch[:-1], labels]


def keywords_for(model: nn.Module, batch: Batch) -> tuple[str, ...]:
    """Return those keys of a batch's dict of inputs that the model's `forward` takes."""
    inputs = batch[0] if isinstance(batch, list | tuple) and batch else batch
    if not isinstance(inputs, Mapping):
        return ()
    schema = getattr(model.forward, "schema", None)  # TorchScript has this in place of a signature.
    if schema:
        return tuple(key for key in inputs if any(key == argument.name for argument in schema.arguments))
    known = inspect.signature(model.forward).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in known.values())
    return tuple(key for key in inputs if takes_any or key in known)


@dataclass(frozen=True)
class Targets:
    """Says which labels count, for a loss that is a mean over them."""

    ignore_index: int = IGNORED
    shifted: bool = False  # Nothing predicts a row's first label, as in a causal language model.

    def count(self, batch: Batch) -> int:
        labels = labels_in(batch)
        assert labels is not None
        return int(((labels[:, 1:] if self.shifted else labels).long() != self.ignore_index).sum())

    def with_finite_loss(self, batch: Batch) -> Batch:
        """Make up labels for a batch without targets. It weighs nothing, but its gradient may be NaN."""
        labels = labels_in(batch)
        if labels is None or self.count(batch):
            return batch
        return with_labels(batch, labels.new_full(labels.shape, not self.ignore_index))


@dataclass(frozen=True)
class Objective:
    """The loss: the user's, or else the model's own, or else the cross-entropy of its scores."""

    factory: Factory | None = None  # of the user's loss
    seed: int = 0
    declared_ignore_index: int | None = None
    targets: Targets | None = None  # by which micro-batches are weighted; None for their samples
    # The keys of a dict that the model takes by name. With none, it takes the dict whole.
    keywords: tuple[str, ...] = ()
    # `open` puts the user's loss here. It is a list, so that copies made by `replace` share it.
    made: list[Callable[[Any, Any], Tensor]] = field(default_factory=list)

    @classmethod
    def of(cls, config: Config) -> Self:
        is_ours = config.loss.name == "cross_entropy"
        factory = factory_of("loss", config.loss, built_in=is_ours)
        if not (factory or is_ours):
            raise not_one_of("loss", config.loss.name, ("cross_entropy", "custom"))
        return cls(factory, config.seed, config.loss.ignore_index)

    @property
    def custom_loss(self) -> Callable[[Any, Any], Tensor] | None:
        return self.made[0] if self.factory else None

    @property
    def ignore_index(self) -> int:
        if self.declared_ignore_index is not None:
            return self.declared_ignore_index
        return int(getattr(self.custom_loss, "ignore_index", IGNORED))

    def open(self) -> None:
        """Call the user's factory, unless this process has done so."""
        if not self.factory or self.made:
            return
        seed_everything(self.seed)
        loss = self.factory()
        if not callable(loss) or (isinstance(loss, nn.Module) and list(loss.parameters())):
            wanted = "a function of (output, target), and any parameters belong in the model"
            raise self.factory.wrong(loss, wanted)
        self.made.append(loss)

    def output(self, model: Model, batch: Batch) -> Any:
        inputs = (batch[:-1] or batch) if isinstance(batch, list | tuple) else [batch]
        if self.keywords and len(inputs) == 1:
            return model(**{key: inputs[0][key] for key in self.keywords})
        return model(*inputs)

    def loss(self, model: Model, batch: Batch) -> Tensor:
        output = self.output(model, batch)
        if self.custom_loss is not None:
            return self.custom_loss(output, batch[-1] if isinstance(batch, list | tuple) else batch)
        models_loss = _models_loss(output)
        if models_loss is not None:
            return models_loss
        pair = _scores_and_labels(output, batch, shifted=False)
        if pair is None:
            raise TypeError(
                "the default loss needs either a loss from the model, or its scores with one clear axis of "
                f"classes and {WHOLE_LABELS}; else use loss=custom"
            )
        return F.cross_entropy(*pair, ignore_index=self.ignore_index)

    def is_cross_entropy(self, model: Model, batch: Batch) -> bool:
        """Return whether the loss is known to ignore a label: it is ours, or has an `ignore_index`."""
        if self.custom_loss is not None:
            return hasattr(self.custom_loss, "ignore_index")
        return _models_loss(self.output(model, batch)) is None

    def hits(self, model: Model, batch: Batch) -> tuple[int, int]:
        """Count the right guesses and the labels. Both are 0 where this is no classification.

        A language model may shift the labels by itself, so its own loss tells how to read them.
        """
        output = self.output(model, batch)
        models_loss = _models_loss(output)
        for shifted in (False, True):
            pair = _scores_and_labels(output, batch, shifted)
            if pair is None:
                continue
            if models_loss is not None:
                ours = F.cross_entropy(*pair, ignore_index=self.ignore_index)
                if not torch.isclose(ours.to(models_loss), models_loss, rtol=0.01):
                    continue
            scores, labels = pair
            return int((scores.argmax(1) == labels).sum()), int((labels != self.ignore_index).sum())
        return 0, 0


def _models_loss(output: Any) -> Tensor | None:
    loss = _field(output, "loss")
    return loss if isinstance(loss, Tensor) and loss.dim() == 0 else None


def _field(output: Any, name: str) -> Any:
    """Return an output's key or attribute of that name. A tensor stands for all, as does a tuple's first."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        return output.get(name)
    return getattr(output, name, output[0] if isinstance(output, list | tuple) else None)


def _scores_and_labels(output: Any, batch: Batch, shifted: bool) -> tuple[Tensor, Tensor] | None:
    """Return the arguments for `cross_entropy`, or None unless just one axis can be that of the classes."""
    scores = _field(output, "logits")
    labels = labels_in(batch)
    if not isinstance(scores, Tensor) or labels is None:
        return None
    on_last = scores.dim() > 1 and scores.shape[:-1] == labels.shape and scores.shape[-1] > 1
    on_second = scores.dim() > 2 and scores[:, 0].shape == labels.shape
    if on_last == on_second or (shifted and not (on_last and scores.dim() == 3)):
        return None
    if shifted:
        scores, labels = scores[:, :-1], labels[:, 1:]
    if on_last and scores.dim() > 2:
        return scores.flatten(0, -2), labels.long().flatten()
    return scores, labels.long()
