"""Finds a script's models and optimizers, and names each module alike in every process.

The processes of a script may wrap one model differently, in DDP, FSDP or nothing, and rank 0 may hold more
than the others. So a model is named after the class inside its wrappers, and a wrapper adds nothing to a
module's path. Models of one class that train are numbered in the order of their making, as `Net` and `Net#2`.
Others are numbered apart as they come to be used, from `Net#other` on, since some ranks may lack them.
"""

import gc
import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from bench.probe.hooks import Listener
from bench.probe.private import fsdp
from bench.probe.private.distributed import is_replicated
from bench.probe.private.modules import WRAPPED_CHILDREN, children, own_buffers, own_parameters
from bench.probe.private.tensors import has_only_shape

SEPARATOR = ":"  # between a model's name and a path within it
# By the name of a wrapper's class, the child that it wraps.
_WRAPPERS = {
    **dict.fromkeys(["DistributedDataParallel", "DataParallel", "DeepSpeedEngine"], "module"),
    "_FabricModule": "_forward_module",
    **WRAPPED_CHILDREN,
}
_MOST_OPTIMIZER_WRAPPERS = 8


@dataclass(frozen=True)
class Model:
    """A module that no other holds, with its wrappers."""

    name: str  # such as `Net`, or `Net#2` for the second of its class. It may be empty
    outermost: nn.Module

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Yield each module with the prefix of its tensors' names. A wrapper has that of what it wraps."""
        return _walk(self.outermost, self.name and f"{self.name}{SEPARATOR}", set())


class Models(Listener):
    """The living models and optimizers, none of which it keeps alive.

    As a listener it hears of each as it is made, and so knows their order. `existing` finds those that were
    made before anybody listened.
    """

    def __init__(self) -> None:
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._count = itertools.count()
        self._serials = WeakIdKeyDictionary()  # every module's place in the order of their making
        self._last_built = -1  # the last serial before the first optimizer
        self._places = WeakIdKeyDictionary()  # by module: its model's outermost, and its path in that
        self._outermost: list[weakref.ref[nn.Module]] = []  # of each model, in the order of their making
        self._names = WeakIdKeyDictionary()  # each model's, by the module inside its wrappers
        self._named = Counter[str]()  # how many models have had each name, before its number

    @classmethod
    def existing(cls) -> Self:
        """Return those that exist now, from a scan of all of Python's objects."""
        models = cls()
        for found in _instances(nn.Module, Optimizer):
            if isinstance(found, nn.Module):
                models.on_new_module(found)
            else:
                models._optimizers.append(weakref.ref(found))
        return models

    def on_new_module(self, module: nn.Module) -> None:
        self._serials[module] = next(self._count)

    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        if not self._optimizers:
            self._last_built = max(self._serials.values(), default=-1)
        self._optimizers.append(weakref.ref(optimizer))

    @property
    def are_built(self) -> bool:
        """Whether the script has made an optimizer, and so is done with making its models and its data."""
        return bool(self._optimizers)

    def optimizers(self) -> list[Optimizer]:
        living = (reference() for reference in self._optimizers)
        return [optimizer for optimizer in living if optimizer is not None]

    def held_parameters(self) -> dict[int, nn.Parameter]:
        """Return all that the optimizers hold, by id. A wrapper without groups of its own adds none."""
        groups = (
            group for optimizer in self.optimizers() for group in vars(optimizer).get("param_groups", ())
        )
        return {id(parameter): parameter for group in groups for parameter in group["params"]}

    def model_of(self, module: nn.Module) -> Model:
        """Return the model of which a module is a part."""
        if module not in self._places or self._places[module][0]() is None:
            if not _holds_tensors(module):  # such as a loss, which some scripts make anew for each step
                return Model(_class_name(module), module)
            self._serials.setdefault(module, -1)
            self._find_models()
        outermost = self._places[module][0]()
        return Model(self._name(_core(outermost)), outermost)

    def name_of(self, module: nn.Module) -> str:
        """Return a module's name, such as `Net:layers.0`, or its class's if it is part of no known model."""
        if module not in self._places:
            return _class_name(module)
        model = self.model_of(module)
        return f"{model.name}{SEPARATOR}{self._places[module][1]}".rstrip(f".{SEPARATOR}")

    def held_by(self, optimizers: Iterable[Optimizer]) -> list[Model]:
        """Return the models of some optimizers' parameters, each once."""
        held = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
        owners = [
            m for m in list(self._serials.keys()) if not held.isdisjoint(map(id, own_parameters(m).values()))
        ]
        return list(dict.fromkeys(map(self.model_of, owners)))

    def trained_by(self, optimizer: Optimizer) -> list[Model]:
        """Return the models of an optimizer's parameters.

        They are ordered and numbered by those parameters, since the ranks may differ in what else they hold.
        """
        places = parameter_places(optimizer)
        held = defaultdict(list)
        for module in list(self._serials.keys()):
            for parameter in own_parameters(module).values():
                if id(parameter) in places:
                    held[self.model_of(module)].append(places[id(parameter)])
        counts = Counter[str]()
        models = []
        for model in sorted(held, key=lambda model: sorted(held[model])):
            kind = model.name.partition("#")[0]
            counts[kind] += 1
            models.append(Model(_numbered(kind, counts[kind]), model.outermost))
        return models

    def parameter_ids(self) -> set[int]:
        """Return the ids of the parameters of all living modules."""
        return {id(p) for module in list(self._serials.keys()) for p in own_parameters(module).values()}

    def _is_late(self, module: nn.Module) -> bool:
        return bool(self._serials.get(_core(module), -1) > self._last_built)

    def _find_models(self) -> None:
        living = sorted(self._serials.keys(), key=self._serials.__getitem__)
        # A module that is made after the first optimizer does not become the owner of an earlier one. It may
        # be a moving average that only rank 0 has.
        held = {
            id(child)
            for module in living
            for child in children(module).values()
            if is_wrapper(module) or self._is_late(child) or not self._is_late(module)
        }
        outermost = [module for module in living if id(module) not in held and _holds_tensors(module)]
        self._outermost = [
            weakref.ref(m) for m in sorted(outermost, key=lambda m: self._serials.get(_core(m), -1))
        ]
        # Where two share a module, the earlier or else the larger comes last, and so has it.
        for module in sorted(outermost, key=lambda module: (not self._is_late(module), _size(module))):
            for path, member in _walk(module, "", set()):
                self._places[member] = weakref.ref(module), path

    def _name(self, core: nn.Module) -> str:
        """Return a model's name. If it has none yet, those that train get theirs first."""
        if core not in self._names:
            held = self.held_parameters()
            living = [
                module for module in (reference() for reference in self._outermost) if module is not None
            ]
            trained = [_core(module) for module in living if any(id(p) in held for p in _parameters(module))]
            for unnamed in (module for module in (*trained, core) if module not in self._names):
                kind = _class_name(unnamed)
                if all(unnamed is not module for module in trained) and self._named[kind]:
                    kind += "#other"
                self._named[kind] += 1
                self._names[unnamed] = _numbered(kind, self._named[kind])
        return str(self._names[core])


