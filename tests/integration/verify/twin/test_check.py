"""`check` on real scripts, under the real frameworks."""

import json
import os
import signal
import time

import pandas as pd
import pytest
import torch
from checking import still_running
from support import ROOT, exhaustive, run_command, start_command, until

from bench.config.hydra_config import compose
from bench.records import Cause, read_record
from bench.studies.scripts import MISTAKES
from bench.verify.twin.checklist import EPOCH, ORDER

SCRIPTS = ROOT / "examples/scripts"
LOOP = """
    import os, sys, time
    import torch, torch.distributed as dist, toy
    toy.start()
    rank, world = dist.get_rank(), dist.get_world_size()
    model = torch.nn.parallel.DistributedDataParallel(toy.model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    {first}
    for step, (x, y) in enumerate(toy.batches()):
        {before}
        optimizer.zero_grad()
        ({loss}).backward()
        optimizer.step()
"""


def loop(before="pass", loss="(model(x) - y).square().mean()", first="pass"):
    return LOOP.format(before=before, loss=loss, first=first)


def lines_of_the_study(is_wrong):
    lines = compose(["experiment=scripts", "size=full"]).experiment.full
    return [line for line in lines if ("--bug" in line) == is_wrong and "expect=" not in line]


# The docs' commands check those for the Trainer, Lightning and Accelerate, and a GPU test DeepSpeed's.
ALWAYS = [
    "-- fsdp_clip.py --bug",
    "-- uneven_join.py --bug",
]
QUICK = "-- fsdp_clip.py --bug"


def cases(is_wrong):
    always = {line: pytest.param(line, marks=[pytest.mark.quick] * (line == QUICK)) for line in ALWAYS}
    return [always.get(line, exhaustive(line)) for line in lines_of_the_study(is_wrong)]


@pytest.mark.parametrize("line", cases(is_wrong=True))
def test_a_mistake_is_named(check, line):
    status, record, _ = check(line)
    answer = MISTAKES[record.script.command[0].removesuffix(".py")].answer
    if not isinstance(answer, Cause):
        assert (status, record.verdict) == (0, "equivalent")
        assert any(note.startswith(answer) for note in record.notes)
        return
    assert (status, record.verdict, record.finding.cause) == (3, "different", answer)
    if answer == Cause.GRADIENT_SCALE:
        assert record.finding.figures["factor"] == pytest.approx(1 / record.world_size, rel=1e-3)
    if answer == Cause.SAMPLES_DROPPED:
        assert record.finding.figures["dropped"] == 288 - 288 // record.world_size
    if "uneven_join" in line:
        source = (SCRIPTS / "uneven_join.py").read_text().splitlines()
        barrier = next(number for number, text in enumerate(source, 1) if "barrier" in text)
        assert f"in barrier at uneven_join.py:{barrier}, after 10 updates" in record.finding.message


@pytest.mark.parametrize("line", cases(is_wrong=False))
def test_a_correct_script_is_equivalent(check, line):
    status, record, _ = check(line)
    assert (status, record.verdict) == ((5, "unchecked") if "uneven_join" in line else (0, "equivalent"))
    assert len(record.script.steps) >= 8


@pytest.mark.exhaustive
def test_ranks_that_choose_no_gpu_are_each_shown_their_own(check):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1).cuda())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for x in torch.arange(36.0).view(3, 4, 3)[:, dist.get_rank() :: dist.get_world_size()]:
            optimizer.zero_grad()
            model(x.cuda()).mean().backward()
            optimizer.step()
    """
    status, record, printed = check("device=simulated steps=3 -- train.py", script)
    assert (status, any("set_device" in note for note in record.notes)) == (0, True), printed


OWN_LOSS = """
    import tempfile
    import tiny_lm, torch, transformers

    class Mine(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(input_ids=inputs["input_ids"]).logits[:, :-1].flatten(0, 1)
            labels = inputs["labels"][:, 1:].flatten()
            total = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
            return {loss}

    args = transformers.TrainingArguments(
        tempfile.mkdtemp(), per_device_train_batch_size=4, use_cpu=True, report_to=[],
        remove_unused_columns=False, average_tokens_across_devices=True,
    )
    Mine(tiny_lm.model(), args, train_dataset=tiny_lm.rows(), data_collator=tiny_lm.collate).train()
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("loss", "remedy"),
    [
        ("total / (labels != -100).sum()", "if it overrides compute_loss, multiply by args.world_size"),
        ("total / num_items_in_batch", "Multiply the loss by args.world_size"),
        ("total / num_items_in_batch * args.world_size", None),
    ],
)
def test_the_remedies_for_a_trainers_own_loss_lead_to_one_that_is_equivalent(check, loss, remedy):
    status, record, _ = check("steps=2 -- train.py", OWN_LOSS.format(loss=loss))
    assert status == (3 if remedy else 0)
    assert not remedy or remedy in record.finding.message


