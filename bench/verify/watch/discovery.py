"""Finds the optimizers and models of a script that names none."""

import gc
from collections import Counter, defaultdict
from itertools import chain, compress, repeat, starmap, tee
from typing import Any

from torch import nn
from torch.optim import Optimizer

from bench.verify.twin.models import Model, Models
from bench.verify.watch.unwrap import held_by, require_common_update, unwrapped_optimizer


class LivingModels(Models):
    """Those that exist now. `track` would miss what was made before the block, and cannot be undone."""

    def __init__(self) -> None:
        super().__init__()
        found = _instances(nn.Module, Optimizer)
        self._optimizers = [optimizer for optimizer in found if isinstance(optimizer, Optimizer)]
        for serial, module in enumerate(found):
            if isinstance(module, nn.Module):
                self._serials[module] = serial

    def optimizers(self) -> list[Optimizer]:
        """Those that take step hooks, apart from the ones that work inside torch's distributed optimizers."""
        inner = {id(vars(optimizer).get("optim")) for optimizer in self._optimizers}
        hookable = (found for found in self._optimizers if "_optimizer_step_pre_hooks" in vars(found))
        return [found for found in hookable if id(found) not in inner and unwrapped_optimizer(found) is found]

    def trained_by(self, optimizer: Optimizer) -> list[Model]:
        """Ordered and numbered by its parameters, since the ranks may differ in what else they hold."""
        for outer in self._optimizers:
            if vars(outer).get("optim") is optimizer:
                require_common_update(outer)
        places, held = held_by(optimizer), defaultdict(list)
        for module in list(self._serials.keys()):
            for parameter in vars(module).get("_parameters", {}).values():
                if id(parameter) in places:
                    held[self.model_of(module)].append(places[id(parameter)])
        counts, models = Counter[str](), []
        for model in sorted(held, key=lambda model: sorted(held[model])):
            counts[kind := model.name.partition("#")[0]] += 1
            models.append(Model(kind if counts[kind] == 1 else f"{kind}#{counts[kind]}", model.outermost))
        return models


def _instances(*kinds: type) -> list[Any]:
    # No bytecode runs while all objects are held: another thread would fail to resize a tuple among them.
    objects, again = tee(chain.from_iterable(starmap(gc.get_objects, [()])))
    return list(compress(objects, map(issubclass, map(type, again), repeat(kinds))))
