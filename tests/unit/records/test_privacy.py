"""Secrets are masked, and ordinary text survives. Every secret here is made up."""

import json
import shlex

import pytest

from bench.records import privacy
from bench.records.privacy import MASK, anonymize, hide_arguments, mask_secrets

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
        "--user bob:@@ --steps 3",
        "--proxy-user=bob@example.org:@@",
        "-u 'bob:@@'",
        "fetch.py --username :@@",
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
        "secret_sharing.py cifar10",
        "-m secret_sharing cifar10",
        "--user bob --user 1000:1000 -u localhost:8000 -u http://host:80/x --user bob:$PASSWORD --users a:b",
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


@pytest.mark.parametrize(
    "line", ["--user bob:pw", "--user bob:1234", "set_password.py " + RANDOM, "-m DB.PASSWORD pw"]
)
def test_a_short_password_and_a_key_after_a_script_are_masked(line):
    kept = line[: max(line.rfind(":"), line.rfind(" ")) + 1]
    assert " ".join(anonymize(line.split())) == kept + MASK


def test_fields_without_a_secret_are_searched_once(monkeypatch):
    mask_secrets("")  # which searches the environment, once for all calls
    searched, search = [], privacy.spans_in
    monkeypatch.setattr(privacy, "spans_in", lambda text: searched.append(text) or search(text))
    fields = {"notes": ["one note", "another note"], "error": "an error"}
    assert privacy.without_secrets(fields) == fields
    assert searched == ["one note", "another note", "an error"]
