import runpy
import sys
from contextlib import suppress

import pytest

from bench.probe import libraries


class Asked(Exception):
    pass


@pytest.mark.parametrize(
    ("source", "launcher", "is_needed"),
    [
        ("import horovod.torch as hvd", "", True),
        ("def main():\n    from horovod import torch\nmain()", "torchrun", True),
        ("try:\n    import horovod.torch\nexcept ImportError:\n    pass", "", False),
        ("try:\n    import horovod.torch\nexcept ImportError:\n    pass", "horovodrun", True),
        ("import importlib.util\nimportlib.util.find_spec('horovod')", "", False),
    ],
)
def test_a_library_is_provided_only_to_a_script_that_needs_it(
    tmp_path, monkeypatch, source, launcher, is_needed
):
    asked = []

    def action(package):
        asked.append(package)
        raise Asked

    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for name in [name for name in sys.modules if name.startswith("horovod")]:
        monkeypatch.delitem(sys.modules, name)
    libraries.on_required_import(action, launcher)
    (tmp_path / "train.py").write_text(source)
    with suppress(Asked):
        runpy.run_path(str(tmp_path / "train.py"))
    assert asked == (["horovod"] if is_needed else [])
