"""What the command line alone shows to be wrong is refused, in one line that names the fix."""

import pytest


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("model.args.url=${oc.env:HOME} model=custom model.factory=a:b", "read the variable itself"),
        ("train.py", "python -m bench -- train.py"),
        ("bakend=ddp", "Did you mean backend?"),
        ("+momentum=0.9", "optimizer.momentum"),
        ("backend=bagua", "byteps_ddp"),
        ("experiment=nope", "faults"),
        ("nodes=0", "from 1 to 128"),
        ("nodes=true", "whole number"),
        ("nodes=1000000000", "from 1 to 128"),
        ("nodes=1,2", "Add -m"),
        ("nproc_per_node=[4,0]", "from 1 to 128"),
        ("nproc_per_node=[1,1,1] nodes=2", "Use nodes=3"),
        ("nproc_per_node=100", "at most 128"),
        ("global_batch=100", "Use global_batch=96 or 128"),
        ("accumulate=2 global_batch=64", "only one of the two"),
        ("batch_size=many", "whole number"),
        ("steps=-1", "steps=1 or more"),
        ("steps=", "whole number"),
        ("lr=1e+39", "or less"),
        ("size=full", "Add an experiment"),
        ("steps=1.5e0", "whole number"),
        ("paced_speed=100", "paced=true"),
        ("model.mb=4", "model=payload"),
        ("lr=nan", "finite"),
        ("lr=(", "Write a value"),
        ("shuffle=maybe", "true or false"),
        ("check=off", "every_step"),
        ("dtype=float16", "float64"),
        ("gpus=2 nproc_per_node=3", "Leave one of them out"),
        ("gpus=2 device=cpu", "Leave one of them out"),
        ("autocast=bfloat16 dtype=float64", "Use dtype=float32"),
        ("checkpoint_every=5 fault=same_data", "Leave one of them out"),
        ("max_global_batch=512", "adaptive_batch=true"),
        ("max_global_batch=32 adaptive_batch=true", "Use 64 or more"),
        ("lr_scaling=lena adaptive_batch=true", "Leave it out"),
        ("loader_workers=1 adaptive_batch=true", "Leave it out"),
        ("server", "HOST:PORT"),
        ("--build", "doctor"),
        ("optimizer.nesterov=true", "optimizer.momentum=0.9"),
        ("optimizer.momentum=0.9 optimizer=adamw", "optimizer=sgd"),
        ("threads=2 reduction=exact", "threads=1"),
        ("model=custom", "model.factory=module:name"),
        ("model.args=3 model=alexnet", "model.args.NAME=VALUE"),
        ("expect=same_data", "duplicate_samples"),
        ("nonsense", "KEY=VALUE"),
        ("--nodes=2", "KEY=VALUE"),
    ],
)
def test_bad_input_names_the_key_the_value_and_the_fix(refusal, line, fix):
    message = refusal(line)
    assert line.split()[0] in message
    assert fix in message
    assert message.count("\n") == 1


def test_one_bad_run_stops_a_sweep_before_its_first(refusal):
    assert "global_batch=100" in refusal("-m global_batch=64,100")
    assert "more than 2000 runs" in refusal("-m seed=range(1000000000)")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("nodez: 3", "nodez"),
        ("nodes: [", 'in "experiment/mine.yaml", line'),
        ("- nodes", "Cannot compose"),
        ("check: off", "check=False"),
        ("nodes: '3'", "nodes='3'"),
        ("backend: ddp", "override /backend"),
        ("experiment: {full: [seed=1]}", "size=full"),
        ('experiment: {quick: ["label=it\'s"]}', "open quote"),
    ],
)
def test_a_mistake_in_a_users_file_is_bad_input(refusal, tmp_path, text, said):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(f"# @package _global_\n{text}\n")
    assert said in refusal(f"--config-dir {tmp_path} experiment=mine")