@pytest.mark.exhaustive
def test_synchronised_batch_norm_is_that_of_the_whole_batch(check):
    status, record, _ = check("steps=4 -- resnet18.py --sync")
    assert (status, record.verdict, len(record.script.steps)) == (0, "equivalent", 4)
    assert not any(note.startswith("Batch norm") for note in record.notes)


@pytest.mark.exhaustive
def test_an_expected_cause_that_splits_the_replicas_is_not_followed_by_another(check):
    status, record, _ = check("expect=learning_rate -- local_plateau.py --bug")
    assert (status, record.finding, len(record.script.steps)) == (5, None, 10)


@pytest.mark.parametrize(
    ("device", "transport", "stand_ins"), [("simulated", "nccl", 0), exhaustive("cpu", "gloo", 2)]
)
def test_a_script_for_gpus_runs_without_them_and_changes_no_file(check, work, device, transport, stand_ins):
    weights = torch.nn.Sequential(*(torch.nn.Identity() for _ in range(6)))
    weights[0], weights[3], weights[5] = (
        torch.nn.Linear(6, 16),
        torch.nn.Linear(16, 16),
        torch.nn.Linear(16, 1),
    )
    torch.save((1, weights.state_dict()), work / "snapshot.pt")
    before = {path: path.read_bytes() for path in work.rglob("*.*")}
    status, record, _ = check(f"device={device} -- spawned_on_cuda.py")
    # It resumes after the first of three epochs, of 96 samples in batches of 2 x 4.
    assert (status, record.verdict, len(record.script.steps)) == (0, "equivalent", 24)
    assert (len(record.script.stand_ins), record.script.kept_apart) == (stand_ins, ["/"])
    assert (record.script.device, record.script.transport, record.script.strategy) == (
        device,
        transport,
        "DDP",
    )
    assert {path: path.read_bytes() for path in work.rglob("*.*")} == before


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ("import no_such_module", "ModuleNotFoundError: No module named 'no_such_module'"),
        exhaustive(loop("1 / (rank != 1 or step != 2)"), "ZeroDivisionError: division by zero"),
    ],
    ids=["at once", "on one rank"],
)
def test_a_script_that_fails_shows_its_own_traceback(check, script, error):
    status, record, printed = check("-- train.py", script)
    assert (status, record.status, record.verdict) == (1, "failed", "unchecked")
    assert 'train.py", line' in printed
    assert error in record.error


def test_a_script_that_stalls_is_ended_with_all_that_it_started(check):
    script = """
        import subprocess, time
        subprocess.Popen(["sleep", "1000"], start_new_session=True)
        time.sleep(1000)
    """
    status, record, _ = check("timeout=1 -- train.py", script)
    assert (status, "no update in timeout=1 seconds" in record.error) == (1, True)


def test_an_interrupted_check_leaves_a_record_and_no_process(work, tmp_path):
    (work / "train.py").write_text("import time; print('started'); time.sleep(1000)")
    log = tmp_path / "out/logs/twin.log"
    with (tmp_path / "printed").open("w") as printed:
        process = start_command(
            "check", f"out={tmp_path}/out", "--", "train.py", cwd=work, output=printed.fileno()
        )
    until(lambda: log.exists() and log.read_text())
    assert still_running(work)
    os.kill(process.pid, signal.SIGINT)
    process.join()
    assert (process.exitcode, read_record(tmp_path / "out").status) == (1, "interrupted")
    assert not still_running(work)


