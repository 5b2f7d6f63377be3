"""No secret is stored, and ordinary text survives. Every secret here is made up."""

import json
import lzma
import shlex
import shutil

import pytest
from support import ROOT, run_command

import bench
from bench.records import privacy, read_record
from bench.records.privacy import MASK, anonymize, hide_arguments, mask_secrets
from benchmarks.results import pack

SECRET = "plum-Tree7"
RANDOM = "9f3c1e7a5b2d4c6e8a0b1d3f5e7c9a2b"


@pytest.fixture(autouse=True)
def no_secrets_from_other_tests(monkeypatch):
    monkeypatch.setattr(privacy, "_given", set())


@pytest.mark.parametrize(
    "line",
    [
        "--hub_token @@ --steps 3",
        "--token=@@",
        "-password @@",
        "--hub-token @@",
        "api_key=@@ lr=0.1",
        "+trainer.logger.apiKey=@@",
        "--wandb_key @@",
        "--db_pass @@",
        "--pwd @@",
        "DBPASS=@@",
        "REDISCLI_AUTH=@@",
        "AWS_SECRET_ACCESS_KEY=@@",
        "HF_TOKEN_2=@@",
        """--config '{"lr": 0.1, "hub": {"access_token": "@@"}, "steps": 3}'""",
        "model.args={password:@@,width:3}",
        "--db postgres://ada:@@\x40db:5432/x",
        "redis://:@@\x40cache",
        "'https://host/data.tar?part=3&token=@@&epoch=2'",
        "'Server=db;Password=@@;Database=x'",
        "--header 'Authorization: Bearer @@'",
        "--header 'X-Api-Key: @@'",
    ],
)
def test_a_secret_is_masked_in_a_command_and_wherever_it_is_echoed(line):
    typed, masked = line.replace("@@", SECRET, 1), line.replace("@@", MASK, 1)
    assert mask_secrets(typed) == masked == mask_secrets(masked)
    assert anonymize(shlex.split(typed)) == shlex.split(masked)
    assert SECRET not in mask_secrets(repr(shlex.split(typed))) + mask_secrets(json.dumps(typed))
    assert mask_secrets(f"refused {SECRET}") == f"refused {SECRET}"
    hide_arguments(shlex.split(typed))
    assert mask_secrets(f"refused {SECRET}") == f"refused {MASK}"


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("logged in with {}.", "hf_" + "aB3" * 11),
        ("{} has expired", "ghp_" + "Z9" * 18),
        ("as {}", "AKIA" + "MADEUP12" * 2),
        ("got {}", "eyJtYWRlIjoidXAifQ.eyJub3QiOiJyZWFsIn0.bm9uZQ"),
        ("--key {}", RANDOM),
        ("--pwd {}", "123456"),
        ("--s3_key {}", "mAdeUpKey7/Q2WERTY/zXcVbNm+asDf"),
        ("https://host/x?sv=2022&sig={}&a=1", "Ab3%2Fx9Kq%2BzT1mN8%2FpQ4%3D"),
        ("https://discord.com/api/webhooks/{}", "123/made-up"),
        ("use_auth_token='{}'", RANDOM),
        ("git+https://{}@host/x.git", RANDOM),
        ("https://host/x?X-Amz-Signature={}&a=1", RANDOM),
        ("amqp://ada:{}@host/x", "p@ss:word"),
        ("amqp://ada:{}@host/x", "with/slash"),
        ("Namespace(lr=0.1, password='{}', seed=3)", "two words"),
        ("-----BEGIN PRIVATE KEY-----{}\n-----END PRIVATE KEY-----", "\nbWFkZSB1cA==\nbm90IHJlYWw="),
    ],
)
def test_a_secret_is_known_by_its_shape_or_its_place(text, secret):
    assert mask_secrets(text.format(secret)) == text.format(MASK)


@pytest.mark.parametrize(
    "line",
    [
        "--max_tokens 512 --tokenizer gpt2 pad_token_id=0 --key image TOKENIZERS_PARALLELISM=false",
        "--pad_token '<pad>' --eos_token END --mask_token [MASK] cls_token=true --loss_per_token mean",
        "--tokens_per_step 1048576 --token_dropout 0.1 --token 5 --num_pass 3 --forward_pass fused",
        "--sort_key length --key encoder.layers.10.weight --keys a,b --monkey patch --sigma 0.1",
        "--token_file /run/token --private_key /keys/id --use_auth_token train.py --hub_token --fp16",
        f"weights_sha256={RANDOM}{RANDOM} --revision {RANDOM} --author ada --passes 2",
        "tcp://127.0.0.1:29500 ssh://git@host/x http://host:8080/model@v1 PWD=/data",
        "KeyError: weight. Unexpected token: return. 'Set --hub_token to log in.' tokens: 4096",
        "--target_token dog --secret_bits 32 pass: 2 MODEL.MASK_TOKEN END SOLVER.BASE_LR 0.1",
        "hf_hub_download sk-learn-compatible-estimators --secret_name training",
    ],
)
def test_ordinary_text_survives(line):
    hide_arguments(shlex.split(line))
    assert mask_secrets(line) == line
    assert anonymize(shlex.split(line)) == shlex.split(line)


def test_a_secret_is_masked_in_pairs_of_key_and_value():
    line = f"--opts DB.PASSWORD {SECRET} SOLVER.BASE_LR 0.1"
    assert anonymize(line.split()) == line.replace(SECRET, MASK).split()


def test_the_environments_secrets_are_masked_however_they_are_echoed(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", 'a "b"/c&d')
    monkeypatch.setenv("DATABASE_URL", f"mysql://ada:{SECRET}@db/x")
    monkeypatch.setenv("SERVICE_TOKEN", "secret")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    echoes = ['a "b"/c&d', r"a \"b\"/c&d", "a%20%22b%22%2Fc%26d", SECRET, "secret"]
    assert mask_secrets(" | ".join(echoes)) == " | ".join([MASK] * 5)
    assert mask_secrets(f"false {MASK} secretary") == f"false {MASK} secretary"


def test_a_secret_that_one_field_gives_away_is_masked_in_the_others():
    fields = {"args": {"password": 86421357}, "twin_args": "--token 'a b c'", "error": "86421357, a b c"}
    assert anonymize(fields) == {
        "args": {"password": MASK},
        "twin_args": f"--token '{MASK}'",
        "error": f"{MASK}, {MASK}",
    }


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
