"""What the builder decides before it compiles anything."""

import sysconfig

import pytest
import torch

from bench.errors import BadInput
from bench.parallel.byteps import builder, source
from bench.parallel.byteps.source import PATCHES


def test_a_local_archive_with_another_hash_is_refused(tmp_path):
    (tmp_path / "byteps.tar.gz").write_bytes(b"not much of an archive")
    with pytest.raises(BadInput, match=source.RELEASE.sha256):
        builder.ensure_built(str(tmp_path / "byteps.tar.gz"))


def test_the_cache_tells_pythons_torches_and_patches_apart(monkeypatch):
    folders = {builder.Build().folder, builder.Build(patches=PATCHES[:-1]).folder}
    monkeypatch.setattr(torch, "__version__", "2.0.0")
    folders.add(builder.Build().folder)
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: "cpython-399")
    assert len(folders | {builder.Build().folder}) == 4


def test_missing_python_headers_are_named(empty_cache, tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(BadInput, match=r"no Python\.h.*apt install python3\.\d+-dev"):
        builder.ensure_built()
