"""The backend that a config chooses."""

from importlib import metadata

import pytest

from bench.config.hydra_config import compose
from bench.errors import BadInput
from bench.parallel.registry import backend_for


def test_without_deepspeed_the_error_has_the_install_command(monkeypatch):
    monkeypatch.setattr(metadata, "distributions", lambda name: [])
    with pytest.raises(BadInput, match=r"pip install 'deepspeed==0\.20\.\*'"):
        backend_for(compose(["backend=deepspeed"]))


@pytest.mark.parametrize(
    ("name", "gradients"),
    [
        ("serial", 0),
        ("ddp", 2 * 3),  # a ring of four
        ("byteps_ddp", 4),  # a push from each rank
        ("byteps", 2 * (1 + 1 + 1)),  # from each node a push, and within it one to its first rank and back
    ],
)
def test_the_gradients_that_two_nodes_of_two_ranks_must_send(name, gradients):
    assert backend_for(compose([f"backend={name}"])).traffic([2, 2]) == gradients


def test_the_runtime_knows_the_users_archive(tmp_path):
    runtime = backend_for(compose(["backend=byteps", f"backend.archive={tmp_path}/absent.tar.gz"])).runtime
    with pytest.raises(BadInput, match=r"Cannot read the BytePS archive .*absent\.tar\.gz"):
        runtime.prepare()


@pytest.mark.parametrize("value", ["1", "yes", "[true]"])
def test_another_value_is_refused(value):
    with pytest.raises(BadInput, match="auto, true, false"):
        compose([f"backend.cross_barrier={value}"])
