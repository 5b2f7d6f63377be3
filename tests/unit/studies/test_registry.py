import math

import pytest
import yaml

from bench.config.hydra_config import alternatives, compose
from bench.config.request import Request
from bench.config.schema import CONF
from bench.errors import BadInput
from bench.harness.faults.catalogue import FAULTS
from bench.records.benchmark import BenchmarkRecord, Figure
from bench.studies import checkout
from bench.studies.registry import BENCHMARKS, STUDIES, conclude, find_part


def configs(line):
    return [variant.config for variant in Request.of(line.split(), False, None).resolved().variants]


def test_the_studies_cover_what_they_promise():
    assert {config.fault for config in configs("experiment=faults")} == {"none", *FAULTS}
    lines = compose(["experiment=equivalence"]).experiment.full
    assert sum(math.prod(len(alternatives(override)) for override in line.split()) for line in lines) >= 200


def test_every_packaged_experiment_is_listed_and_every_line_of_a_benchmark_names_a_part():
    files = {path.stem: yaml.safe_load(path.read_text())["experiment"] for path in CONF.glob("experiment/*")}
    assert {name: own["name"] for name, own in files.items()} == {name: name for name in STUDIES}
    for name, own in files.items():
        for line in own["quick"] + own[STUDIES[name].published_size]:
            if name in BENCHMARKS:
                assert callable(find_part(name, line.partition("-- ")[2].split(), 1))
            else:
                assert callable(STUDIES[name].function(name))


def test_repeats_are_a_parts_rounds_unless_the_user_gives_them():
    assert [config.repeats for config in configs("experiment=checking size=full")] == [6, 30]
    assert [config.repeats for config in configs("experiment=checking size=full repeats=2")] == [2, 2]


@pytest.mark.parametrize(
    ("name", "line", "said"),
    [
        ("mine", "idle", "no benchmark 'mine'"),
        ("crossing", "least_step", "with a part least_step"),
        ("idle", "idle seconds=3", "takes no keys"),
        ("growth", "more_steps backend=ddp", "takes backend, steps"),
    ],
)
def test_a_line_that_names_no_part_or_other_keys_is_refused(name, line, said):
    with pytest.raises(BadInput, match=said):
        find_part(name, line.split(), 1)


def test_a_benchmark_concludes_from_its_parts_in_their_order_unless_one_is_damaged(tmp_path):
    for folder, value in (("001_b", 3), ("000_a", 1), ("another_study/000_a", 1)):
        record = BenchmarkRecord("About", {}, [Figure(folder, [value], at_most=2)])
        record.write(tmp_path / folder / "benchmark.json")
    assert [claim.holds for claim in conclude("idle", [], tmp_path).claims] == [True, False]
    (tmp_path / "000_a/benchmark.json").write_text("{")
    with pytest.raises(BadInput, match="damaged"):
        conclude("idle", [], tmp_path)


def test_a_benchmark_whose_lines_were_plain_runs_draws_no_conclusion(tmp_path):
    with pytest.raises(BadInput, match="must name its parts"):
        conclude("idle", [], tmp_path)


def test_what_needs_a_clone_says_so_in_an_installed_package(tmp_path, monkeypatch):
    monkeypatch.setattr("bench.studies.__file__", str(tmp_path / "bench/studies/__init__.py"))
    with pytest.raises(BadInput, match="Clone the repository"):
        checkout()
