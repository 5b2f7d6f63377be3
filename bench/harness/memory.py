"""What each rank's training takes of memory, measured in one warm-up step.

There are two figures. What a rank holds is the size of the engine's parameters, gradients and optimizer
state. Its peak is the most that was allocated during the step, less a baseline of what is not training's.
"""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor, nn

from bench.harness.loss_scale import LossScale
from bench.harness.workloads.plan import Step
from bench.parallel.engine import Engine, Sharding
from bench.records import Memory
from bench.system import heap
from bench.system.collectives import all_gather_object
from bench.system.devices import Cpu
from bench.system.tensors import dense_parts, is_dense, named_trainable, stored_bytes, tensors_among

_UNMEASURED = nullcontext()


class MemoryMeter:
    """Measures the memory that this rank's training takes.

    Make it before a backend wraps the model, and after the callbacks, so that their memory is left out.
    """

    def __init__(
        self, model: nn.Module, device: Cpu, loss_scale: LossScale, sparse: Iterable[str] = ()
    ) -> None:
        """`sparse` names the parameters whose gradients are sparse."""
        self._device = device
        self._loss_scale = loss_scale
        self._parameters = sum(p.nbytes for p in model.parameters() if is_dense(p))
        self._sparse = dict.fromkeys(sparse, 0)  # each needs the rows of its mean, which is seen last
        self._gradients = sum(p.nbytes for n, p in named_trainable(model).items() if n not in self._sparse)
        gc.collect()
        device.free_workspaces()
        tensors = [*model.parameters(), *model.buffers()]
        allocated_by_model = bytes_behind(tensors) - _bytes_in_files(tensors)
        self._baseline = device.allocated() - allocated_by_model if device.counts_memory() else None
        self.is_due = False  # in the step that is under way
        self._is_measuring = False
        self._peaks: list[int] = []
        self._held = [0, 0, 0]  # the most bytes so far, for each field of `Holdings`
        self._workspaces = 0  # the bytes of the peak that were a library's

    def setup(self, engine: Engine) -> None:
        self._engine = engine

    def before_step(self, step: Step) -> None:
        """Choose the step after the first update, when the optimizer has its state, or else the last."""
        self._end_measured_step()
        updates = self._loss_scale.updates
        self.is_due = updates == 1 or (step.place.ends_run and not updates)

    def measuring(self) -> AbstractContextManager[object]:
        """Enclose a part of the step in which no check is made."""
        return self._measuring() if self.is_due else _UNMEASURED

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        self._is_measuring = True
        with nullcontext() if self._baseline is None else self._device.taking_peak(self._peaks):
            yield
        self.count()
        self._is_measuring = False

    @contextmanager
    def leaving_out(self) -> Iterator[None]:
        """Enclose the making of something that only Lockstep holds, for the rest of the run."""
        before = 0 if self._baseline is None else self._device.allocated()
        yield
        if self._baseline is not None:
            self._baseline += self._device.allocated() - before

    def count(self) -> None:
        """Note what the engine holds. Call it between passes, when no temporary tensor is alive."""
        if self._is_measuring:
            self._held = list(map(max, self._held, map(bytes_behind, self._engine.holdings())))
            for name in self._sparse:
                gradient = self._engine.local_gradients()[name]
                if gradient is not None:
                    self._sparse[name] = stored_bytes(gradient)
            self.sample()

    def sample(self) -> None:
        """Note what is allocated at this moment."""
        if self._is_measuring:
            self._peaks.append(0 if self._baseline is None else self._device.allocated())

    def results(self, sharding: Sharding) -> tuple[list[Memory], Memory | None]:
        """Gather each rank's figures, and return them with what one rank needs if all are cut evenly."""
        self._end_measured_step()
        peak = None
        if self._peaks and self._baseline is not None:
            peak = max(self._peaks) - self._baseline + _bytes_in_files(self._engine.holdings().parameters)
            peak -= self._workspaces
        states = self._engine.local_optimizer_state().values()
        state = sum(stored_bytes(t) for t in tensors_among(v for s in states for v in s.values()) if t.dim())
        parameters, gradients, optimizer = self._held
        ranks = all_gather_object((Memory(parameters, gradients, optimizer, peak), state), tuple[Memory, int])
        needed = Memory(
            self._parameters // sharding.parameter_ranks,
            self._gradients // (sharding.ranks if sharding.stage > 1 else 1) + sum(self._sparse.values()),
            sum(state for _, state in ranks[: sharding.ranks]) // sharding.ranks,
        )
        return ([memory for memory, _ in ranks], needed) if self._peaks else ([], None)

    def _end_measured_step(self) -> None:
        """Find how much of the peak was workspaces. The libraries make them again when they need them."""
        if self.is_due:
            self._workspaces = self._device.free_workspaces()


def bytes_behind(tensors: Iterable[Tensor]) -> int:
    """Return the bytes of their storages, since a view keeps all of its storage alive."""
    parts = (part for tensor in tensors for part in dense_parts(tensor))
    storages = (part.untyped_storage() for part in parts if is_dense(part))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _bytes_in_files(tensors: Sequence[Tensor]) -> int:
    """Return the bytes that were never allocated, as pretrained weights are often mapped from their file."""
    files = heap.mapped_files()
    return bytes_behind(
        t for t in tensors if is_dense(t) and t.is_cpu and any(t.data_ptr() in f for f in files)
    )
