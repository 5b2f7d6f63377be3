"""A loop that is written for DDP ends in DDP's own bits, whichever lossless backend makes its exchange."""

import importlib
import os
import runpy
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import ddp_loops
import pytest
import torch
import torch.distributed as dist
from ddp_loops import LOOPS, STEPS, trained
from script_jobs import script_job
from support import ROOT, exhaustive, on_every_rank
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import bench
from bench.config.hydra_config import compose
from bench.errors import BadInput, RunFailure
from bench.parallel.swap import refuse_unswappable, swap_ddp
from bench.parallel.wrapper.entry import wrappers
from bench.records import CrossBarrier
from bench.system.patching import around

SCRIPTS = ROOT / "examples/scripts"
HOOK = f"{__name__}:averaging_hook"
CROSSING = "backend.cross_barrier=true backend.bucket_mb=0.001"
# The first two steps keep the barrier, and no forward pass follows the last.
CROSSED = CrossBarrier(True, STEPS - 3, None)


def swap(spec, rank, line):
    """Swap as a run with these keys would, and return the list that gets each `Swapped`."""
    config, swapped = compose(line.split()), []
    options = replace(
        spec.for_process(rank).engine_config,
        ordered=config.reduction == "ordered",
        half_precision=config.backend.compression == "fp16",
        bucket_mb=config.backend.bucket_mb,
    )
    refuse_unswappable(config)
    swap_ddp(config, options, swapped.append)
    return swapped


def assert_refused(function, reason, kind=BadInput):
    with pytest.raises(kind, match=reason):
        function()


def averaging_hook(state, bucket):
    return allreduce_hook(None, bucket)


