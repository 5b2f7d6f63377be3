"""Each of the probe's hooks fires, serves any listener, and leaves torch as it found it."""

import copy
from collections import Counter
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from bench.probe.hooks import Listener, is_accumulating, is_in_backward, listening
from bench.probe.loaders import LoaderIterator
from bench.system.patching import patched


def listener(**events):
    """Return a listener with these functions as its methods."""
    return type("Few", (Listener,), {event: staticmethod(hear) for event, hear in events.items()})()


def logging(log, *events):
    return listener(**{event: lambda *_, event=event: log.append(event) for event in events})


def sgd():
    return torch.optim.SGD([nn.Parameter(torch.ones(()))], lr=1)


class Scaled(nn.Module):
    def forward(self, x, *, by):
        return x * by


class PhaseTimer(Listener):
    """Adds up the time in each phase of a loop, as a profiler of somebody else's script would."""

    def __init__(self, clock):
        self.seconds, self.steps = Counter(), 0
        self._clock, self._since, self._phases = clock, clock(), ["other"]

    def _count(self):
        now = self._clock()
        self.seconds[self._phases[-1]] += now - self._since
        self._since = now

    def _enter(self, phase):
        self._count()
        self._phases.append(phase)

    def _leave(self):
        self._count()
        self._phases.pop()

    @contextmanager
    def _phase(self, phase):
        self._enter(phase)
        try:
            yield
        finally:
            self._leave()

    def on_iterate(self, loader, begin):
        real = begin()
        return LoaderIterator(loader, self._phase("data")(real.__next__), real)

    def during_call(self, module):
        return self._phase("backward" if is_in_backward() else "forward")

    def during_backward(self):
        return self._phase("backward")

    def before_step(self, optimizer):
        self._enter("step")

    def after_step(self, optimizer):
        self._leave()
        self.steps += 1


@pytest.mark.parametrize("has_closure", [False, True])
def test_a_listener_can_time_the_phases_of_a_loop(has_closure):
    spent = []  # the clock moves only when the script says so

    class Samples:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            spent.append(1)
            return torch.ones(2)

    class Layer(nn.Linear):
        def forward(self, x):
            spent.append(10)
            return super().forward(x)

    class SlowSGD(torch.optim.SGD):
        def step(self, closure=None):
            spent.append(1000)
            super().step(closure)

    model = nn.Sequential(Layer(2, 2), Layer(2, 1))
    model[0].weight.register_hook(lambda _: spent.append(100))
    optimizer, timer = SlowSGD(model.parameters()), PhaseTimer(lambda: sum(spent))
    with listening(timer):
        for batch in DataLoader(Samples(), batch_size=2):
            spent.append(10_000)
            if has_closure:
                optimizer.step(lambda batch=batch: model(batch).sum().backward())
            else:
                model(batch).sum().backward()
                optimizer.step()
    assert timer.steps == 3
    assert timer.seconds == {"data": 6, "forward": 60, "backward": 300, "step": 3000, "other": 30_000}


def test_whatever_is_made_copied_or_unpickled_is_heard_of():
    made = []
    with listening(
        listener(**dict.fromkeys(["on_new_module", "on_new_optimizer", "on_new_loader"], made.append))
    ):
        model = nn.Linear(1, 1)
        expected = [model, copy.deepcopy(model), torch.optim.Adam(model.parameters()), DataLoader([1])]
    assert made == expected


def test_a_call_is_heard_with_its_keywords_which_can_be_replaced():
    heard, module = [], Scaled()
    module.register_forward_pre_hook(lambda *_: heard.append("own pre-hook"))
    module.register_forward_hook(lambda *_: heard.append("own hook"))

    def before_call(module, args, kwargs):
        heard.append((args, kwargs))
        return (5,), {"by": 7}

    with listening(listener(before_call=before_call, after_call=lambda _, *given: heard.append(given))):
        assert module(2, by=3) == 35
    assert heard == [((2,), {"by": 3}), "own pre-hook", ((5,), {"by": 7}, 35), "own hook"]
    assert module(2, by=3) == 6


