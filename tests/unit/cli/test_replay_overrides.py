"""What `replay=` takes from a record, and what from the command line."""

import pytest

from bench import records
from bench.cli.resume import request_to_replay
from bench.config.fields import to_fields
from bench.config.hydra_config import compose
from bench.config.request import Request


@pytest.mark.parametrize(
    ("original", "typed", "same_as"),
    [
        ("nodes=1 nproc_per_node=4", "nodes=2", "nodes=2 nproc_per_node=4 global_batch=128"),
        ("nodes=1 nproc_per_node=4", "nproc_per_node=2", "nodes=1 nproc_per_node=2 global_batch=128"),
        ("nproc_per_node=[2,1]", "nodes=2", "nproc_per_node=[2,1]"),
        ("gpus=4", "gpus=2", "gpus=2 global_batch=128"),
        ("gpus=4", "nproc_per_node=[2,2]", "device=cuda nproc_per_node=[2,2]"),
        ("", "optimizer=adamw", "optimizer=adamw"),
        ("adaptive_batch=true max_global_batch=128", "adaptive_batch=false", ""),
    ],
)
def test_a_replay_changes_what_was_typed_and_no_more(tmp_path, original, typed, same_as):
    record = records.Record(to_fields(compose(original.split())), {}, "", 1, status=records.Status.OK)
    records.write_record(tmp_path, record)
    assert request_to_replay(Request.of(typed.split(), False, None), tmp_path).config == compose(
        same_as.split()
    )
