"""`with bench.watch():` around whole scripts: sharded, with several optimizers, or with no group yet."""

import gc
import subprocess
import sys
import threading
from contextlib import suppress

import found_loops
import odd_loops
import pytest
import torch
import torch.distributed as dist
from support import ROOT, on_every_rank
from torch.nn.parallel import DistributedDataParallel

import bench
from bench.system.tensors import fingerprint

# Of six steps, 0, 1, 2 and 4 are due. The verdict, the steps that were checked, and all steps.
CORRECT = {
    "loop ddp closure clip": ("consistent", 4, 6),
    "loop zero accumulate no_sync clip": ("consistent", 4, 6),
    "loop fsdp flat accumulate no_sync own_clip": ("consistent", 4, 6),
    "loop fsdp checkpoint reentrant evaluate zeros": ("consistent", 4, 6),
    "loop fsdp accumulate scaler overflow": ("consistent", 4, 5),
    "loop fsdp bfloat16 own_clip": ("approximate", 4, 6),
    "loop fsdp2 accumulate no_sync clip": ("consistent", 4, 6),
    "loop fsdp2 bfloat16 accumulate closure": ("approximate", 4, 6),
    # The evaluation leaves the weights gathered before step 0.
    "loop fsdp2 checkpoint evaluate zero_late": ("consistent", 4, 6),
    "gan ddp": ("consistent", 4 + 3, 6 + 3),
    "gan fsdp2": ("consistent", 4 + 3, 6 + 3),
    "split": ("consistent", 4 + 4, 6 + 6),
    "split two_models": ("consistent", 4, 6),
    # The second optimizer is found only as it takes its first step.
    "folds": ("consistent", 3 + 6, 4 + 34),
    "loader": ("consistent", 4, 6),
    "small_inputs": ("consistent", 4, 6),
    # Steps 0, 100 and the seven powers of two of the first. The second's hooks were off at its step 0.
    "rarely": ("consistent", 9 + 2, 120 + 3),
}
# The cause, the step, and words of the message.
WRONG = {
    "loop fsdp flat clip": ("local_gradient", 0, "call model.clip_grad_norm_()"),
    "loop fsdp no_zero": ("stale_gradient", 1, "zero_grad"),
    "loop fsdp no_shard meddle": ("replicas_differ", 4, "rank 2's Net:first.weight"),
    "loop fsdp2 sum": ("gradient_scale", 0, "every gradient is 3.000 times the mean"),
    "loop fsdp2 same_data": ("duplicate_samples", 0, "ranks 0, 1 and 2"),
    "loop fsdp2 own_rate": ("learning_rate", 0, "rank 1's learning rate is 0.02"),
    "loop zero own_rate": ("learning_rate", 0, "rank 1's learning rate is 0.02"),
    "steps_inside": ("duplicate_samples", 1, "ranks 0, 1 and 2"),
    "gan bare_critic": ("not_reduced", 0, "nothing was exchanged"),
    "split forget_first": ("not_reduced", 0, "nothing was exchanged"),
}
UNCHECKED = {
    "loop fsdp clip_value": "is not their mean",
    "loop ddp post_local": "PostLocalSGDOptimizer",
    "in_backward": "inside a backward pass",
    "best_on_rank_0": "after the training",
    "gathered_head": "gathered from all ranks",
}
ON_FOUR_RANKS = {
    "loop fsdp2 hybrid clip": "consistent",
    "loop fsdp2 hybrid meddle": "different: at step 4 rank 3's Net:first.weight differs",
    "loop fsdp2 bfloat16 accumulate no_sync clip": "approximate",
    "loop fsdp accumulate no_sync zero_late": "consistent",
    "loop fsdp zero_late": "consistent",
    "loop fsdp flat zero_late checkpoint": "consistent",
    "loop fsdp flat checkpoint reentrant evaluate": "consistent",
    "loop fsdp accumulate no_sync closure": "consistent",
    "loop fsdp no_shard accumulate no_sync own_clip": "consistent",
    "loop fsdp2 wide clip": "consistent",
    "loop zero closure": "consistent",
    "loop ddp compile": "consistent",
    "loop ddp compile_all": "consistent",
    "loop fsdp compile": "unchecked",
    "loop fsdp2 compile": "consistent",
}