def test_an_error_reaches_the_context_of_a_call_or_a_pass_and_then_the_script():
    log = []

    @contextmanager
    def during(*_):
        try:
            yield
        except (TypeError, RuntimeError) as error:
            log.append(type(error))
            raise

    with listening(listener(during_call=during, during_backward=during)):
        with listening(logging(log, "after_call", "after_backward")):
            with pytest.raises(TypeError, match="by"):
                Scaled()(1)
            with pytest.raises(RuntimeError, match="does not require grad"):
                torch.ones(()).backward()
        assert not is_in_backward()
    assert log == [TypeError, RuntimeError]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoints_second_forward_pass_is_part_of_one_backward_pass(is_reentrant):
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return 2 * args[0].exp() if function is torch.exp else function(*args, **kwargs or {})

    class Exp(nn.Module):
        def forward(self, x):
            return torch.exp(x) * x

    log, x = [], torch.zeros((), requires_grad=True)
    hearing = listener(
        before_call=lambda *_: log.append(is_in_backward()), before_backward=lambda _: log.append("pass")
    )
    hearing.modes = [Doubling()]
    with listening(hearing):
        checkpoint(Exp(), x, use_reentrant=is_reentrant).backward()
    assert (log, x.grad) == ([False, "pass", True], 2)


def test_only_backward_is_a_pass_and_its_seeds_can_be_replaced():
    x, states, passes = torch.ones((), requires_grad=True), [], []
    x.register_hook(lambda _: states.append((is_in_backward(), is_accumulating())))

    def before_backward(backward):
        backward.seeds = (backward.seeds[0] / 4,)

    with listening(listener(before_backward=before_backward, after_backward=passes.append)):
        assert torch.autograd.grad(8 * x, x) == (8,)
        loss = 8 * x
        loss.backward()
    assert (x.grad, states) == (2, [(True, False), (True, True)])
    assert [backward.outputs[0] is loss for backward in passes] == [True]


def test_a_scaler_is_heard_with_its_pass_and_when_it_skips_a_step():
    log, optimizer, scaler = [], sgd(), torch.amp.GradScaler("cpu")
    (weight,) = optimizer.param_groups[0]["params"]
    scalers = listener(before_backward=lambda backward: log.append(backward.scaler))
    with listening(scalers), listening(logging(log, "after_step", "on_step_skipped")):
        for factor in (1, torch.inf):
            scaler.scale(weight * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        weight.backward()
    assert log == [scaler, "after_step", scaler, "on_step_skipped", None]


@pytest.mark.parametrize("by_keyword", [False, True])
def test_the_update_follows_the_scripts_own_hook_and_each_call_of_the_closure(by_keyword):
    class Twice(torch.optim.SGD):
        def step(self, closure):
            closure()
            return super().step(closure)

    log, optimizer = [], Twice([nn.Parameter(torch.ones(()))])
    optimizer.register_step_pre_hook(lambda *_: log.append("own") if not log else None)

    def closure():
        log.append("closure")
        return 7

    sgd()  # which makes the parent class's step call the hooks too
    with listening(logging(log, "before_step", "before_update", "after_step")):
        assert (optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)) == 7
    assert log == ["own", "before_step", *["closure", "before_update"] * 2, "after_step"]


def test_each_listener_hears_the_outermost_step_that_it_follows():
    class Outer(torch.optim.SGD):
        def step(self):
            inner.step()

    inner, outer, of_all, of_inner = sgd(), Outer([torch.ones(())]), [], []
    picky = listener(follows=lambda optimizer: optimizer is inner, after_step=of_inner.append)
    with listening(listener(after_step=of_all.append)), listening(picky):
        outer.step()
    assert (of_all, of_inner) == ([outer], [inner])


def test_a_loaders_batches_and_length_pass_through_every_listener():
    def adding(number):
        return listener(
            on_iterate=lambda _, begin: (batch + number for batch in begin()),
            on_length=lambda _, measure: measure() + number,
        )

    loader = DataLoader([1, 2], batch_size=None)
    with listening(adding(10)), listening(adding(100)):
        assert (list(loader), len(loader)) == ([111, 112], 112)
    assert (list(loader), len(loader)) == ([1, 2], 2)


