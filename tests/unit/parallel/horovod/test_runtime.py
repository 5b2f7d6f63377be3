"""What is decided of a Horovod job before it starts."""

from pathlib import Path

import pytest
from support import ROOT

from bench.config.hydra_config import compose
from bench.errors import BadInput
from bench.parallel.horovod.builder import PATCHES, RELEASE, HorovodBuild
from bench.parallel.horovod.runtime import HorovodRuntime
from bench.parallel.registry import backend_for
from bench.parallel.services import Topology


def test_the_ranks_of_uneven_nodes_get_their_local_and_cross_places():
    hosts = (0, 1, 1, 1, 2, 2)
    topology = Topology("eth0", ("10.0.0.1", "10.0.0.2", "10.0.0.3"), hosts, (), 9000, Path(), Path(), ())
    names = ("LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")
    environments = [HorovodRuntime().worker_environment(topology, rank) for rank in range(6)]
    places = ["".join(variables[f"HOROVOD_{name}"] for name in names) for variables in environments]
    assert places == ["0103", "0313", "1302", "2301", "0223", "1212"]
    assert not any("HOROVOD_FUSION_THRESHOLD" in variables for variables in environments)


@pytest.mark.parametrize(
    ("key", "gpus", "fix"),
    [
        ("device=auto", ["one", "two"], "Use device=cpu"),
        ("device=cuda", [], "Use device=cpu"),
        ("transport=mpi", [], "Use transport=gloo"),
        ("reduction=exact", [], "needs a plain sum"),
        ("reduction=ordered", [], "cannot add in rank order"),
        ("backend.release=0.2.5.post1", [], "is for BytePS's own wrappers"),
    ],
)
def test_what_it_cannot_do_is_refused(key, gpus, fix):
    with pytest.raises(BadInput, match=fix):
        backend_for(compose(["backend=horovod", key]), gpus)


def test_a_local_copy_must_be_the_release(tmp_path, monkeypatch):
    (tmp_path / "other").write_bytes(b"another file")
    monkeypatch.setenv("LOCKSTEP_HOROVOD_ARCHIVE", str(tmp_path / "other"))
    with pytest.raises(BadInput, match=RELEASE.sha256):
        backend_for(compose(["backend=horovod"])).runtime.prepare()
    with pytest.raises(BadInput, match=r"Cannot read the Horovod archive .*absent"):
        backend_for(compose(["backend=horovod", f"backend.archive={tmp_path}/absent"])).runtime.prepare()


def test_a_missing_compiler_is_named(empty_cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BadInput, match=r"Building Horovod needs a C\+\+ compiler.*apt install g\+\+"):
        HorovodRuntime().prepare()


def test_a_cpu_without_avx_never_gets_the_build_of_one_with_it():
    assert HorovodBuild(instructions=()).folder != HorovodBuild(instructions=("avx",)).folder


def test_the_docs_name_each_patch():
    text = (ROOT / "docs/horovod.md").read_text()
    assert [patch.stem for patch in PATCHES if f"`{patch.stem}`" not in text] == []
