"""What ordinary models do besides applying layers. Each feature maps 16 numbers to 16."""

import dataclasses
import functools
import itertools
import logging
import random
import threading
import warnings
from collections import deque

import numpy as np
import theirs
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

WIDTH = 16


def linear():
    return nn.Linear(WIDTH, WIDTH)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        return x * min(1, self.calls / 20)


class LateCounter(Counter):
    """Its state has no effect in the first passes, and so none in the trial."""

    def forward(self, x):
        self.calls += self.training
        return x * (1 + max(0, self.calls - 4) / 10)


class History(nn.Module):
    """State in containers, and in numpy."""

    def __init__(self):
        super().__init__()
        self.recent, self.totals, self.seen = deque(maxlen=3), {"mean": np.float32(0)}, np.zeros(2)

    def forward(self, x):
        self.recent.append(x.detach().mean(0))
        self.totals["mean"] += np.float32(x.mean().item())
        self.seen += [1, len(x)]
        return x - sum(self.recent) / 4 + float(self.totals["mean"] / self.seen[0])


class Recurrent(nn.Module):
    """Carries an activation, with its graph, into the next pass."""

    def __init__(self):
        super().__init__()
        self.layer, self.hidden = linear(), None

    def forward(self, x):
        self.hidden = self.layer(x if self.hidden is None else x + self.hidden.detach().mean(0)).tanh()
        return self.hidden


class RandomTable(nn.Module):
    """Drawn when it is built, and no buffer, so that no backend sends it."""

    def __init__(self):
        super().__init__()
        self.table, self.order = torch.randn(WIDTH, WIDTH) / 4, np.random.permutation(WIDTH)

    def forward(self, x):
        return (x @ self.table)[:, self.order]


class Generators(nn.Module):
    def __init__(self):
        super().__init__()
        self.of_torch, self.of_python = torch.Generator().manual_seed(1), random.Random(2)
        self.of_numpy, self.legacy = np.random.default_rng(3), np.random.RandomState(4)

    def forward(self, x):
        shift = self.of_python.random() + self.of_numpy.random() + self.legacy.rand() + np.random.rand()
        return x + (torch.rand(x.shape, generator=self.of_torch) + shift) / 10


class Schedule:
    def __init__(self):
        self.value = 1.0

    def __call__(self):
        self.value *= 0.9
        return self.value


class Helpers(nn.Module):
    """State in an object of the user's, beside things that cannot be copied."""

    def __init__(self):
        super().__init__()
        self.schedule, self.lock, self.log = Schedule(), threading.Lock(), logging.getLogger("helpers")

    def forward(self, x):
        with self.lock:
            return x * self.schedule()


def closure():
    layer, calls = linear(), 0

    def anneal(module, inputs, output):
        nonlocal calls
        calls += 1
        return output / (1 + calls / 10) + layer.bias

    layer.register_forward_hook(anneal)
    return layer


def masked():
    layer, mask = linear(), torch.rand(WIDTH, WIDTH) < 0.5
    layer.weight.register_hook(lambda gradient: gradient * mask)
    return layer


def clamped_after_accumulation():
    def clamp(parameter):
        parameter.grad.clamp_(-0.01, 0.01)

    layer = linear()
    layer.weight.register_post_accumulate_grad_hook(clamp)
    return layer


def backward_hook():
    layer = linear()
    layer.register_full_backward_hook(lambda module, inputs, outputs: (-0.5 * inputs[0],))
    return layer


class Tapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.features = nn.Sequential(linear(), nn.ReLU(), linear()), {}
        self.inner[1].register_forward_hook(lambda module, _, output: self.features.update(hidden=output))

    def forward(self, x):
        return self.inner(x) + self.features["hidden"]


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.polar(torch.ones(8), torch.arange(8.0)), persistent=False)

    def forward(self, x):
        return torch.view_as_real(
            torch.view_as_complex(x.reshape(-1, 8, 2).contiguous()) * self.table
        ).flatten(1)


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x - self.mean


