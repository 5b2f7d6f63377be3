"""`bench.watch` raises no false alarm, and neither ends nor stalls the job that it watches."""

import os
import threading
from contextlib import nullcontext

import odd_loops as loops
import pytest
import torch
import torch.distributed as dist
from support import on_every_rank
from torch.nn.parallel import DistributedDataParallel

import bench

# For each script and kind of it: words of the note that says why.
UNCHECKED = {
    loops.partial_replica: {
        **dict.fromkeys(["subgroup", "subgroup_inner", "subgroup_by_hand"], "subgroup"),
        "flat": "flat shards",
        "experts": "as shards do",
        "stages": "the same parameters",
    },
    loops.changed_gradient: {
        **dict.fromkeys(["noise", "faint_noise", "centralised", "mask", "sign"], "is not their mean"),
        "cancelled": "0 times the mean",
        "multiplied": "3 times the mean",
        "damped": "0.3333 times the mean",
        "normalised": "times the mean",
        "skipped": "skip a batch",
    },
    loops.by_hand: {
        "weighted_ranks": "is not their mean",
        "averaged_weights": "weights stayed equal",
        "in_the_optimizer": "weights stayed equal",
    },
    loops.accumulation: {
        "clip_between": "is not their mean",
        "over_steps": "accumulate over steps",
        "decayed": "did not start from zero",
    },
    loops.equal_inputs: {"constant": "constants", "prompt": "not the targets"},
    loops.local_state: dict.fromkeys(["outer", "inner", "replicate", "frozen"], "keep its own"),
    loops.summed: dict.fromkeys(["total", "two_terms", "two_means"], "share of the whole"),
    loops.odd_tensor: {"complex_weight": "complex"},
    loops.failure_on_one_rank: dict.fromkeys(
        [
            "interface",
            "watch.probe.tensors_in",
            "watch.probe.describe_loss",
            "watch.probe.ScriptProbe.evidence",
            "watch.exchange.packed",
            "watch.exchange._fit",
            "rules.scale.ScaleRule.first_wrong",
        ],
        "failed on rank 1",
    ),
    loops.uneven: {
        **dict.fromkeys(["join", "inside_join", "skip"], "same number of steps"),
        "exception": "rank 1 left the block",
    },
}
CONSISTENT = {
    loops.summed: ["all_tokens", "in_the_loss", "weighted_mean"],
    loops.partial_replica: ["fsdp", "fsdp_orig", "fsdp_inner", "fsdp_deep", "fsdp2", "zero"],
    loops.closure: ["sgd", "lbfgs"],
    loops.gan: [None],
    loops.changed_midway: [None],
    loops.odd_tensor: ["bool", "empty_weight", "float8_weight"],
}
SUMS = {loops.summed: ["local_tokens", "local_samples", "half_mean"]}
OTHERS = {
    loops.odd_tensor: ["lazy", "sparse", "conjugate", "quantised", "meta"],
    loops.closure: ["no_exchange"],
}


def cases(*tables):
    return [(script.__name__, kind) for table in tables for script, kinds in table.items() for kind in kinds]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    def every_case(job, rank):
        backward, engine, found = torch.autograd.backward, torch.autograd._engine_run_backward, {}
        for name, kind in (*cases(UNCHECKED, CONSISTENT, SUMS, OTHERS), ("absent_rank", None)):
            found[name, kind] = getattr(loops, name)(*filter(None, [kind]))
            # The script's own collectives are still in step, and so are the names of its groups.
            dist.all_reduce(ranks := torch.ones(()), group=(group := dist.new_group()))
            dist.barrier()
            dist.destroy_process_group(group)
            assert ranks == 3
        assert torch.autograd.backward is backward
        assert torch.autograd._engine_run_backward is engine
        assert not torch.nn.modules.module._has_any_global_hook()
        assert "lockstep" not in [thread.name for thread in threading.enumerate()]
        return found

    return on_every_rank("nodes=3", every_case, tmp_path_factory.mktemp("logs"), timeout=300)


@pytest.mark.parametrize(("name", "kind"), cases(UNCHECKED))
def test_what_may_be_meant_or_cannot_be_seen_is_unchecked_with_the_reason(outcomes, name, kind):
    for watched in (found[name, kind] for found in outcomes):
        assert watched.verdict == "unchecked", str(watched)
        assert UNCHECKED[getattr(loops, name)][kind] in str(watched)


