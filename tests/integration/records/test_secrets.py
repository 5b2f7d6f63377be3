"""No secret is stored, and ordinary text survives. Every secret here is made up."""

import json
import lzma
import shutil

import pytest
from support import ROOT, run_command

import bench
from bench.records import privacy, read_record
from bench.records.privacy import MASK
from bench.studies.archives import pack

SECRET = "plum-Tree7"


RANDOM = "9f3c1e7a5b2d4c6e8a0b1d3f5e7c9a2b"


@pytest.fixture(autouse=True)
def no_secrets_from_other_tests(monkeypatch):
    monkeypatch.setattr(privacy, "_given", set())


_MODEL = f"""
import os
from torch import nn

def build(width, hub_token, url):
    assert (hub_token, url) == ({SECRET!r}, "s3://ada:{RANDOM}@host/x"), "it got the mask"
    print("logging in with", hub_token, os.environ["MY_PASSWORD"])
    return nn.Sequential(nn.Flatten(), nn.Linear(784, width), nn.Linear(width, 10))
"""


def stored_in(folder):
    """Every name and every byte below it."""
    paths = sorted(folder.rglob("*"))
    contents = (path.read_bytes().decode("latin1") for path in paths if path.is_file())
    return "\n".join([*(path.name for path in paths), *contents])


def test_a_sweep_stores_no_secret_and_trains_again_only_when_given_it(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_PASSWORD", "from-the-environment")
    (tmp_path / "gated.py").write_text(_MODEL)
    secrets = [f"model.args.hub_token={SECRET}", f"model.args.url='s3://ada:{RANDOM}@host/x'"]
    line = "-m model=custom model.factory=gated.py:build model.args.width=4 nodes=1 steps=2 out=out"
    line += " checkpoint_every=1 dataset.test_samples=0"
    status, printed = run_command(*line.split(), *secrets, f"label=with {SECRET}", cwd=tmp_path)
    assert status == 0, printed
    stored = stored_in(tmp_path / "out")
    assert f"logging in with {MASK} {MASK}" in stored
    assert not [secret for secret in (SECRET, RANDOM, "from-the-environment") if secret in stored]

    another_host = secrets[1].replace("host", "other")
    for again in ("resume=out", "resume=out/000", "replay=out/000"):
        status, printed = run_command(again, cwd=tmp_path)
        assert (status, "add model.args.hub_token=VALUE model.args.url=VALUE" in printed) == (2, True), (
            printed
        )
    assert run_command("resume=out/000", secrets[0], another_host, cwd=tmp_path)[0] == 2

    first = read_record(tmp_path / "out/000")
    path = tmp_path / "out/000/run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"status": "interrupted"}))
    (tmp_path / "out/000/checkpoint.safetensors").unlink()
    for again, folder in (("resume=out", "out/000"), ("replay=out/000 out=again", "again")):
        status, printed = run_command(*again.split(), *secrets, cwd=tmp_path)
        record = read_record(tmp_path / folder)
        assert (status, record.weights_sha256) == (0, first.weights_sha256), printed
        assert SECRET not in stored_in(tmp_path / folder)


def test_a_sweep_over_nothing_but_a_secret_is_refused(tmp_path):
    line = f"-m model=custom model.factory=a:b model.args.token={SECRET},{RANDOM}"
    status, printed = run_command(*line.split(), cwd=tmp_path)
    assert (status, "could not be told apart" in printed) == (2, True), printed


def test_an_older_records_secrets_are_masked_when_it_is_reported_compared_loaded_or_published(tmp_path):
    url = f"postgres://ada:{RANDOM}@db/x"
    check = shutil.copytree(ROOT / "tests/fixtures/records/9c6d46b/check", tmp_path / "old/check")
    run = tmp_path / f"old/000_model.args.url=postgres_ada_{RANDOM}_db_x"
    shutil.copytree(ROOT / "tests/fixtures/records/9c6d46b/unbroken", run)
    fields = json.loads((check / "run.json").read_text())
    fields["script"]["command"] += ["--hub_token", SECRET, "--db", url]
    (check / "run.json").write_text(json.dumps(fields | {"notes": [f"It said: {SECRET} was refused."]}))
    fields = json.loads((run / "run.json").read_text())
    fields["config"]["model"]["args"] = {"url": url}
    (run / "run.json").write_text(json.dumps(fields | {"notes": [f"No access with {RANDOM}."]}))
    (run / "logs").mkdir(exist_ok=True)
    (run / "logs/rank0.log").write_text(f"logging in with {RANDOM}\n")

    shown = run_command("report", "old", cwd=tmp_path)[1] + stored_in(tmp_path / "report")
    shown += run_command(
        "compare", "old", str(ROOT / "tests/fixtures/records/9c6d46b/unbroken"), cwd=tmp_path
    )[1]
    loaded = bench.load(tmp_path / "old")
    shown += loaded.runs.to_csv() + loaded.checks.to_csv() + loaded.steps.to_csv()
    pack(tmp_path / "old", tmp_path / "published")
    shown += lzma.decompress((tmp_path / "published/records.tar.xz").read_bytes()).decode()
    for masked in (f"It said: {MASK} was refused.", f"logging in with {MASK}", f"ada:{MASK}@db/x}} in A"):
        assert masked in shown
    assert (SECRET in shown, RANDOM in shown) == (False, False)
