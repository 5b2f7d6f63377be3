"""How a batch reaches the model, and how the model's output becomes a loss."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.config.factories import Factory
from bench.harness.workloads.data import Batch
from bench.harness.workloads.targets import IGNORED, TARGET_KEYS, Targets, labels_in
from bench.system.randomness import seed_everything


@dataclass(frozen=True)
class Objective:
    factory: Factory | None = None  # of the user's loss
    seed: int = 0
    declared_ignore_index: int | None = None
    targets: Targets | None = None  # by which micro-batches are weighed; None for their samples
    # The keys of a dict that the model takes by name. With none, it takes the dict whole.
    keywords: tuple[str, ...] = ()
    _made: list[Callable[[Any, Any], Tensor]] = field(default_factory=list)

    @property
    def custom_loss(self) -> Callable[[Any, Any], Tensor] | None:
        return self._made[0] if self.factory else None

    @property
    def ignore_index(self) -> int:
        if self.declared_ignore_index is not None:
            return self.declared_ignore_index
        return int(getattr(self.custom_loss, "ignore_index", IGNORED))

    def open(self) -> None:
        if self.factory and not self._made:
            seed_everything(self.seed)
            if not callable(loss := self.factory()) or (
                isinstance(loss, nn.Module) and list(loss.parameters())
            ):
                raise self.factory.wrong(
                    loss, "a function of (output, target), and any parameters belong in the model"
                )
            self._made.append(loss)

    def suited_to(self, model: nn.Module, batch: Batch) -> Self:
        inputs = batch[0] if isinstance(batch, list | tuple) and batch else batch
        if not isinstance(inputs, Mapping):
            return self
        if schema := getattr(model.forward, "schema", None):  # TorchScript
            named = {argument.name for argument in schema.arguments}
            return replace(self, keywords=tuple(key for key in inputs if key in named))
        known = inspect.signature(model.forward).parameters
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in known.values())
        return replace(self, keywords=tuple(key for key in inputs if takes_any or key in known))

    def output(self, model: Callable[..., Any], batch: Batch) -> Any:
        inputs = (batch[:-1] or batch) if isinstance(batch, list | tuple) else [batch]
        if self.keywords and len(inputs) == 1:
            return model(**{key: inputs[0][key] for key in self.keywords})
        return model(*inputs)

    def loss(self, model: Callable[..., Any], batch: Batch) -> Tensor:
        output = self.output(model, batch)
        if (loss := self.custom_loss) is not None:
            return loss(output, batch[-1] if isinstance(batch, list | tuple) else batch)
        if (models_loss := _models_loss(output)) is not None:
            return models_loss
        if (pair := _scores_and_labels(output, batch)) is None:
            raise TypeError(
                "the default loss needs either a loss from the model, or its scores with one clear axis of "
                "classes "
                f"and whole-number labels (a pair's last, or a dict's {' or '.join(TARGET_KEYS)}); else use "
                f"loss=custom"
            )
        return F.cross_entropy(*pair, ignore_index=self.ignore_index)

    def is_cross_entropy(self, model: Callable[..., Any], batch: Batch) -> bool:
        """As far as can be known without trying it: ours, or one of torch's classes that ignore a label."""
        if self.custom_loss is not None:
            return hasattr(self.custom_loss, "ignore_index")
        return _models_loss(self.output(model, batch)) is None

    def hits(self, model: Callable[..., Any], batch: Batch) -> tuple[int, int]:
        """The right guesses and the labels. Both are 0 where this is no classification."""
        output = self.output(model, batch)
        readings = list(
            filter(None, (_scores_and_labels(output, batch, shifted) for shifted in (False, True)))
        )
        if (
            models_loss := _models_loss(output)
        ) is not None:  # a language model may shift its labels by itself
            readings = [
                pair
                for pair in readings
                if torch.isclose(
                    F.cross_entropy(*pair, ignore_index=self.ignore_index).to(models_loss),
                    models_loss,
                    rtol=0.01,
                )
            ]
        for scores, labels in readings[:1]:
            return int((scores.argmax(1) == labels).sum()), int((labels != self.ignore_index).sum())
        return 0, 0


def _models_loss(output: Any) -> Tensor | None:
    return (
        models_loss
        if isinstance(models_loss := _field(output, "loss"), Tensor) and not models_loss.dim()
        else None
    )


def _field(output: Any, name: str) -> Any:
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        return output.get(name)
    return getattr(output, name, output[0] if isinstance(output, list | tuple) else None)


def _scores_and_labels(output: Any, batch: Batch, shifted: bool = False) -> tuple[Tensor, Tensor] | None:
    """With the classes on the second axis, where torch wants them."""
    scores, labels = _field(output, "logits"), labels_in(batch)
    if not isinstance(scores, Tensor) or labels is None:
        return None
    on_last = scores.dim() > 1 and scores.shape[:-1] == labels.shape and scores.shape[-1] > 1
    on_second = scores.dim() > 2 and scores[:, 0].shape == labels.shape
    if on_last == on_second or (shifted and not (on_last and scores.dim() == 3)):
        return None
    if shifted:
        scores, labels = scores[:, :-1], labels[:, 1:]
    return (
        (scores.flatten(0, -2), labels.long().flatten())
        if on_last and scores.dim() > 2
        else (scores, labels.long())
    )