class Averaging:
    """A user's backend, for models that use all their parameters and have no buffers."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def accumulating(self, *, last):
        return nullcontext()

    def finish_gradients(self):
        for parameter in self.model.parameters():
            dist.all_reduce(parameter.grad.div_(dist.get_world_size()))


class ReplacingTheOptimizer(Averaging):
    def __init__(self, model, optimizer):
        super().__init__(model, torch.optim.SGD(model.parameters()))


def weights_of(loop):
    torch.manual_seed(dist.get_rank())
    return torch.nn.utils.parameters_to_vector(loop()[0].parameters()).detach()


@pytest.mark.parametrize(
    "lines",
    [
        [f"backend=byteps {CROSSING}", f"backend=bucketed {CROSSING}", "backend=allreduce"],
        exhaustive(["backend=ddp reduction=ordered", f"backend=custom backend.hook={HOOK}"]),
        exhaustive(["backend=horovod"]),
        exhaustive(["backend=bucketed", "backend=bucketed reduction=unordered", "backend=ddp"]),
    ],
    ids=lambda lines: lines[0].split()[0],
)
def test_every_loop_ends_in_ddps_bits_and_crosses_where_it_can(tmp_path, lines):
    def body(spec, rank):
        expected = {name: trained(loop) for name, loop in LOOPS.items()}
        for line in lines:
            swapped = swap(spec, rank, line)
            for name, loop in LOOPS.items():
                assert trained(loop) == expected[name], (line, name)
                assert not swapped[-1].notes
                if CROSSING in line and name not in ddp_loops.ROUND_THE_WRAPPER:
                    assert swapped[-1].cross_barrier().crossed, (line, name)
            if CROSSING in line:
                assert swapped[0].cross_barrier() == CROSSED
            elif "bucketed" not in line:
                assert swapped[0].cross_barrier() is None
        return len(expected)

    assert on_every_rank(f"{lines[0]} nodes=2", body, tmp_path) == [len(LOOPS)] * 2


def test_hooks_lossy_backends_and_users_own_give_what_torch_gives_and_say_what_they_did(tmp_path):
    def body(spec, rank):
        plain, in_halves = trained(ddp_loops.without_a_hook), trained(ddp_loops.with_own_hook)
        approximated = trained(ddp_loops.with_own_powersgd)
        assert len({plain, in_halves, approximated}) == 3
        adversarial, sparse = trained(ddp_loops.adversarial), trained(ddp_loops.sparse)
        sharded, clipped = trained(ddp_loops.sharding_the_optimizer), weights_of(ddp_loops.clipping)

        swapped = swap(spec, rank, "backend=ddp backend.bucket_mb=2")
        assert trained(ddp_loops.with_own_hook) == in_halves
        assert trained(ddp_loops.with_own_powersgd) == approximated
        assert [(s.compressed_to, s.is_lossy, s.notes) for s in swapped] == [
            (torch.float16, False, []),
            (None, True, []),
        ]
        assert swapped[0].model.bucket_bytes_cap == 2 * 2**20
        ddp_loops.on_a_subgroup()

        swapped = swap(spec, rank, "backend=ddp_fp16")
        assert trained(ddp_loops.without_a_hook) == in_halves
        ddp_loops.copying()
        assert [s.compressed_to for s in swapped] == [torch.float16] * 3  # the copy that trains is the third
        assert_refused(ddp_loops.sparse, "0.weight has a sparse gradient")
        swapped = swap(spec, rank, "backend=ddp_powersgd")
        assert trained(ddp_loops.without_a_hook) == approximated
        assert swapped[0].is_lossy

        users = [f"backend=custom backend.{key}" for key in (f"hook={HOOK}", f"factory={__name__}:Averaging")]
        for line in ("backend=horovod", "backend=ddp reduction=ordered", *users):
            swapped = swap(spec, rank, line)
            assert trained(ddp_loops.with_own_hook) == plain, line
            assert "fp16_compress_hook was left out" in swapped[0].notes[0]
            assert swapped[0].compressed_to is None
            assert trained(ddp_loops.adversarial) == adversarial, line
            assert_refused(ddp_loops.on_a_subgroup, "averages over 1 of the 2 ranks")
        swap(spec, rank, f"backend=custom backend.factory={__name__}:ReplacingTheOptimizer")
        assert_refused(ddp_loops.plain, "replaces the optimizer")

        swap(spec, rank, "backend=allreduce")
        assert_refused(ddp_loops.leaving_unused_undeclared, "find_unused_parameters=True", RunFailure)
        for line in ("backend=allreduce", "backend=bucketed"):
            swap(spec, rank, line)
            assert trained(ddp_loops.sparse) == sparse, line
            assert trained(ddp_loops.sharding_the_optimizer) == sharded, line
            assert_refused(ddp_loops.ignoring, "told to ignore 0.bias")
            assert_refused(ddp_loops.joining, "calls join")
            assert_refused(ddp_loops.reaching_into_the_reducer, "uses _get_local_used_map")

        swapped = swap(spec, rank, f"backend=bucketed {CROSSING}")
        torch.testing.assert_close(weights_of(ddp_loops.clipping), clipped)
        assert swapped[0].cross_barrier() == CROSSED
        assert "rounding of that norm" in swapped[0].notes[0]
        assert_refused(ddp_loops.sharding_the_optimizer, "ZeroRedundancyOptimizer may need the whole")

        # The script's own choice holds, and the run does not hear of it.
        swapped = swap(spec, rank, "backend=ddp_fp16")
        bench.replace_ddp()
        with pytest.warns(UserWarning, match="fp16_compress_hook was left out"):
            assert trained(ddp_loops.with_own_hook) == plain
        return swapped

    assert on_every_rank("backend=horovod nodes=2", body, tmp_path) == [[], []]


@pytest.mark.exhaustive
def test_a_model_that_is_compiled_before_or_after_it_is_wrapped_ends_in_ddps_bits(tmp_path):
    def body(spec, rank):
        hashes = []
        for line in (None, "backend=allreduce", f"backend=bucketed {CROSSING}"):
            torch.compiler.reset()
            swapped = line and swap(spec, rank, line)
            hashes.append([trained(ddp_loops.compiled_before), trained(ddp_loops.compiled_after)])
        assert hashes[1] == hashes[2] == hashes[0]
        return [each.cross_barrier().reason for each in swapped]

    reasons = on_every_rank("nodes=2", body, tmp_path, timeout=600)
    assert reasons == [["no guard can stop compiled code before it reads a weight"] * 2] * 2


@pytest.mark.exhaustive
def test_sums_in_rank_order_end_in_one_hash_on_three_ranks(tmp_path):
    def body(spec, rank):
        hashes = set()
        for backend in ("byteps", "bucketed", "allreduce", "ddp"):
            swap(spec, rank, f"backend={backend} reduction=ordered {CROSSING}")
            hashes.add((trained(ddp_loops.accumulating), trained(ddp_loops.unused)))
        return len(hashes)

    assert on_every_rank("backend=byteps nodes=3", body, tmp_path) == [1] * 3


@pytest.mark.parametrize(
    ("script", "backend"),
    [
        ("accelerate_schedule.py", "bucketed"),
        exhaustive("trainer_tokens.py", "bucketed"),
        exhaustive("lightning_sum.py", "byteps"),
    ],
)
def test_one_line_lets_a_frameworks_steps_cross_and_end_in_ddps_weights(monkeypatch, script, backend):
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setattr(sys, "argv", [script])

    def train(is_replaced, rank):
        os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2", TORCHELASTIC_RUN_ID="none")
        torch.set_num_threads(1)
        if is_replaced:
            bench.replace_ddp(backend, cross_barrier=True)
        made = []

        @around(DistributedDataParallel, "__init__")
        def _(original, wrapper, *arguments, **named):
            original(wrapper, *arguments, **named)
            made.append(wrapper)

        runpy.run_path(str(SCRIPTS / script))
        weights = torch.nn.utils.parameters_to_vector(made[0].parameters()).tolist()
        return weights, [wrapper.cross_barrier.reason for wrapper in wrappers]

    importlib.import_module("accelerate")  # once for all ranks
    answers = []
    for is_replaced in (False, True):
        with script_job() as job:
            job.start_all(partial(train, is_replaced), [2])
            answers += [job.answer(0), job.answer(1)]
    (expected, _), _, first, second = answers
    assert first == second
    assert first == (pytest.approx(expected, abs=1e-5), [None])  # clipping rounds its norm otherwise


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("backend=serial", "nodes=1"),
        ("backend=zero", "time it as it is"),
        ("backend=fsdp", "time it as it is"),
        ("backend=deepspeed", "time it as it is"),
        ("backend=bucketed reduction=exact", "reduction=ordered"),
        ("backend=horovod reduction=ordered", "cannot add in rank order"),
    ],
)
def test_what_cannot_stand_in_for_ddp_is_refused_before_the_launch(line, fix):
    assert_refused(lambda: refuse_unswappable(compose(line.split())), fix)


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"backend": "horovod"}, "bucketed, byteps"),
        ({"broadcast_buffers": False}, "leaves the buffers to DDP"),
        ({"static_graph": True}, "replace_ddp needs no static_graph"),
    ],
)
def test_replace_ddp_refuses_a_setting_at_once(settings, fix):
    assert_refused(lambda: bench.replace_ddp(**settings), fix)
