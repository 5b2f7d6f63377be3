"""BytePS is built once, and a build that cannot be made says why."""

import multiprocessing

import pytest
from support import run_command

from bench.errors import BadInput
from bench.parallel.byteps import builder, source


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("release") / source.RELEASE.file_name
    path.write_bytes(builder.BYTEPS.local_copy() or builder.BYTEPS.downloaded())
    return path


@pytest.fixture
def quick_compiler(tmp_path, monkeypatch):
    """Stands in for g++ in tests of the builder. It notes each output, and can be told to fail."""
    script = tmp_path / "a compiler"
    script.write_text(
        '#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done\n'
        'case $2 in *"${FAIL_ON:-nothing}"*) echo "x.cc:1: error: no good"; exit 1;; esac\n'
        f'echo "$2" >> "{tmp_path}/outputs"; touch "$2"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", f"'{script}'")
    return tmp_path / "outputs"


def test_runs_that_start_at_once_build_once(archive, empty_cache, quick_compiler):
    with multiprocessing.get_context("fork").Pool(3) as pool:
        folders = pool.map(builder.ensure_built, [str(archive)] * 3, chunksize=1)
    assert len(set(folders)) == 1
    assert (folders[0] / "byteps/torch/ops.py").exists()
    assert quick_compiler.read_text().count("byteps/server/c_lib") == 1


def test_a_failed_build_names_its_error_and_is_not_cached(archive, empty_cache, quick_compiler, monkeypatch):
    monkeypatch.setenv("FAIL_ON", "van.cc")
    with pytest.raises(BadInput, match=r"error: no good.*\.log"):
        builder.ensure_built(str(archive))
    assert not [path for path in (empty_cache / "byteps").iterdir() if path.is_dir()]


def test_without_a_compiler_the_other_backends_still_work(empty_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, printed = run_command("-m", "backend=byteps,ddp", "steps=1", "out=out", cwd=tmp_path)
    assert status == 2
    assert "needs a C++ compiler" in printed
    assert "apt install g++" in printed
    assert [path.parent.name for path in tmp_path.glob("out/*/run.json")] == ["001_backend=ddp"]
    assert "identical" in printed
