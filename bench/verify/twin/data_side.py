"""What a rank and the twin each do about the data of a step: its inputs, its labels and its random draws."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from bench.probe import frames, generators
from bench.probe.batches import Place, is_readable, tensors_by_place, values_by_place, with_values
from bench.probe.hooks import Arguments, Listener, is_in_backward, listening
from bench.verify.twin.events import Event, LossPath, Operand
from bench.verify.twin.operands import Operands
from bench.verify.twin.tracing import marks_of

if TYPE_CHECKING:
    from bench.verify.twin.updates import UpdateListener

_RECENT_TENSORS = 12
_MOST_MARKED = 3  # tensors of one event
# A model that is made of functions, and of no module, begins with one of these.
_LAYERS = {"linear", "matmul", "mm", "addmm", "einsum", "embedding", "conv1d", "conv2d", "conv3d"}


class DataSide(Listener, ABC):
    """Makes events of what a script does with its data. A rank records them, and the twin is handed them."""

    def __init__(self, listener: "UpdateListener") -> None:
        self._listener = listener
        self._operands = Operands(self.on_operand)
        self._recent: deque[Tensor] = deque(maxlen=_RECENT_TENSORS)  # with which the script last computed
        self._call: Event | None = None  # of the model that is running
        listening(self)

    # What a subclass provides.

    @abstractmethod
    def on_inputs(self, call: Event) -> dict[Place, Tensor]:
        """Return those of a call's tensors that are to be replaced."""

    @abstractmethod
    def on_output(self, output: Event) -> None:
        """That call has returned. `output` has marks only if it was made with gradients."""

    @abstractmethod
    def on_drawn(self, draw: Event) -> None:
        """A random operation has given a tensor, which may be overwritten."""

    @abstractmethod
    def on_operand(self, operand: Operand) -> Tensor | None:
        """Return another tensor for one that the script is about to use outside its models, or None."""

    @abstractmethod
    def on_batch_norm(self, normalize: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        """Return the result of a batch norm in training."""

    @abstractmethod
    def on_loss(self, path: LossPath) -> None:
        """A backward pass has ended."""

    @abstractmethod
    def on_step_end(self) -> None:
        """Complete the listener's `update`, which is about to be posted."""

    # What the listener and the function mode tell.

    def on_call(self, name: str, is_training: bool, given: Arguments) -> Arguments | None:
        """A model is called, and by no other. Return other arguments for it, or None."""
        values = values_by_place(given)
        tensors = {place: value for place, value in values.items() if is_readable(value)}
        rows = next((len(tensor) for tensor in tensors.values() if tensor.dim()), 0)
        data = {place: tensor for place, tensor in tensors.items() if not tensor.requires_grad}
        self._call = Event(name, is_training, data, rows)
        replaced = self.on_inputs(self._call)
        if is_training:
            update = self._listener.update
            update.calls += 1
            update.rows = update.rows or rows
            self._operands.open(values, max([rows, *map(len, replaced.values())]))
        return with_values(given, replaced) if replaced else None

    def after_call(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        callers = self._listener.callers
        if self._call and callers and callers[-1] is module and self._name_of(module) == self._call.name:
            self._listener.guarded(self._end_call, output)

    def _end_call(self, output: Any) -> None:
        call, self._call = self._call, None
        if call:
            made = [tensor for tensor in tensors_by_place(output).values() if tensor.requires_grad]
            marks = [marks_of(tensor) for tensor in [t for t in made if t.dim()][:_MOST_MARKED]]
            self.on_output(Event(f"the output of {call.name}", call.is_training, marks=marks))

    def on_operation(self, name: str, run: Callable[..., Any], given: Arguments) -> Any:
        """Return the result of any of torch's operations, which `run` computes."""
        listener, operands = self._listener, self._operands
        origins = None
        if not (listener.is_in_model or is_in_backward()):
            if name in _LAYERS and not operands.is_open and _applies_weights(given):
                listener.use_weights()
                line = frames.file_and_line(frames.caller(skip_torch=True))
                replaced = listener.guarded(self.on_call, f"{name} at {line}", True, given)
                given = replaced or given
                listener.guarded(self._end_call, None)
            elif operands.is_open:
                given, origins = listener.guarded(operands.before, name, given)
            elif operands.has_substitutes:
                given = listener.guarded(operands.after_the_pass, name, given)
        args, kwargs = given
        if args and isinstance(args[0], Tensor) and not (self._recent and self._recent[-1] is args[0]):
            self._recent.append(args[0])
        result = run(*args, **kwargs)
        if origins is not None and operands.is_open:
            listener.guarded(operands.after, name, given, result, origins)
        return result

    def on_draw(self, name: str, draw: Callable[[], Tensor], generator: torch.Generator | None) -> Tensor:
        """Return the result of a random operation, which `draw` makes."""
        drawn = draw()
        self._listener.guarded(self._see_draw, name, torch.is_grad_enabled(), drawn, generator)
        return drawn

    def _see_draw(
        self, name: str, is_training: bool, drawn: Tensor, generator: torch.Generator | None
    ) -> None:
        if not is_readable(drawn):
            return
        marked: dict[int, Tensor] = {}
        for tensor in reversed(list(self._recent)):
            is_data = tensor is not drawn and not isinstance(tensor, nn.Parameter) and is_readable(tensor)
            if is_data and drawn.dim() and tensor.shape[:1] == drawn.shape[:1]:
                marked[id(tensor)] = tensor
        marks = [marks_of(tensor) for tensor in list(marked.values())[:_MOST_MARKED]]
        state = generators.state_of(generator or drawn.device)
        self.on_drawn(Event(name, is_training, {(): drawn}, marks=marks, generator=state))

    def on_pass_end(self) -> None:
        """A backward pass has ended."""
        path = self._operands.close()
        numbers = [operand.value for operand in path.operands if not operand.value.dim()]
        # A count that the twin took of its own batch is as fixed as a number that the script spells out.
        self._listener.update.gradients.divisors |= {round(float(number.abs()), 6) for number in numbers}
        self._recent.clear()
        self._call = None
        self.on_loss(path)

    def _name_of(self, module: nn.Module) -> str:
        return self._listener.models.name_of(module)

    def _norm_event(self, is_training: bool, batch: Tensor) -> Event | None:
        if not is_readable(batch):
            return None
        callers = self._listener.callers
        name = self._name_of(callers[-1]) if callers else "a batch norm"
        return Event(f"the batch of {name}", is_training, marks=[marks_of(batch)])


def _applies_weights(given: Arguments) -> bool:
    """Return whether an operation brings data together with a tensor that trains."""
    tensors = [value for value in given[0] if isinstance(value, Tensor)]
    has_weights = any(tensor.requires_grad and tensor.is_leaf for tensor in tensors)
    return torch.is_grad_enabled() and has_weights and not all(tensor.requires_grad for tensor in tensors)
