"""Rates and delays as people type them."""

import pytest

from bench.config.fields import identity_fields, to_fields
from bench.config.hydra_config import compose
from bench.config.links import link_changes, links_of


def emulated(rate, delay="2ms"):
    changes = f"link_changes=[{{step:1,host:0,link:{rate}}}]"
    return ["launcher=emulated", f"link={rate}", f"link_delay={delay}", changes]


@pytest.mark.parametrize(
    "rate",
    ["2.5G", "2.5Gbps", "2.5gbps", "2.5GbE", "2.5 Gbit/s", "2.5Gb/s", "2500Mbps", "2.50GBIT", "312.5MByte/s"],
)
def test_each_spelling_of_a_rate_is_that_rate_and_the_same_work(rate):
    config = compose(emulated(rate, "2000us"))
    assert links_of(config, ["node0"])[0].bits_per_second == 2.5e9
    assert link_changes(config, 1, 2)[0].bits_per_second == 2.5e9
    assert identity_fields(to_fields(config)) == identity_fields(to_fields(compose(emulated("2.5gbit"))))
