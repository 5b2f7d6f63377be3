"""Which files are the script's own."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

from bench.probe import frames


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Installs `library` and `project` in place, and pretends that a file or a package has been started."""
    site = tmp_path / "site-packages"
    for name in ("library", "project"):
        (site / f"{name}-1.dist-info").mkdir(parents=True)
        origin = {"url": (tmp_path / name).as_uri(), "dir_info": {"editable": True}}
        (site / f"{name}-1.dist-info/direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(sys, "path", [str(site)])
    monkeypatch.chdir(tmp_path)

    def forget():
        frames.is_script.cache_clear()
        frames._editable_libraries.cache_clear()

    def start(file, package=None):
        main = SimpleNamespace(__file__=str(tmp_path / file), __spec__=package, __package__=package)
        monkeypatch.setitem(sys.modules, "__main__", main)
        forget()
        return lambda *files: [frames.is_script(str(tmp_path / file)) for file in files]

    yield start
    forget()


def test_an_editable_library_is_not_the_script_but_the_project_around_the_script_is(start):
    are_script = start("project/tools/train.py")
    assert are_script("project/project/net.py", "elsewhere/helper.py") == [True, True]
    assert not any(
        are_script("library/library/a.py", "site-packages/other/a.py", torch.__file__, json.__file__)
    )


@pytest.mark.parametrize("package", ["tool.cli", None], ids=["with -m", "by its console script"])
def test_the_package_that_was_started_is_the_script(start, tmp_path, package):
    (tmp_path / "tool").write_text("#!/usr/bin/python\nimport sys\nfrom tool.cli import main\n")
    assert start("tool", package)("site-packages/tool/a.py", "site-packages/other/tool/a.py") == [True, False]
