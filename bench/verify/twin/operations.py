"""Intercepts the operations through which a twin would differ from its ranks for no fault of the script's.

Dropout is switched off. Random draws and batch norm go to the listener's `data`, which records them in a rank
and replaces them in the twin. That also hears of every other operation, to follow the labels into the loss.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bench.probe import frames, generators
from bench.probe.private.tensors import DISTRIBUTION_DRAWS
from bench.system.tensors import tensors_in
from bench.verify.twin.updates import UpdateListener

Function = Callable[..., Any]

# Each with the place and the name of its probability. Masks cannot be handed over where padding differs.
_DROPOUTS: dict[Function, tuple[int, str]] = {
    **dict.fromkeys([F.dropout, F.dropout1d, F.dropout2d, F.dropout3d], (1, "p")),
    **dict.fromkeys([F.alpha_dropout, F.feature_alpha_dropout, torch.dropout, torch.dropout_], (1, "p")),
    F.scaled_dot_product_attention: (4, "dropout_p"),
    F.multi_head_attention_forward: (10, "dropout_p"),
}
_RNNS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_DRAWS = (
    *(torch.rand, torch.randn, torch.randint, torch.rand_like, torch.randn_like, torch.randint_like),
    *(torch.randperm, torch.normal, torch.bernoulli, torch.multinomial, torch.poisson, torch.binomial),
    *(Tensor.normal_, Tensor.uniform_, Tensor.bernoulli_, Tensor.random_, Tensor.exponential_),
    *(Tensor.cauchy_, Tensor.geometric_, Tensor.log_normal_, Tensor.bernoulli, Tensor.multinomial),
    *DISTRIBUTION_DRAWS,
)
_DIVISIONS = (torch.div, Tensor.div, Tensor.div_, Tensor.__truediv__)
_PRODUCTS = (torch.mul, Tensor.mul, Tensor.mul_, Tensor.__mul__, Tensor.__rmul__)


class Operations(TorchFunctionMode):
    """Passes each of those operations to its handler, while the listener is on."""

    def __init__(self, listener: UpdateListener) -> None:
        super().__init__()
        self._listener = listener
        self._handlers: dict[Function, Function] = {
            **dict.fromkeys([*_DROPOUTS, *_RNNS], self._dropout),
            **dict.fromkeys(_DRAWS, self._draw),
            **dict.fromkeys([*_DIVISIONS, *_PRODUCTS], self._scaling),
            F.gumbel_softmax: self._gumbel_softmax,
            F.batch_norm: self._batch_norm,
        }

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._listener.is_on:
            return function(*args, **kwargs or {})
        handler = self._handlers.get(function)
        run = partial(handler, function) if handler else function
        if not self._is_training:
            return run(*args, **kwargs or {})
        name = getattr(function, "__name__", "").strip("_")
        return self._listener.data.on_operation(name, run, (args, kwargs or {}))

    @property
    def _is_training(self) -> bool:
        """Whether the script is past its set-up, and is not tracing a model, as for a log of its graph."""
        return self._listener.models.are_built and not torch.jit.is_tracing()

    def _dropout(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        if function in _RNNS:
            is_packed = isinstance(args[3], list | tuple)  # a packed sequence brings one more argument
            place, name = 5 + is_packed, "dropout"
        else:
            place, name = _DROPOUTS[function]
        if place < len(args):
            probability = args[place]
            args = (*args[:place], 0.0, *args[place + 1 :])
        else:
            probability = kwargs.get(name)
            kwargs[name] = 0.0
        if probability and kwargs.get("training", True) and torch.is_grad_enabled():
            update = self._listener.update
            if update.dropout_state is None:
                device = next(tensors_in((args, kwargs))).device
                update.dropout_state = self._listener.guarded(generators.state_of, device)
        return function(*args, **kwargs)

    def _draw(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs or (args and isinstance(args[0], nn.Parameter)):
            return function(*args, **kwargs)
        return self._hand_over(function.__name__, partial(function, *args, **kwargs), kwargs.get("generator"))

    def _hand_over(self, operation: str, draw: Callable[[], Tensor], generator: Any = None) -> Tensor:
        if not self._is_training:
            return draw()
        line = frames.file_and_line(frames.caller(skip_torch=True))
        return self._listener.data.on_draw(f"{operation.strip('_')} at {line}", draw, generator)

    def _gumbel_softmax(
        self, _: Function, logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 0, dim: int = -1
    ) -> Tensor:
        """Compute what torch's function does, which draws out of a mode's sight."""
        noise = self._hand_over("gumbel_softmax", torch.empty_like(logits).exponential_)
        soft = ((logits - noise.log()) / tau).softmax(dim)
        if not hard:
            return soft
        return torch.zeros_like(soft).scatter_(dim, soft.argmax(dim, True), 1.0) - soft.detach() + soft

    def _batch_norm(self, function: Function, batch: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (kwargs.get("training") and self._is_training):
            return function(batch, *args, **kwargs)
        return self._listener.data.on_batch_norm(lambda part: function(part, *args, **kwargs), batch)

    def _scaling(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        """Note a divisor that may be a batch size, unlike one by which a layer or a framework scales."""
        match args:
            case (Tensor(requires_grad=True) as scaled, int() | float() as number) if number:
                is_division = function in _DIVISIONS
                is_in_layer = scaled.dim() and self._listener.callers
                may_divide_loss = (is_division or isinstance(number, float)) and not is_in_layer
                if may_divide_loss and frames.is_script(frames.caller(skip_torch=True).f_code.co_filename):
                    divisor = number if is_division else 1 / number
                    self._listener.update.gradients.divisors.add(round(abs(divisor), 6))
        return function(*args, **kwargs)
