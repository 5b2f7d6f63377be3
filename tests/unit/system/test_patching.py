import importlib
import sys

import pytest

HALF_WAY = """
from bench.system.patching import once_imported
seen = []
once_imported(__name__, lambda module: seen.append(module.late))
once_imported(__name__, lambda module: seen.append(2 * module.late))
late = 7
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(source):
        (tmp_path / "half_made.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("half_made")

    yield load
    sys.modules.pop("half_made", None)


def test_a_module_that_is_being_imported_is_patched_only_once_it_is_whole(load):
    assert load(HALF_WAY).seen == [7, 14]


def test_a_module_that_fails_keeps_its_own_error(load):
    with pytest.raises(ZeroDivisionError):
        load(HALF_WAY.replace("late = 7", "1 / 0"))