def hooks():
    modules, optimizers = torch.nn.modules.module, torch.optim.Optimizer.profile_hook_step.__globals__
    return (
        torch.autograd._engine_run_backward,
        dist.destroy_process_group,
        torch._dynamo.eval_frame._maybe_set_eval_frame,
        bool(modules._has_any_global_hook()),
        len(optimizers["_global_optimizer_pre_hooks"]),
        "lockstep" in [thread.name for thread in threading.enumerate()],
    )


def launch(ways, ranks, logs):
    """For each way, on each rank: what was found, and whether the weights are those without watching."""

    def train(way):
        script, *ways = way.split()
        return [p for model in getattr(found_loops, script)(ways) for p in model.parameters()]

    def bits(parameters):
        return [fingerprint(getattr(p, "_local_tensor", p)) for p in parameters]

    def every_way(job, rank):
        gc.freeze()  # spares each block the search through all that was imported
        before, found = hooks(), {}
        for way in ways:
            with bench.watch(timeout=odd_loops.FOR_EVER) as watched:
                parameters = train(way)
            assert hooks() == before
            assert not any(parameter._backward_hooks for parameter in parameters)
            found[way] = watched, bits(parameters) == bits(train(way))
        return found

    return on_every_rank(f"nodes={ranks}", every_way, logs, timeout=600)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return launch([*CORRECT, *WRONG, *UNCHECKED], 3, tmp_path_factory.mktemp("logs"))


def test_watching_changes_no_bit_and_all_ranks_learn_the_same(outcomes):
    for way, (watched, _) in outcomes[0].items():
        assert [found[way] for found in outcomes] == [(watched, True)] * 3, way


@pytest.mark.parametrize("way", CORRECT)
def test_every_due_step_of_a_correct_script_is_checked(outcomes, way):
    watched, _ = outcomes[0][way]
    assert (watched.verdict, watched.steps_checked, watched.steps) == CORRECT[way], str(watched)


@pytest.mark.parametrize("way", WRONG)
def test_a_mistake_is_named(outcomes, way):
    watched, _ = outcomes[0][way]
    assert watched.finding, str(watched)
    assert (watched.finding.cause, watched.finding.step) == WRONG[way][:2], str(watched)
    assert WRONG[way][2] in watched.finding.message


@pytest.mark.parametrize("way", UNCHECKED)
def test_what_cannot_be_followed_is_unchecked_with_the_reason(outcomes, way):
    watched, _ = outcomes[0][way]
    assert (watched.verdict, UNCHECKED[way] in str(watched)) == ("unchecked", True), str(watched)


def test_every_verdict_lists_what_was_not_checked(outcomes):
    for watched, _ in outcomes[0].values():
        assert "python -m bench check" in watched.not_checked[0]
        assert f"Not checked: {'; '.join(watched.not_checked)}." in str(watched)
    assert outcomes[0]["loader"][0].not_checked[1:] == ["the exchange in 2 steps"]
    assert "the inputs" in outcomes[0]["small_inputs"][0].not_checked[1]
    assert "single elements of sharded gradients" in str(outcomes[0]["gan fsdp2"][0])
    assert "update that only one rank makes" in str(outcomes[0]["loop zero accumulate no_sync clip"][0])


@pytest.mark.exhaustive
def test_hybrid_sharding_and_compiled_models_get_their_verdicts(tmp_path):
    for found in launch(ON_FOUR_RANKS, 4, tmp_path):
        assert {
            way: str(watched)
            for way, (watched, is_same) in found.items()
            if not (is_same and str(watched).startswith(f"lockstep: {ON_FOUR_RANKS[way]}"))
        } == {}


