"""torch's private names in the compiler do what we rely on."""

from importlib import import_module

import torch

from bench.probe.private.compiler import (
    EXPORT,
    SWITCH_COMPILER,
    as_if_not_compiling,
    before_compiling,
    cutting_graphs,
    frames_compiled,
    has_compiled,
    never_compile,
    uncompiled,
    uncompiled_itself,
)
from bench.system.patching import patched


def test_compiled_code_is_entered_and_left_through_the_switch():
    are_on = []

    def switch(original, callback):
        are_on.append(callback is not None)
        return original(callback)

    compiled = torch.compile(lambda x: x + 1, backend="eager")
    with patched(import_module(SWITCH_COMPILER[0]), SWITCH_COMPILER[1], switch):
        compiled(torch.ones(1))
    assert (are_on[0], are_on[-1]) == (True, False)


def test_export_goes_through_the_private_name():
    with patched(import_module(EXPORT[0]), EXPORT[1], lambda *_, **__: "ours"):
        assert torch.export.export(torch.nn.Identity(), (torch.ones(1),)) == "ours"


def test_an_uncompiled_function_runs_as_python_within_compiled_code():
    ask = uncompiled(lambda: torch.compiler.is_compiling())
    compiled = torch.compile(lambda x: (x + 1, torch.compiler.is_compiling(), ask()), backend="eager")
    assert compiled(torch.ones(())) == (2, True, False)


def test_a_hook_that_runs_within_compiled_code_stays_python_with_all_that_it_calls():
    weight, seen = torch.ones(1, requires_grad=True), []

    def look(gradient):
        seen.append(((gradient + 1).shape, torch.compiler.is_compiling()))

    def hook(gradient):
        look(gradient)

    never_compile(hook)
    weight.register_hook(hook)
    torch.compile(lambda: weight.sum().backward(), backend="eager")()
    assert seen == [((1,), False)]


def test_a_compiled_function_is_counted():
    before = frames_compiled()
    torch.compile(lambda x: x - 1, backend="eager")(torch.ones(1))
    assert frames_compiled() == before + 1


def test_a_whole_graph_is_noticed_before_it_is_compiled_and_may_be_hidden_from_an_optimizer():
    seen = []

    def notice(_):
        with as_if_not_compiling():
            seen.append(torch.compiler.is_compiling())

    torch.compiler.reset()
    assert not has_compiled()
    before_compiling(notice)
    before_compiling(notice)
    torch.compile(lambda x: x * 3, backend="eager", fullgraph=True)(torch.ones(1))
    assert (has_compiled(), seen) == (True, [False])
    torch.compiler.reset()


def test_a_graph_that_is_compiled_within_a_wrapper_is_cut_at_its_buckets():
    wrapper = object.__new__(torch.nn.parallel.DistributedDataParallel)
    torch.nn.Module.__init__(wrapper)
    wrapper.bucket_bytes_cap = 2**20
    layers, parts = torch.nn.Sequential(*(torch.nn.Linear(600, 600) for _ in range(3))), []

    def compute(inputs):
        return layers(inputs)

    @uncompiled_itself
    def forward(inputs):
        with cutting_graphs(wrapper):
            return compute(inputs)

    with torch._dynamo.config.patch(optimize_ddp=True):
        torch.compile(lambda x: forward(x), backend=lambda graph, _: parts.append(graph) or graph)(
            torch.ones(600)
        )
    assert len(parts) == 3
