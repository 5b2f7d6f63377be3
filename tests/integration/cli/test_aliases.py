"""A copy of Lockstep in which three keys have really moved, used with their released names."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT

from bench.config.fields import TYPES
from bench.records.aliases import ALIASES

# Into a group, out of one, and a key that is taken letter for letter.
MOVES = {
    "clip": "optimizer.max_norm",
    "backend.powersgd_rank": "approximation_rank",
    "interface": "backend.interface",
}
FILES = {
    "experiment/old.yaml": "clip: 3\nbackend: {powersgd_rank: 1e1}\nlr: ${clip}\n",
    "backend/old.yaml": "defaults: [ddp_powersgd]\npowersgd_rank: 4\nbucket_mb: 2\n",
}
USE = """
import json
from pathlib import Path

import bench
from bench import records
from bench.config.compose import compose, sweep
from bench.config.fields import flat, from_fields, to_fields
from bench.records.privacy import deanonymize

def values(line):
    return flat(to_fields(compose(line.split(), Path("mine"))))

found = {line: values(line) for line in json.loads(input())}
found["swept"] = [[v.config.optimizer.max_norm, *v.varied] for v in sweep(["clip=1,2"])]
record = records.read_record(Path("typed"))
config = from_fields(deanonymize(record.config, record.environment["config_templates"]))
found["templates"] = [config.backend.name, config.backend.interface]
results = bench.run(resume="sweep", interface=None)
found["columns"] = results.runs[["config.clip", "config.optimizer.max_norm", "verdict"]].values.tolist()
found["losses"] = results.runs["loss"].tolist()
try:
    bench.run(clip=0)
except bench.BadInput as error:
    found["keyword"] = str(error)
print(json.dumps(found))
"""
LINES = {
    "clip=2 backend.powersgd_rank=1e1": {"optimizer.max_norm": 2, "approximation_rank": 10},
    "interface=a,${b}": {"backend.interface": "a,${b}"},
    "optimizer.max_norm=1 clip=2 lr=${clip}": {"optimizer.max_norm": 2, "lr": 2},
    "experiment=old": {"optimizer.max_norm": 3, "approximation_rank": 10, "lr": 3},
    "experiment=old optimizer.max_norm=4": {"optimizer.max_norm": 4},
    "backend=old": {"backend.name": "ddp_powersgd", "backend.bucket_mb": 2, "approximation_rank": 4},
    "backend=old backend.powersgd_rank=5": {"approximation_rank": 5},
}


def move_keys(package):
    """As a developer would: the schema, the code that reads the key, and the table."""
    schema = (path := package / "config/schema.py").read_text()
    for old, new in MOVES.items():
        group, _, name = new.rpartition(".")
        definition = re.search(rf"^    {old.rpartition('.')[2]}(: .*\n)", schema, re.MULTILINE)
        before = re.search(rf"^class {group.title()}Config:\n", schema, re.MULTILINE)[0]
        schema = schema.replace(definition[0], "").replace(before, f"{before}    {name}{definition[1]}")
    path.write_text(schema)
    for path in package.rglob("*.py"):
        source = path.read_text()
        for old, new in MOVES.items():
            source = re.sub(rf"\bconfig\.{old}\b", f"config.{new}", source)
        path.write_text(source)
    with (package / "records/aliases.py").open("a") as file:
        file.write(f"ALIASES |= {MOVES}\n")


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    root = tmp_path_factory.mktemp("moved")
    for name in ("bench", "conf"):
        shutil.copytree(ROOT / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))
    move_keys(root / "bench")
    for name, text in FILES.items():
        (root / "mine" / name).parent.mkdir(parents=True)
        (root / "mine" / name).write_text(text)
    shutil.copytree(ROOT / "tests/fixtures/records/1a064ee/sweep", root / "sweep")
    path = shutil.copytree(ROOT / "tests/fixtures/records/1a064ee/paced", root / "typed") / "run.json"
    record = json.loads(path.read_text())
    record["config"]["interface"] = "~"
    record["environment"]["config_templates"] = {"interface": "~"}
    path.write_text(json.dumps(record))
    environment = os.environ | {"PYTHONPATH": str(root), "CUDA_VISIBLE_DEVICES": ""}
    options = {"cwd": root, "env": environment, "capture_output": True, "text": True, "timeout": 600}
    result = subprocess.run([sys.executable, "-c", USE], input=json.dumps(list(LINES)), **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_each_alias_leads_from_a_key_that_is_gone_to_one_that_exists():
    assert not ALIASES.keys() & TYPES.keys()
    assert set(ALIASES.values()) <= TYPES.keys()


@pytest.mark.parametrize("line", LINES)
def test_an_old_key_works_on_the_command_line_and_in_a_users_file(found, line):
    assert {key: found[line][key] for key in LINES[line]} == LINES[line]
    assert not MOVES.keys() & found[line].keys()


def test_a_sweep_over_an_old_key_names_its_folders_as_before(found):
    assert found["swept"] == [[1, "clip=1"], [2, "clip=2"]]


def test_a_stored_sweep_resumes_and_load_has_the_column_under_both_names(found):
    assert found["columns"] == [[0.25, 0.25, "identical"], [2, 2, "identical"]] * 2
    assert found["losses"][2:] == pytest.approx(found["losses"][:2], rel=1e-4)
    assert found["losses"][0] != pytest.approx(found["losses"][1], rel=1e-3)


def test_a_records_templates_move_with_their_key(found):
    assert found["templates"] == ["ddp", "~"]


def test_an_old_keyword_of_run_reaches_the_new_key(found):
    assert found["keyword"].startswith("optimizer.max_norm=0.0 is too small")
