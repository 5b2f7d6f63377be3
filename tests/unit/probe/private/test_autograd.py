"""torch's private names in autograd do what we rely on."""

import pytest
import torch
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.checkpoint import checkpoint

from bench.probe.private import autograd
from bench.system.patching import patched


def test_backward_and_grad_both_enter_the_engine_and_say_which_they_are():
    x, runs = torch.ones((), requires_grad=True), []

    def run(original, outputs, seeds, *args, **kwargs):
        runs.append((outputs, seeds, kwargs["accumulate_grad"]))
        return original(outputs, seeds, *args, **kwargs)

    with patched(*autograd.RUN_ENGINE, run):
        (2 * x).backward()
        torch.autograd.grad(3 * x, x)
    assert runs == [((2,), (1,), True), ((3,), (1,), False)]


def test_clipping_by_norm_scales_the_gradients_through_the_private_name():
    x = torch.zeros(2, requires_grad=True)
    x.grad = torch.tensor([3.0, 4.0])
    with patched(*autograd.SCALE_GRADIENTS, lambda *_: None):
        assert torch.nn.utils.clip_grad_norm_(x, 1) == 5
    assert x.grad.tolist() == [3, 4]


def test_a_node_gives_its_constant_unless_a_hook_has_packed_it():
    x = torch.ones(2, requires_grad=True)
    assert [autograd.second_operand(y.grad_fn) for y in (x * 3, x / 4)] == [3, 4]
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, pytest.fail):
        assert autograd.second_operand((x * torch.tensor(3.0)).grad_fn) is None


def test_a_node_says_whether_it_is_a_mean_and_of_how_many():
    x = torch.ones(2, 3, requires_grad=True)
    assert [autograd.elements_averaged(y.grad_fn) for y in (x.mean(), x.mean(0))] == [6, 6]
    losses = [
        mse_loss(x, x),
        cross_entropy(x, torch.tensor([0, 1])),
        mse_loss(x, x, reduction="sum"),
        x.sum(),
    ]
    assert [autograd.is_mean_loss(loss.grad_fn) for loss in losses] == [True, True, False, False]


def test_a_tensors_tables_are_those_whose_hooks_run():
    x, heard = torch.ones((), requires_grad=True), []
    assert autograd.hook_tables(x) == ({}, {})
    x.register_hook(lambda _: heard.append("before"))
    x.register_post_accumulate_grad_hook(lambda _: heard.append("after"))
    autograd.hook_tables(x).before_accumulation.clear()
    (2 * x).backward()
    autograd.hook_tables(x).after_accumulation.clear()
    (2 * x).backward()
    assert heard == ["after"]


def test_the_engine_runs_only_within_a_backward_pass():
    x, answers = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: answers.append(autograd.is_engine_running()))
    (2 * x).backward()
    assert [*answers, autograd.is_engine_running()] == [True, False]


def test_a_backward_pass_uses_a_value_that_was_written_unseen():
    x = torch.ones((), requires_grad=True)
    square = x * x
    with torch.no_grad(), autograd.unseen_writes((x,)):
        x.fill_(3)
    square.backward()
    assert x.grad == 6


def test_a_call_for_the_end_of_the_whole_pass_waits_for_what_lies_before_a_reentrant_checkpoint():
    before, within, seen = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True), []
    within.register_hook(lambda _: autograd.at_end_of_whole_pass(lambda: seen.append(before.grad)))
    checkpoint(lambda x: x * within, 3 * before, use_reentrant=True).backward()
    assert seen == [3]