def test_a_hook_is_there_only_while_somebody_needs_it():
    def hooks():
        functions = [nn.Module.__init__, torch.autograd._engine_run_backward, DataLoader.__iter__]
        functions += [torch.amp.GradScaler.step, len(optimizer._optimizer_step_pre_hooks)]
        return [*functions, bool(nn.modules.module._has_any_global_hook())]

    optimizer = sgd()
    before = hooks()
    events = ["on_new_module", "after_backward", "on_length", "on_step_skipped", "after_step", "after_call"]
    blocks = [listening(logging([], event)) for event in events]
    optimizer.step()
    for number, block in enumerate(blocks):  # and so not in the reverse of their order
        assert [now == then for now, then in zip(hooks(), before, strict=True)] == [
            n < number for n in range(6)
        ]
        block.close()
    assert hooks() == before


def test_a_patch_that_somebody_has_wrapped_again_stays_in_place_and_does_nothing():
    class Library:
        def answer():
            return 1

    with patched(Library, "answer", lambda original: original() + 10):
        ours = Library.answer
        Library.answer = lambda: ours() + 100
        assert Library.answer() == 111
    assert Library.answer() == 101


def test_a_listener_that_is_added_before_a_call_hears_that_call_through_its_guard():
    log, blocks = [], []

    def guard(method):
        return lambda *details: log.append("guard") or method(*details)

    def add(*_):
        blocks.append(listening(logging(log, "before_call"), guard))

    with listening(listener(before_call=add)):
        nn.Identity()(1)
    blocks[0].close()
    assert log == ["guard", "before_call"]


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_the_compiler_the_exporter_and_the_tracer_meet_no_listener():
    calls, graphs, x = [], [], torch.ones(2)
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    compiled = torch.compile(
        lambda x: model(x), backend=lambda g, _: graphs.append(g) or g.forward, fullgraph=True
    )
    for is_heard in (True, False, True):
        with (
            listening(listener(before_call=lambda module, *_: calls.append(module)))
            if is_heard
            else nullcontext()
        ):
            compiled(x)
    assert (len(graphs), calls) == (1, [])
    with listening(listener(before_call=lambda module, *_: calls.append(module))):
        torch.export.export(model, (x,))
        torch.jit.trace(model, x, check_trace=False)
        compiled(x)
        model[1](x)
    assert calls == [model[1]]


class Copying(torch.optim.Optimizer):
    """A wrapper that takes over the inner optimizer's attributes, and with them its tables of hooks."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        vars(self).update(vars(inner), inner=inner)

    def step(self):
        self.inner.step()


class Delegating(Copying):
    def __init__(self, inner):
        self.inner = inner
        self._patch_step_function()

    def __getattr__(self, name):
        return getattr(self.inner, name)


STEP = ["before_step", "before_update", "after_step"]


@pytest.mark.parametrize("wrapper", [Copying, Delegating])
def test_a_wrapper_that_shares_its_optimizers_hooks_is_heard_once_a_step(wrapper):
    log, optimizer = [], wrapper(sgd())
    with listening(logging(log, *STEP, "on_step_failed")):
        for _ in range(3):
            optimizer.step()
    assert log == STEP * 3


def test_an_optimizer_that_is_reset_by_its_constructor_is_still_heard():
    log, optimizer = [], sgd()
    with listening(logging(log, *STEP)):
        optimizer.step()
        optimizer.__init__(optimizer.param_groups[0]["params"], lr=2)
        optimizer.step()
    assert log == STEP * 2


@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_that_raises_is_reported_and_the_later_ones_are_heard(compiled):
    log, optimizer = [], sgd()
    step = torch.compile(optimizer.step, backend="eager") if compiled else optimizer.step
    with listening(logging(log, *STEP, "on_step_failed")):
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        step()
        step()
    assert log == ["before_step", "on_step_failed", *STEP * 2]


def test_a_compiled_step_within_a_compiled_step_is_no_failure():
    log, optimizer = [], Copying(sgd())
    step = torch.compile(optimizer.step, backend="eager")
    with listening(logging(log, *STEP, "on_step_failed")):
        step()
        step()
    assert log == STEP * 2