class FilledLate(nn.Module):
    """One buffer is filled, and another registered, from the first batch."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", None)

    def forward(self, x):
        if self.centre is None:
            self.centre = x.detach().mean(0)
        if not hasattr(self, "turn"):
            self.register_buffer("turn", torch.polar(torch.ones(WIDTH), x.detach()[0]).to(torch.complex128))
        return (x - self.centre) * self.turn.real.float()


class Queue(nn.Module):
    """A buffer that grows with the samples."""

    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(0, WIDTH))

    def forward(self, x):
        self.queue = torch.cat([self.queue, x.detach()])
        return x - self.queue.mean(0)


class OddTensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.arange(WIDTH) > 2)
        self.register_buffer("floor", torch.full((WIDTH,), float("-inf")))
        self.register_buffer("codes", torch.ones(WIDTH, dtype=torch.int16))
        self.register_buffer("repeated", torch.ones(1).expand(WIDTH))
        self.register_buffer("graph", torch.eye(WIDTH).roll(1, 0).to_sparse())
        self.register_buffer("same_mask", self.mask)
        self.empty = nn.Parameter(torch.zeros(0))
        self.large = nn.Parameter(torch.tensor([2**60 + 1]), requires_grad=False)
        self.phase = nn.Parameter(torch.tensor([1 + 2j]), requires_grad=False)
        self.barrier = nn.Parameter(torch.tensor([float("-inf")]), requires_grad=False)

    def forward(self, x):
        if self.training:
            self.codes += 1
        x = (self.graph @ x.T).T * self.mask * self.repeated + self.empty.sum() + self.codes / 100
        return x.maximum(self.floor + self.barrier) * (self.large % 2) + self.phase.imag / 10


class Teacher(nn.Module):
    """Its forward pass moves a frozen copy towards the weights."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = linear(), linear().requires_grad_(False)

    def forward(self, x):
        self.teacher.weight.data = 0.5 * self.teacher.weight.data + 0.5 * self.student.weight.data
        return self.student(x) + self.teacher(x)


