"""Which layers return while their weights still wait for the last step's update."""

from collections.abc import Iterable
from functools import partial

from torch import nn


class EarlyLayers:
    """It has hooks of its own, and so does not rely on how the backend makes a layer wait."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {
            parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad
        }
        self._awaited: set[str] = set()
        self._found: dict[str, bool] = {}
        self.hooks = []
        for layer in model.modules():
            own = layer.named_parameters(recurse=False)
            if held := [(key, p, _always_uses(layer, key)) for key, p in own if p.requires_grad]:
                self.hooks.append(nn.Module.register_forward_hook(layer, partial(self._see, held)))

    def updated(self, names: Iterable[str]) -> None:
        self._awaited.difference_update(names)

    def found(self, is_late: bool) -> dict[str, bool]:
        """In the step that ends, whose own update may be late. With whether each weight was surely used."""
        found, self._found = self._found, {}
        self._awaited = set(self._names.values()) if is_late else set()
        return found

    def _see(self, held: list[tuple[str, nn.Parameter, bool]], layer: nn.Module, *_: object) -> None:
        for key, parameter, is_used in held:
            # Under `functional_call` the layer holds another tensor.
            if (name := self._names[parameter]) in self._awaited and layer._parameters.get(key) is parameter:
                self._found[name] = is_used


def _always_uses(layer: nn.Module, key: str) -> bool:
    is_torchs = getattr(layer.forward, "__module__", "").startswith("torch.nn.") and not layer._modules
    return is_torchs and key == "weight" and not isinstance(layer, nn.Identity)
