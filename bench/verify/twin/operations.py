"""The operations through which a twin would differ from its ranks for no fault of the script's."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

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
    *(torch._standard_gamma, torch._sample_dirichlet, Tensor.bernoulli, Tensor.multinomial),
    *(Tensor.normal_, Tensor.uniform_, Tensor.bernoulli_, Tensor.random_, Tensor.exponential_),
    *(Tensor.cauchy_, Tensor.geometric_, Tensor.log_normal_),
)
_LOSSES = (
    *(F.cross_entropy, F.nll_loss, F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
)


class Listener(Protocol):
    """What one returns takes the place of what it was given."""

    @property
    def is_on(self) -> bool: ...

    def on_dropout(self) -> None: ...

    def on_draw(self, operation: str, draw: Callable[[], Tensor]) -> Tensor: ...

    def on_target(self, operation: str, prediction: Tensor, target: Tensor) -> Tensor: ...

    def on_batch_norm(self, normalize: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor: ...

    def on_divisor(self, dividend: Tensor, divisor: float) -> None: ...


class Operations(TorchFunctionMode):
    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener
        self._handlers: dict[Function, Function] = {
            **dict.fromkeys([*_DROPOUTS, *_RNNS], self._dropout),
            **dict.fromkeys(_DRAWS, self._draw),
            **dict.fromkeys(_LOSSES, self._loss),
            **dict.fromkeys([torch.div, Tensor.div, Tensor.div_, Tensor.__truediv__], self._division),
            **dict.fromkeys(
                [torch.mul, Tensor.mul, Tensor.mul_, Tensor.__mul__, Tensor.__rmul__], self._product
            ),
            F.gumbel_softmax: self._gumbel_softmax,
            F.batch_norm: self._batch_norm,
        }

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (handler := self._handlers.get(function)) and self._listener.is_on:
            return handler(function, *args, **kwargs or {})
        return function(*args, **kwargs or {})

    def _dropout(self, function: Function, *arguments: Any, **named: Any) -> Any:
        if function in _RNNS:  # a packed sequence brings one more argument
            place, name = (6 if isinstance(arguments[3], list | tuple) else 5), "dropout"
        else:
            place, name = _DROPOUTS[function]
        if place < len(arguments):
            probability, arguments = arguments[place], (*arguments[:place], 0.0, *arguments[place + 1 :])
        else:
            probability, named = named.get(name), named | {name: 0.0}
        if probability and named.get("training", True) and torch.is_grad_enabled():
            self._listener.on_dropout()
        return function(*arguments, **named)

    def _draw(self, function: Function, *arguments: Any, **named: Any) -> Any:
        draw, name = partial(function, *arguments, **named), function.__name__
        if "out" in named or (arguments and isinstance(arguments[0], nn.Parameter)):
            return draw()
        return self._listener.on_draw(name, draw)

    def _gumbel_softmax(
        self, _: Function, logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 0, dim: int = -1
    ) -> Tensor:
        """torch's own draws out of a mode's sight."""
        noise = self._listener.on_draw("gumbel_softmax", torch.empty_like(logits).exponential_)
        soft = ((logits - noise.log()) / tau).softmax(dim)
        if not hard:
            return soft
        return torch.zeros_like(soft).scatter_(dim, soft.argmax(dim, True), 1.0) - soft.detach() + soft

    def _loss(self, function: Function, prediction: Tensor, target: Tensor, *rest: Any, **named: Any) -> Any:
        if prediction.requires_grad and not target.requires_grad and target.dim() and prediction.dim():
            target = self._listener.on_target(function.__name__, prediction, target)
        return function(prediction, target, *rest, **named)

    def _batch_norm(self, function: Function, batch: Tensor, *arguments: Any, **named: Any) -> Any:
        if not named.get("training"):
            return function(batch, *arguments, **named)
        return self._listener.on_batch_norm(lambda part: function(part, *arguments, **named), batch)

    def _division(self, function: Function, *arguments: Any, **named: Any) -> Any:
        match arguments:
            case (Tensor(requires_grad=True) as dividend, int() | float() as divisor):
                self._listener.on_divisor(dividend, divisor)
        return function(*arguments, **named)

    def _product(self, function: Function, *arguments: Any, **named: Any) -> Any:
        match arguments:
            case (Tensor(requires_grad=True) as dividend, float() as factor) if factor:
                self._listener.on_divisor(dividend, 1 / factor)
        return function(*arguments, **named)
