"""Keys that need or exclude each other, and the layout of a config that leaves it open."""

from dataclasses import replace

import pytest

from bench.config import validate
from bench.config.fields import TYPES
from bench.config.hydra_config import compose, group_options, single
from bench.config.schema import Config, keys
from bench.config.validate import Allocation, resolve_layout
from bench.errors import BadInput, as_typed


def test_every_condition_in_the_tables_names_a_real_key_and_a_real_choice():
    """A slip there would make a rule that never applies."""
    choices = {name: list(map(as_typed, rules.choices)) for name, rules, _ in keys(Config())}
    rows = [*validate._NEEDS.items(), *(row[:2] for row in validate._CONFLICTS)]
    for term in {term for row in rows for condition in row for term in condition.split()}:
        key, _, value = term.partition("=")
        assert key in TYPES or value in group_options(key), term
        assert not (value and choices.get(key)) or value in choices[key], term


def test_a_condition_of_two_terms_needs_both():
    assert compose(["autocast=float16", "lr_scaling=linear"]).lr_scaling == "linear"
    with pytest.raises(BadInput, match="does not go with lr_scaling=linear warmup=adaptive"):
        compose(["autocast=float16", "lr_scaling=linear", "warmup=adaptive"])


@pytest.mark.parametrize(
    ("typed", "allocation", "ranks_per_node", "servers"),
    [
        ({}, None, (1, 1), None),
        ({"gpus": 4}, None, (4,), None),
        ({"nproc_per_node": [2, 1, 1]}, None, (2, 1, 1), None),
        ({}, Allocation((4, 3)), (4, 3), None),
        ({"nodes": 2}, Allocation((4, 4, 3), server_hosts=2), (4, 4), 2),
    ],
)
def test_what_was_not_typed_is_the_allocations_or_the_default(typed, allocation, ranks_per_node, servers):
    config = resolve_layout(replace(single([], None).config, **typed), allocation)
    assert (config.ranks_per_node, config.servers) == (ranks_per_node, servers)
