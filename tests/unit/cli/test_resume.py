"""The request that `resume=` and `replay=` rebuild from a folder."""

import pytest

from bench.cli.resume import request_to_resume
from bench.config.fields import to_fields
from bench.config.hydra_config import compose
from bench.config.links import links_of
from bench.config.request import Request
from bench.errors import BadInput
from bench.records import Record, write_record


def emulated(rate, delay="2ms"):
    changes = f"link_changes=[{{step:1,host:0,link:{rate}}}]"
    return ["launcher=emulated", f"link={rate}", f"link_delay={delay}", changes]


def test_a_resume_takes_another_spelling_of_its_rate(tmp_path):
    write_record(tmp_path, Record(to_fields(compose(emulated("1000mbit"))), {}, "", 2))
    request = request_to_resume(Request.of(emulated("1GbE"), False, None), tmp_path, None)
    assert links_of(request.config, ["node0"])[0].bits_per_second == 1e9


@pytest.mark.parametrize(("edit", "said"), [({"later_key": 1}, "newer Lockstep"), ({"seed": "one"}, "seed")])
def test_a_config_that_this_release_cannot_use_is_refused(tmp_path, edit, said):
    write_record(tmp_path, Record(to_fields(compose()) | edit, {}, "", 2))
    with pytest.raises(BadInput, match=said):
        request_to_resume(Request.of([], False, None), tmp_path, None)
