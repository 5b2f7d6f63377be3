"""A second model that no backend has touched, on which a pass of the run's model can be repeated."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn

from bench.harness.state.attributes import Attributes, Snapshot
from bench.harness.state.paging import PagedWeights
from bench.harness.workloads.workload import Workload
from bench.probe.private.autograd import hook_tables
from bench.system.tensors import assign, deep_copy
from bench.system.tensors.buffers import Buffers


class ModelCopy:
    """A second build of a model. Make it before any of our hooks is on the first.

    A user's model is built again by its factory, since no copy would get its hooks and closures right. It has
    weights of its own, since its forward pass may write to them. Our own models lend it theirs. If `paged`,
    it holds no weights between passes, and one block's during them.
    """

    def __init__(
        self,
        model: nn.Module,
        attributes: Attributes,
        workload: Workload,
        seed: int,
        paged: bool = False,
        compiled: bool = False,
    ) -> None:
        architecture = workload.architecture
        self._original_attributes = attributes
        self._borrows_weights = not architecture.from_factory
        if self._borrows_weights:
            aliases = {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()}
            self.model = workload.unpaced(deep_copy(model, aliases))
        elif architecture.builds_anew:
            self.model = workload.build_model(seed)
        else:
            self.model = _copy_with_gradient_hooks(model)
        self.attributes = workload.attributes_of(self.model)
        self._parameters = list(self.model.parameters())
        self._counterparts = self.attributes.counterparts(attributes)
        self._shared = attributes.shared_with(self.attributes)
        self._paged = PagedWeights(self.model, workload.blocks(self.model)) if paged else None
        if compiled:
            workload.compile(self.model)
        self.attributes.ignore_additions()

    @contextmanager
    def with_weights(self, weights: Sequence[Any]) -> Iterator[None]:
        """Give the copy these weights. Afterwards, restore what it shares with the model, such as globals."""
        for index, parameter in enumerate(self._parameters):
            parameter.grad = None
            if self._paged:
                continue
            if self._borrows_weights:
                parameter.data = weights[index].data
            else:
                assign(parameter, weights[index])
        shared = self._original_attributes.snapshot(self._shared)
        try:
            with self._paged.of(weights) if self._paged else nullcontext():
                yield
        finally:
            self._original_attributes.restore(shared)

    def load(self, buffers: Buffers, attributes: Snapshot) -> None:
        """Give the copy the state that the model had at some moment."""
        self.attributes.restore(attributes)
        buffers.restore(self.model, self._counterparts)


def _copy_with_gradient_hooks(model: nn.Module) -> nn.Module:
    """Copy a model whose factory hands out the same layers each time."""
    copy = deep_copy(model, {})
    for parameter, original in zip(copy.parameters(), model.parameters(), strict=True):
        parameter.detach_().requires_grad_(original.requires_grad)  # TorchScript's copies have a graph.
        for hook in hook_tables(original).before_accumulation.values():
            parameter.register_hook(hook)
        for hook in hook_tables(original).after_accumulation.values():
            parameter.register_post_accumulate_grad_hook(hook)
    return copy
