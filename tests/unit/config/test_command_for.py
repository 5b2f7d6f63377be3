"""The command that a report gives for a row."""

import shlex

import pytest

from bench.config.command import command_for
from bench.config.fields import identity_fields, to_fields
from bench.config.hydra_config import compose


@pytest.mark.parametrize(
    "line",
    [
        "optimizer=adamw optimizer.weight_decay=0 dataset=synthetic nproc_per_node=[4,3] lr=1e-7",
        "backend=ddp_fp16 model=payload launcher=emulated link=1gbit "
        "link_changes=[{step:1,host:0,link:5mbit}]",
        "model=custom model.factory=a/b.py:c \"model.args={d:'007',e:'x, y',f:[1.5,null]}\" 'label=a $b, "
        "(c)'",
        "experiment=byteps_loss_curve model=alexnet gpus=2",
    ],
)
def test_a_rows_command_gives_its_config_again(line):
    fields = identity_fields(to_fields(compose(shlex.split(line)))) | {"experiment.name": ""}
    assert identity_fields(to_fields(compose(shlex.split(command_for(fields))[3:]))) == fields