class Constrained(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = linear(), linear()
        self.second.weight, self.view = self.first.weight, self.first.bias.detach()

    def forward(self, x):
        return self.second(self.first(x).tanh()) + self.view


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = linear()

    def forward(self, x):
        return x + self.layer(x) if random.random() < 0.4 else x


class Checkpointed(nn.Module):
    def __init__(self, reentrant=False, times=1):
        super().__init__()
        self.layers, self.reentrant, self.times = nn.Sequential(linear(), nn.Dropout(0.2)), reentrant, times

    def forward(self, x):
        for _ in range(self.times):
            x = checkpoint(self.layers, x, use_reentrant=self.reentrant)
        return x


def scripted():
    return torch.jit.script(nn.Sequential(linear(), nn.BatchNorm1d(WIDTH), nn.GELU(), ScriptedCounter()))


class ScriptedCounter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x / (1 + self.calls / 10)


def quantised():
    from torch.ao import quantization

    layers = nn.Sequential(linear(), nn.ReLU())
    layers.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(layers)


@dataclasses.dataclass(slots=True)
class Tally:
    calls: int = 0


class Elsewhere(nn.Module):
    """Counts in slots, in a function's attribute and in an iterator. Each first matters after the trial."""

    def __init__(self):
        def scale():
            scale.calls += 1
            return 1 if scale.calls < 6 else 0.9

        super().__init__()
        scale.calls = 0
        self.tally, self.scale, self.stream = Tally(), scale, itertools.count()
        self.unused = torch.empty(3, device="meta")

    def forward(self, x):
        self.tally.calls += 1
        return x * self.scale() * (1 if self.tally.calls < 7 else 0.8) * (1 if next(self.stream) < 7 else 1.1)


class Phases(Counter):
    """In mid-run it freezes a layer, removes a hook and swaps an activation."""

    def __init__(self):
        super().__init__()
        self.layers, self.spare = nn.Sequential(linear(), nn.ReLU()), nn.Tanh()
        self.handle = self.layers[0].register_forward_hook(lambda module, inputs, output: output / 2)

    def forward(self, x):
        self.calls += 1
        if self.calls == 5:
            self.layers[0].weight.requires_grad_(False)
            self.handle.remove()
            self.layers[1] = self.spare
        return self.layers(x)


class InnerGradient(nn.Module):
    def forward(self, x):
        if not hasattr(self, "origin"):
            self.origin = torch.zeros(WIDTH, requires_grad=True)
        if not self.training:
            return x
        return x + torch.autograd.grad((x + self.origin).square().mean(), self.origin, create_graph=True)[0]


class MixedTypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = linear().half().requires_grad_(False)
        self.register_buffer("total", torch.eye(WIDTH, dtype=torch.float64))

    def forward(self, x):
        return (x.double() @ self.total).float() + self.frozen(x.half()).float()


# Those whose ranks stay alike only if all take the same number of passes.
NEED_EVEN_STEPS = {"teacher", "constrained"}
FEATURES = {
    "counter": Counter,
    "late_counter": LateCounter,
    "history": History,
    "recurrent": Recurrent,
    "random_table": RandomTable,
    "generators": Generators,
    "helpers": Helpers,
    "closure": closure,
    "masked": masked,
    "clamped_after_accumulation": clamped_after_accumulation,
    "backward_hook": backward_hook,
    "tapped": Tapped,
    "rotary": Rotary,
    "average": Average,
    "filled_late": FilledLate,
    "queue": Queue,
    "odd_tensors": OddTensors,
    "teacher": Teacher,
    "constrained": Constrained,
    "tied": Tied,
    "skipping": Skipping,
    "checkpointed": Checkpointed,
    "scripted": scripted,
    "quantised": quantised,
    "elsewhere": Elsewhere,
    "phases": Phases,
    "inner_gradient": InnerGradient,
    "mixed_types": MixedTypes,
    "batch_norm": lambda: nn.BatchNorm1d(WIDTH, momentum=None),
    "spectral_norm": lambda: parametrizations.spectral_norm(linear()),
    "orthogonal": lambda: parametrizations.orthogonal(linear()),
    "old_weight_norm": lambda: nn.utils.weight_norm(linear()),
    "old_spectral_norm": lambda: nn.utils.spectral_norm(linear()),
    "pruned": lambda: prune.random_unstructured(linear(), "weight", 0.3),
}


class Stream(nn.Module):
    """State that can be copied, but not saved."""

    def __init__(self, scales=(1, 0.5, 0.25, 2, 3)):
        super().__init__()
        self.scales = itertools.cycle(scales)

    def forward(self, x):
        return x * next(self.scales)


class LateHook(Counter):
    """In mid-run it makes a layer, and adds a hook whose closure it reads."""

    def __init__(self, of_gradient=False):
        super().__init__()
        self.layers, self.seen, self.of_gradient = nn.Sequential(linear(), nn.ReLU()), [0], of_gradient

    def forward(self, x):
        self.calls += 1
        if self.calls == 6 and self.of_gradient:
            self.layers[0].weight.register_hook(lambda gradient: gradient / 2)
        elif self.calls == 6:
            self.layers[0].register_forward_hook(lambda _, __, output: self.seen.__setitem__(0, output))
            self.layers[1] = nn.Tanh()
        return self.layers(x) + self.seen[0]


class Cached(nn.Module):
    def forward(self, x):
        return x + random_table()


@functools.cache
def random_table():
    return torch.randn(WIDTH)


class FromNumpy(nn.Module):
    """It trains only once its buffer has been cast."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.from_numpy(np.ones(WIDTH)))

    def forward(self, x):
        return x - self.mean


class Hidden(nn.Module):
    """State that cannot even be copied."""

    def __init__(self):
        super().__init__()
        self.scales = (1 / n for n in itertools.count(1))

    def forward(self, x):
        return x * next(self.scales)


class Unseeded(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.tensor(np.random.default_rng().random(WIDTH)).float()

    def forward(self, x):
        return x * self.table


class LateNoise(Counter):
    def forward(self, x):
        self.calls += 1
        return x * (random.SystemRandom().random() if self.calls > 12 else 1)


class Unfreezing(Counter):
    def __init__(self, after):
        super().__init__()
        self.layer, self.after = linear().requires_grad_(False), after

    def forward(self, x):
        self.calls += 1
        return self.layer.requires_grad_(self.calls > self.after)(x)


PASSES = 0


class Global(nn.Module):
    """State that every instance shares."""

    warmth = 0.0

    def forward(self, x):
        global PASSES
        PASSES += 1
        Global.warmth += 0.1
        theirs.PASSES += 1
        return x * min(1, PASSES / 20) * Global.warmth / theirs.PASSES


OTHERS = {
    "stream": Stream,
    "late_stream": lambda: Stream([1] * 6 + [0.5] * 9),
    "late_hook": LateHook,
    "late_gradient_hook": lambda: LateHook(of_gradient=True),
    "cached": Cached,
    "from_numpy": FromNumpy,
    "hidden": Hidden,
    "unseeded": Unseeded,
    "late_noise": LateNoise,
    "unfreezing": lambda: Unfreezing(1),
    "late_unfreezing": lambda: Unfreezing(8),
    "global": Global,
    "reentrant": lambda: Checkpointed(reentrant=True),
    "reentrant_twice": lambda: Checkpointed(reentrant=True, times=2),
}


def build(names, script=False):
    with warnings.catch_warnings(action="ignore"):  # several are deprecated, and in wide use
        middle = [(FEATURES | OTHERS)[name]() for name in names]
        model = nn.Sequential(nn.Flatten(), nn.Linear(784, WIDTH), *middle, nn.Linear(WIDTH, 10))
        return torch.jit.script(model) if script else model


_BUILT = {}


def built_once(names):
    """As a notebook's `lambda: model` does."""
    if not _BUILT:
        _BUILT["model"] = build(names)
    return _BUILT["model"]


class AnnealedLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, output, target):
        self.calls += 1
        return nn.functional.cross_entropy(output / self.calls.sqrt(), target)