@pytest.mark.exhaustive
def test_the_compiler_and_the_exporter_see_nothing_of_it(tmp_path):
    def compiled(job, rank):
        graphs, found = [], []
        options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
        for is_whole_step in (False, True):
            graphs.clear()
            plain = found_loops.Twice()
            model = DistributedDataParallel(plain if is_whole_step else torch.compile(plain, **options))
            optimizer, train = odd_loops.sgd(model), found_loops.train
            if is_whole_step:
                train = torch.compile(train, backend="eager")
            with bench.watch() as watched:
                for batch in odd_loops.batches(8):  # step 8 is due, so the hooks are on
                    train(model, optimizer, [batch])
                torch.export.export(plain, (torch.ones(4, 6),), strict=True)
            found.append((watched.verdict, watched.steps_checked, len(graphs)))
        return found

    assert on_every_rank("nodes=2", compiled, tmp_path) == [[("consistent", 4, 1), ("consistent", 4, 0)]] * 2


@pytest.mark.quick
def test_an_exit_without_an_error_and_a_closure_that_is_called_again_get_their_verdict(tmp_path):
    def exiting(job, rank):
        model = DistributedDataParallel(odd_loops.network())
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
        ((inputs, _),) = odd_loops.batches(1)

        def closure():
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            return 1

        with suppress(SystemExit), bench.watch() as watched:
            optimizer.step(closure)
            sys.exit(0)
        return watched

    for watched in on_every_rank("nodes=2", exiting, tmp_path):
        assert watched.verdict == "consistent", str(watched)
        assert watched.not_checked[1:] == ["all calls of a step's closure but the first"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("trainer_tokens.py", "consistent: 4 of 8 steps"),
        ("accelerate_schedule.py", "consistent: 6 of 18 steps"),
        ("lightning_sum.py", "consistent: 6 of 18 steps"),
        ("fsdp2_tokens.py", "consistent: 6 of 24 steps"),
    ],
)
def test_a_block_around_a_frameworks_whole_script_gives_a_verdict(tmp_path, script, said):
    scripts = ROOT / "examples/scripts"
    (tmp_path / "watched.py").write_text(
        f"import runpy, sys, bench\nsys.path.insert(0, {str(scripts)!r})\n"
        f"with bench.watch():\n    runpy.run_path({str(scripts / script)!r}, run_name='__main__')\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "watched.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stderr.count(f"lockstep: {said}")) == (0, 1), result.stderr


@pytest.mark.exhaustive
def test_the_block_may_hold_the_whole_life_of_the_process_group(tmp_path):
    def script(name, rank, plain, optimizer):
        dist.init_process_group("gloo", f"file://{tmp_path}/{name}", rank=rank, world_size=2)
        model, other = DistributedDataParallel(plain), torch.nn.Linear(1, 1)
        for inputs, targets in odd_loops.batches():
            optimizer.zero_grad()
            odd_loops.mse_loss(model(inputs), targets).backward()
            optimizer.step()
        if name in ("model", "optimizer", "both"):  # it is none of their business
            odd_loops.sgd(other).step()
        if name == "meddle":
            plain[0].bias.data += rank
        dist.destroy_process_group()
        if name == "goes_on":
            optimizer.step()

    def every_case(job, rank):
        dist.destroy_process_group()
        before, found = hooks(), {}
        for name in ("nothing", "model", "optimizer", "both", "meddle", "goes_on"):
            optimizer = odd_loops.sgd(model := odd_loops.network())
            given = {"model": model, "optimizer": optimizer}
            with bench.watch(**{key: given[key] for key in given if name in (key, "both")}) as found[name]:
                script(name, rank, model, optimizer)
            assert hooks() == before
            assert optimizer._optimizer_step_pre_hooks == optimizer._optimizer_step_post_hooks == {}
        dist.init_process_group("gloo", f"file://{tmp_path}/last", rank=rank, world_size=2)
        return found

    for found in on_every_rank("nodes=2", every_case, tmp_path):
        for watched in map(found.get, ("nothing", "model", "optimizer", "both")):
            assert (watched.verdict, watched.steps_checked, watched.steps) == ("consistent", 4, 6)
            assert watched.notes == []
        assert (found["meddle"].verdict, "0.bias differs" in str(found["meddle"])) == ("unchecked", True)
        assert (found["goes_on"].verdict, "destroyed" in str(found["goes_on"])) == ("unchecked", True)
