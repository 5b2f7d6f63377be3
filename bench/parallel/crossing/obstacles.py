"""What keeps the barrier in a loop that nobody has tried beforehand: reads that no guard would notice.

Some show in the model and the optimizers as they are given. Others show as the loop runs: a view of a weight
that it keeps, compiled code, or a gradient that arrives for a weight whose use no guard has seen.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from bench.errors import RunFailure
from bench.parallel.crossing import guards
from bench.parallel.crossing.late_updates import LateUpdates
from bench.probe.private.compiler import before_compiling, has_compiled
from bench.probe.private.optimizers import takes_step_hooks
from bench.probe.private.references import is_held, is_held_outside_python, tensors_on_memory
from bench.probe.private.tensors import without_subclasses
from bench.records import CrossBarrier
from bench.system.tensors import is_dense

# torch's optimizers that update each tensor by itself, and keep all that they remember in their state.
_BY_TENSOR = (
    *("ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam", "RAdam"),
    *("RMSprop", "Rprop", "SGD", "SparseAdam"),
)


def lasting_obstacles(parameters: Mapping[str, Tensor], optimizers: Sequence[Optimizer]) -> Iterator[str]:
    """Yield the reasons why no step of this model can cross."""
    known = [getattr(torch.optim, name) for name in _BY_TENSOR]
    for optimizer in optimizers:
        if type(optimizer) not in known or not takes_step_hooks(optimizer):
            yield f"the optimizer {type(optimizer).__name__} may need the whole gradient before any update"
    for name, parameter in parameters.items():
        if not guards.can_guard(parameter):
            yield f"{name} is not a plain nn.Parameter"


class LoopWatch:
    """Watches a user's loop. It lets a step cross only once a forward pass has been rehearsed with guards."""

    def __init__(self, late: LateUpdates, names: Mapping[Tensor, str]) -> None:
        self._steps = 0  # that have begun their next forward pass with updates still to make
        self._late = late
        self._names = names
        self._found: str | None = None  # an obstacle that stays
        self._is_rehearsed = False
        self._rehearsing: set[Tensor] = set()  # the weights that have a guard with no update behind it
        self._unseen: set[Tensor] = set()  # those whose updates no reader had asked for by the backward pass
        self._is_counted = False

    def report(self) -> CrossBarrier:
        """Return how many steps have crossed, and why the others waited if most did."""
        barrier, waits = self._late.barrier, self._late.waits
        reason = barrier.why_kept or (None if self._steps else "the first steps keep it")
        if waits.total() > barrier.steps / 2:
            ((reason, _),) = waits.most_common(1)
        return CrossBarrier(self._steps > 0, self._steps, reason)

    def obstacle(self) -> str | None:
        """Return why this step must not leave anything to the next."""
        if has_compiled():
            return "no guard can stop compiled code before it reads a weight"
        if not self._is_rehearsed:
            return "the loop does not call the model through its wrapper"
        return self._found

    def keep_barrier(self, reason: str) -> None:
        """Let no further step cross."""
        self._found = reason
        self._late.release()

    def before_forward(self, is_rehearsal: bool) -> None:
        """Begin a forward pass. Of those that could be the rehearsal, only the first is."""
        if self._late.has_updates_due and not self._is_counted:
            self._is_counted = True
            self._steps += 1
        if has_compiled():  # which would be compiled anew for the class of a guarded parameter
            self._late.release()
        elif is_rehearsal and not self._is_rehearsed:
            self._is_rehearsed = True
            self._rehearsing = {parameter for parameter in self._names if parameter.requires_grad}
            before_compiling(guards.use_all)
            guards.guard(self._rehearsing, partial(self._see_use, _place(self._names)), self._late.owners)

    def before_backward(self) -> None:
        # A second pass through a graph from before the step has read no weight since.
        self._unseen = set(filter(guards.is_guarded, self._late.unsettled())) if self._is_counted else set()
        self._is_counted = False

    def see_gradient(self, parameter: Tensor) -> None:
        """Note that a pass has given the parameter a gradient, and so has used its weight."""
        if parameter in self._unseen:
            raise RunFailure(
                f"The forward pass read {self._names[parameter]} before its update, in a way that Lockstep "
                "cannot see and that the first steps did not show. Pass cross_barrier=False, or to a "
                "run backend.cross_barrier=false."
            )
        if parameter in self._rehearsing:
            self._found = f"the model reads {self._names[parameter]} unseen, as TorchScript does"
            self._rehearsing.discard(parameter)
            guards.release([parameter])

    def end_rehearsal(self) -> None:
        guards.release(self._rehearsing)
        self._rehearsing = set()

    def before_step(self, optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
        """Settle those of an optimizer's parameters whose updates cannot be put off."""
        self.end_rehearsal()
        due = {parameter for parameter in self._late.unsettled() if not guards.is_guarded(parameter)}
        if due:
            before_compiling(guards.use_all)
        reachable = [p for p in parameters if p in due and _is_within_reach(p)]
        reason = "something else refers to {name}, as a view or a state dict does. Delete that"
        self._late.settle(reachable, reason)
        reachable = [p for p in parameters if p in due and _is_state_within_reach(optimizer, p)]
        self._late.settle(reachable, "the loop keeps the optimizer's state of {name}, as a checkpoint does")

    def _see_use(self, place: object, parameter: Tensor) -> None:
        self._rehearsing.discard(parameter)
        if _place([parameter]) != place:  # another stream could not be made to wait for the update
            self._found = "the model uses its weights in CUDA streams of its own"


def _place(parameters: Iterable[Tensor]) -> object:
    """Return the stream in which the parameters would be used now."""
    device = next(iter(parameters)).device
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def _is_within_reach(parameter: Tensor) -> bool:
    """Return whether the weight can be read without its parameter."""
    with without_subclasses():
        if tensors_on_memory(parameter) > 1:
            return True
        return parameter.requires_grad and is_held_outside_python(parameter)


def _is_state_within_reach(optimizer: Optimizer, parameter: Tensor) -> bool:
    """Return whether the parameter's state can be read without asking the optimizer."""
    if is_held(vars(optimizer), "state"):
        return True
    states = guards.state_of(optimizer)
    if parameter not in states:
        return False
    if is_held(states, parameter):
        return True
    state = states[parameter]
    tensors = [key for key in state if torch.is_tensor(state[key]) and is_dense(state[key])]
    return any(is_held(state, key) or tensors_on_memory(state[key]) > 1 for key in tensors)
