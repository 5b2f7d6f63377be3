"""The command that a report prints for a run composes that run's config again."""

import pytest

from bench.config.command import for_hydra, overrides_for
from bench.config.fields import identity_fields, to_fields
from bench.config.hydra_config import compose
from bench.config.settings import parse


def test_the_command_has_only_what_differs_from_the_files_and_the_schema():
    typed = ["backend=ddp_fp16", "dataset=synthetic", "optimizer=adamw", "nodes=2", "seed=3"]
    assert overrides_for(identity_fields(to_fields(compose(typed)))) == typed


@pytest.mark.parametrize("value", ["1e3", "true", "a,b", "it's", "m:f", None, 0.5, [1, "1"], {"a": ["b c"]}])
def test_hydra_reads_a_value_back_as_it_was(value):
    assert repr(parse(f"key={for_hydra(value)}").value()) == repr(value)