@pytest.mark.exhaustive
def test_what_a_script_does_beside_training_raises_no_alarm(check, work):
    (work / "checkpoints").mkdir()
    script = """
        import os, torch, toy
        from torch.utils.data import DataLoader, DistributedSampler
        toy.start()
        if torch.distributed.get_rank() == 0:
            os.rename("checkpoints", "old")
        data, test = toy.dataset(32), DataLoader(toy.dataset(12, seed=2), 4)
        loader = DataLoader(data, 4, sampler=DistributedSampler(data))
        mean = sum(x.mean(0) for x, _ in loader) / len(loader)
        model = torch.nn.parallel.DistributedDataParallel(toy.model())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        if torch.distributed.get_rank() == 0:
            average = torch.nn.ModuleDict({"online": model.module, "mean": toy.model()})
        for epoch in range(2):
            loader.sampler.set_epoch(epoch)
            for x, y in loader:
                print([model(x).sum().item() for x, _ in test])  # without no_grad
                optimizer.zero_grad()
                (model(x) - y).square().mean().backward()
                optimizer.step()
    """
    status, record, _ = check("-- train.py", script)
    assert (status, {EPOCH, ORDER} - set(record.script.checked)) == (0, set())
    assert [path.name for path in work.iterdir() if path.is_dir()] == ["checkpoints"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("change", "status"),
    [
        ("dist.all_reduce(p.data)", 3),
        ("dist.all_reduce(p.data); p.data /= world", 0),
        ("p.data.clamp_(-0.2, 0.2)", 0),
        ("p.data *= 1 - 0.05 * world", 5),
    ],
)
def test_what_a_script_does_to_its_weights_between_updates_is_compared(check, change, status):
    before = f"for p in model.parameters() if step == 2 else ():\n            {change}"
    assert check("steps=5 -- train.py", loop(before))[0] == status


EXCHANGES_IN_A_HOOK = """model = model.module
    def exchange(*_):
        for p in model.parameters():
            dist.all_reduce(p.grad)
            p.grad /= {divisor}
    optimizer.register_step_pre_hook(exchange)"""


@pytest.mark.exhaustive
@pytest.mark.parametrize(("divisor", "expected"), [("world", (0, None)), ("1", (3, "gradient_scale"))])
def test_the_gradients_are_read_after_the_scripts_own_step_hook(check, divisor, expected):
    status, record, _ = check("steps=3 -- train.py", loop(first=EXCHANGES_IN_A_HOOK.format(divisor=divisor)))
    assert (status, record.finding and record.finding.cause) == expected


@pytest.mark.exhaustive
def test_a_twin_that_outlasts_the_ranks_without_a_loader_does_not_hold_up_the_check(check):
    script = loop().replace("toy.batches()", "[toy.dataset(8)[rank::world]] * (6 // world)")
    started = time.monotonic()
    status, record, _ = check("timeout=3000 -- train.py", script)  # which gives a listing 900 seconds
    assert (status, len(record.script.steps), time.monotonic() - started < 300) == (0, 3, True)


@pytest.mark.exhaustive
def test_a_draw_that_the_twin_lacks_is_seen_after_a_forward_pass_in_the_set_up(check):
    first = "model(torch.zeros(1, 6)); optimizer = torch.optim.SGD(model.parameters(), lr=0.05)"
    script = loop(first=first, loss="(model(x) - y + __import__('random').random()).square().mean()")
    script = script.replace("    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)\n", "", 1)
    status, record, _ = check("steps=4 -- train.py", script)
    assert (status, any("Python's random" in note for note in record.notes)) == (5, True)


@pytest.mark.exhaustive
def test_a_rank_that_has_ended_is_told_with_all_its_updates(check):
    message = check("-- train.py", loop("if rank and step == 3: break"))[1].finding.message
    assert "rank 1 has ended, after 3 updates" in message


@pytest.mark.exhaustive
def test_a_script_that_insists_on_several_gpus_has_a_twin(check):
    assert check("steps=4 -- train.py", loop(first="assert torch.cuda.device_count() >= 2"))[0] == 0