@pytest.mark.parametrize(("name", "kind"), cases(CONSISTENT))
def test_a_correct_script_is_consistent_and_hears_what_was_not_checked(outcomes, name, kind):
    for watched in (found[name, kind] for found in outcomes):
        assert (watched.verdict, watched.steps_checked) == ("consistent", 4), str(watched)
        assert "Not checked: whether each rank's own gradient" in str(watched).splitlines()[0]


@pytest.mark.parametrize("case", cases(SUMS))
def test_a_sum_of_local_means_is_named(outcomes, case):
    assert "summed, not averaged" in str(outcomes[0][case])
    assert outcomes[0][case].finding.cause == "gradient_scale"


def test_a_mistake_inside_a_closure_is_named(outcomes):
    assert outcomes[0]["closure", "no_exchange"].finding.cause == "not_reduced"


@pytest.mark.parametrize("kind", OTHERS[loops.odd_tensor])
def test_training_goes_on_whatever_a_buffer_holds(outcomes, kind):
    watched = outcomes[0]["odd_tensor", kind]
    assert (watched.finding, watched.steps) == (None, loops.STEPS)


def test_a_rank_that_never_enters_costs_the_timeout_and_no_more(outcomes):
    assert "within timeout=0.5" in str(outcomes[1]["absent_rank", None])


def under_accelerate(is_told):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), loops.network()
    model, optimizer = accelerator.prepare(model, loops.sgd(model))
    with bench.watch(model, optimizer) if is_told else bench.watch() as watched:
        for inputs, targets in loops.batches(2 * loops.STEPS):
            with accelerator.accumulate(model):
                accelerator.backward(loops.mse_loss(model(inputs), targets))
                optimizer.step()
                optimizer.zero_grad()
    return watched


def under_lightning(subjects=None):
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = loops.network()

        def training_step(self, batch, index):
            return loops.mse_loss(self.layers(batch[0]), batch[1])

        def configure_optimizers(self):
            return loops.sgd(self)

    class Watch(lightning.Callback):
        def on_train_start(self, trainer, module):
            self.block = bench.watch(*subjects(trainer, module))
            self.watched = self.block.__enter__()

        def on_train_end(self, trainer, module):
            self.block.__exit__(None, None, None)

    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=1,
        use_distributed_sampler=False,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        callbacks=[callback := Watch()] if subjects else [],
        **dict.fromkeys(quiet, False),
    )
    with nullcontext() if subjects else bench.watch() as watched:
        trainer.fit(
            Regression(), torch.utils.data.DataLoader(loops.batches(2 * loops.STEPS), batch_size=None)
        )
    return watched or callback.watched


@pytest.mark.exhaustive
def test_frameworks_and_token_counts_are_consistent_on_two_ranks(tmp_path):
    def every_case(job, rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # never used: the group exists
        return [
            loops.summed("all_tokens"),
            loops.summed("in_the_loss"),
            under_accelerate(is_told=True),
            under_accelerate(is_told=False),
            under_lightning(),
            under_lightning(lambda trainer, module: (module, module.optimizers())),
            under_lightning(lambda trainer, module: (trainer.model, trainer.optimizers[0])),
        ]

    for watched in on_every_rank("nodes=2", every_case, tmp_path, timeout=300)[0]:
        assert (watched.verdict, watched.steps, watched.steps_checked) == ("consistent", 6, 4), str(watched)


def test_the_process_group_may_be_destroyed_inside_the_block(tmp_path):
    def destroying(job, rank):
        found = []
        for last in (loops.STEPS - 1, 2):
            model = DistributedDataParallel(plain := loops.network())
            optimizer = loops.sgd(model)
            with bench.watch(model, optimizer, timeout=loops.FOR_EVER) as watched:
                for step, (inputs, targets) in enumerate(loops.batches()):
                    optimizer.zero_grad()
                    loops.mse_loss((plain if step > last else model)(inputs), targets).backward()
                    optimizer.step()
                    if step == last:
                        dist.barrier()
                        dist.destroy_process_group()
            dist.init_process_group("gloo", f"file://{tmp_path}/{last}", rank=rank, world_size=2)
            found.append(watched)
        return found

    for at_the_end, midway in on_every_rank("nodes=2", destroying, tmp_path):
        assert (at_the_end.verdict, midway.verdict) == ("consistent", "unchecked")
        assert "final weights were not compared" in str(at_the_end)
        assert "destroyed" in str(midway)
