import shlex

import pytest
from support import ROOT

from bench.config.request import Request
from bench.studies.kit.cases import cases


def first_by_default(values):
    first, *others = values
    return [first, *(pytest.param(value, marks=pytest.mark.exhaustive) for value in others)]


@pytest.mark.parametrize(
    "case",
    first_by_default(case for case in cases(True, 1) if "tests" not in case.name),
    ids=lambda c: c.name,
)
def test_the_kits_settings_for_a_gpu_are_valid(case):
    words = shlex.split(case.command)
    config_dir = ROOT / "bench/studies/kit" if "--config-dir" in words else None
    request = Request.of([word for word in words if "=" in word], "-m" in words[1:], config_dir).resolved()
    assert {variant.config.device for variant in request.variants} == {"cuda"}


def test_the_files_that_the_kit_names_exist():
    words = [word for case in cases(True, 1) for word in case.command.split()]
    words += (ROOT / "bench/studies/kit/run").read_text().split()
    paths = [word for word in words if word.startswith(("tests/", "bench/"))]
    assert len(paths) == 5
    assert [path for path in paths if not (ROOT / path).exists()] == []