def has_parameters(module: nn.Module) -> bool:
    """Return whether there are parameters anywhere in a module, even if FSDP has taken them out."""
    return any(own_parameters(member) or fsdp.is_managed(member) for _, member in _walk(module, "", set()))


def has_only_shapes(module: nn.Module) -> bool:
    """Return whether a module has parameters, and none with values, as one has that serves to count FLOPs."""
    parameters = _parameters(module)
    first = next(parameters, None)
    return first is not None and has_only_shape(first) and all(map(has_only_shape, parameters))


def is_wrapper(module: nn.Module) -> bool:
    """Return whether calling the module only passes the call on to another."""
    return is_redirected(module) or _inner(module) is not None


def is_redirected(module: nn.Module) -> bool:
    """Return whether Lightning has just replaced the module's `forward`, to reach `training_step` by DDP."""
    return hasattr(type(module), "training_step") and "forward" in vars(module)


def unwrapped_model(model: nn.Module) -> nn.Module:
    """Return what DDP calls once it has broadcast the buffers, or the model itself if it is no DDP."""
    inner = children(model).get(_WRAPPERS["OptimizedModule"], model)
    return inner.module if isinstance(inner, DistributedDataParallel) else model


def has_ddp(module: nn.Module) -> bool:
    """Return whether the module is DDP's wrapper, or has had DDP applied in place."""
    return isinstance(module, DistributedDataParallel) or is_replicated(module)


def unwrapped_optimizer(optimizer: Any) -> Any:
    """Return the one that updates. Accelerate's and Lightning's wrappers pass only some steps on to it."""
    for _ in range(_MOST_OPTIMIZER_WRAPPERS):
        inner = getattr(optimizer, "optimizer", None)
        if not hasattr(inner, "param_groups"):
            break
        optimizer = inner
    return optimizer


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameter_places(optimizer: Optimizer) -> dict[int, int]:
    """Return the place of each of an optimizer's parameters, by its id."""
    return {id(parameter): place for place, parameter in enumerate(parameters_of(optimizer))}


def _inner(module: nn.Module) -> nn.Module | None:
    """Return what a wrapper wraps, or None for any other module."""
    for kind in type(module).__mro__:
        if kind.__name__ in _WRAPPERS:
            return children(module).get(_WRAPPERS[kind.__name__])
    return None


def _core(module: nn.Module) -> nn.Module:
    """Return the module inside all wrappers."""
    while (inner := _inner(module)) is not None:
        module = inner
    return module


def _walk(module: nn.Module, prefix: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    if id(module) in seen:
        return
    seen.add(id(module))
    yield prefix, module
    inner = _inner(module)
    if inner is not None:
        yield from _walk(inner, prefix, seen)
        return
    for name, child in children(module).items():
        yield from _walk(child, f"{prefix}{name}.", seen)


def _holds_tensors(module: nn.Module) -> bool:
    return any(own_parameters(member) or own_buffers(member) for _, member in _walk(module, "", set()))


def _parameters(module: nn.Module) -> Iterator[Tensor]:
    return (
        parameter for _, member in _walk(module, "", set()) for parameter in own_parameters(member).values()
    )


def _size(module: nn.Module) -> int:
    return sum(1 for _ in _walk(module, "", set()))


def _numbered(kind: str, number: int) -> str:
    return kind if number == 1 else f"{kind}#{number}"


def _class_name(module: nn.Module) -> str:
    """Return the name of the module's class, and not of the subclass that `fully_shard` gives it."""
    kind = type(module)
    # That subclass has a class of torch's as its first base. Its own module is that of its metaclass.
    while len(kind.__bases__) == 2 and kind.__bases__[0].__module__.startswith("torch.distributed."):
        kind = kind.__bases__[1]
    return next(k for k in kind.__mro__ if not k.__module__.startswith("torch.distributed.")).__name__


def _instances(*kinds: type) -> list[Any]:
    # No bytecode runs while all objects are held: another thread would fail to resize a tuple among them.
    everything = itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()]))
    objects, again = itertools.tee(everything)
    found = list(itertools.compress(objects, map(issubclass, map(type, again), itertools.repeat(kinds))))
    # `tee` is among its own items, and by that circle would go on holding others, as if the script did.
    del objects, again
    gc.collect()
    return found