@pytest.mark.exhaustive
def test_a_frozen_parameter_that_follows_the_local_batch_counts_as_a_buffer(check):
    first = """model.module.centre = centre = torch.nn.Parameter(torch.zeros(6), requires_grad=False)
    model.module[0].register_forward_pre_hook(lambda _, x: x[0] - centre)"""
    script = loop(first=first, loss="((model(x) - y).square().mean(), centre.lerp_(x.mean(0), 0.5))[0]")
    finding = check("steps=4 -- train.py", script)[1].finding
    assert (finding.cause, finding.tensor) == ("buffers_differ", "centre")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (loop(loss="__import__('random').random() * model(x).mean()"), "Python's random"),
        (loop("assert world > 1"), "twin_args"),
        (loop(loss="0 * model(x).mean()"), "not learning"),
        (loop(loss="(model(x) - y).square().sum() / (4 * 3)"), "divided by 12"),
        (loop(loss="((model(x) - y).square() * (1 / 4)).sum()"), "divided by 4"),
    ],
    ids=["unseen draws", "no twin", "no gradient", "a multiple of the batch size", "its inverse"],
)
def test_what_cannot_be_judged_is_unchecked_with_the_reason(check, script, reason):
    status, record, _ = check("steps=6 -- train.py", script)
    assert (status, record.verdict) == (5, "unchecked")
    assert any(reason in note for note in record.notes)


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("gan.py", "go after --"),
        ("-- missing.py", "no script missing.py"),
        ("ranks=1 -- gan.py", "ranks=1"),
        ("rank=2 -- gan.py", "ranks"),
        ("expect=[bad_luck] -- gan.py", "coupled_samples"),
        ("device=cuda -- gan.py", "device=cpu"),
    ],
)
def test_bad_input_names_the_fix(check, line, fix):
    status, record, printed = check(line)
    assert (status, record) == (2, None)
    assert fix in printed


@pytest.mark.exhaustive
def test_the_study_sets_a_mistake_beside_its_loss_curve_and_resumes(own_lines, tmp_path):
    lines = (
        f"{start} token_mean.py {end}"
        for start, end in [("--", ""), ("--", "--bug"), ("expect=unequal_weighting --", "--bug")]
    )
    assert run_command(*own_lines("scripts", *lines).split(), "out=study", cwd=tmp_path)[0] == 0
    correct, wrong, going_on = (read_record(path) for path in sorted(tmp_path.glob("study/00*")))
    (row,) = pd.read_csv(tmp_path / "study/mistakes.csv").to_dict("records")
    assert (row["cause"], row["step"], row["named"]) == ("unequal_weighting", 0, True)
    assert (len(wrong.script.losses), len(going_on.script.losses), going_on.verdict) == (24, 24, "unchecked")
    levels = [sum(record.script.losses[12:]) / record.script.losses[0] for record in (going_on, correct)]
    assert row["loss curve"] == f"silent: {abs(levels[0] / levels[1] - 1):.1%}"

    # The script's own data: a rank weighs a half, and should weigh its share of the tokens.
    torch.manual_seed(0)
    torch.randint(1, 20, (24, 12, 10))
    tokens = torch.randint(1, 11, (24, 12))[0]
    share = float(tokens[wrong.finding.rank :: 2].sum() / tokens.sum())
    assert wrong.finding.figures["weight"] == pytest.approx(0.5 / share, rel=1e-3)

    path = next(tmp_path.glob("study/001*/run.json"))
    fields = json.loads(path.read_text())
    fields["finding"]["cause"] = "gradient_scale"
    path.write_text(json.dumps(fields))
    status, printed = run_command("resume=study", cwd=tmp_path)
    assert (status, "DOES NOT HOLD: 0 of 1 checks of a mistake" in printed) == (4, True)


def test_the_study_stops_short_of_a_conclusion_if_a_script_fails(own_lines, tmp_path):
    arguments = own_lines("scripts", "timeout=1 -- -m no_such_module").split()
    status, printed = run_command(*arguments, cwd=tmp_path)
    assert (status, "draws no conclusion" in printed) == (1, True)
    assert run_command(*arguments, "nodes=3", cwd=tmp_path)[0] == 2


@pytest.mark.exhaustive
def test_a_script_that_catches_an_error_in_its_optimizers_step_is_unchecked(check):
    first = """
    import contextlib
    with contextlib.suppress(ZeroDivisionError):
        torch.optim.SGD(model.parameters()).step(lambda: 1 / 0)
"""
    status, record, _ = check("steps=3 -- train.py", loop(first=first))
    assert (status, any("step did not return" in note for note in record.notes)) == (5, True)
