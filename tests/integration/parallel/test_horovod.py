"""`backend=horovod`, on the real library. Its first test builds it, so none of them is `quick`."""

import functools
import sys

import features
import psutil
import pytest
from any_model import EVEN, IDLE, UNEVEN, model, plain_weights, work
from support import before_each_step, carried_on, exhaustive, killed_at, run_command

from bench.config.hydra_config import single
from bench.launch.contract import contract_claims
from tests.integration.harness import test_faults

# Unused parameters, buffers, accumulation, clipping, and a last step of each epoch that leaves rank 1 idle.
HARD = "model=branchnet optimizer=adamw clip=0.5 dataset.samples=101 batch_size=8 accumulate=3 epochs=2"


def only_on_loopback(spec):
    """Inject a check of every address that Python binds, and of both ends of all of a rank's sockets."""
    bound = []
    sys.addaudithook(lambda event, details: event == "socket.bind" and bound.append(details[1][0]))

    def check(spec, step):
        ends = {end.ip for c in psutil.Process().net_connections() for end in (c.laddr, c.raddr) if end}
        assert ends == {"127.0.0.1"}
        assert bound == (["127.0.0.1"] if 0 in spec.ranks else [])  # the rendezvous server

    return before_each_step(check)(spec)


@pytest.mark.parametrize(
    "keys", ["", exhaustive("backend.compression=fp16"), exhaustive("nproc_per_node=[2,1] nodes=2")]
)
def test_every_clause_of_the_contract_holds(keys):
    claims = contract_claims(single(["backend=horovod", *keys.split()], None).config)
    assert [claim.text for claim in claims if not claim.holds] == []
    assert len(claims) == 7


@pytest.mark.parametrize(
    "line",
    [
        HARD,
        exhaustive(f"{HARD} dtype=float64 backend.bucket_mb=1e-6"),
        exhaustive("steps=6 autocast=bfloat16"),
        exhaustive("steps=6 nodes=1"),
        exhaustive("steps=6 model=custom model.factory=ignoring:Ignoring optimizer=adamw"),
        # Horovod's wrapper would make this one anew, without the `lr` that it requires.
        exhaustive("steps=6 optimizer=custom optimizer.factory=theirs:Signs lr=0.01"),
    ],
)
def test_up_to_two_ranks_give_the_bits_of_serial_and_stay_on_loopback(train, line):
    record = train(f"{line} backend=horovod", inject=only_on_loopback).record
    assert (record.error, record.verdict) == (None, "identical")
    assert record.weights_sha256 == train(f"{line} backend=serial").record.weights_sha256


def test_three_emulated_hosts_send_a_rings_bytes_over_their_links(train, monkeypatch):
    """The messages of its cycles depend on the clock, so they leave only the lower bound."""
    monkeypatch.setenv("HOROVOD_CYCLE_TIME", "5")
    line = "model=payload model.mb=1 nodes=3 steps=6 launcher=emulated link=400mbit backend.bucket_mb=2"
    record = train(f"backend=horovod {line}").record
    assert (record.origin, record.verdict) == ("emulated", "equivalent")
    assert record.basis.bytes_sent >= record.basis.bytes_needed == pytest.approx(2 * 2 * 1e6, rel=1e-3)
    assert [link.host for link in record.links] == ["node0", "node1", "node2"]
    assert all(link.bytes_sent > 6 * 4e6 / 3 for link in record.links)
    settings = record.environment["settings"]
    assert (settings["HOROVOD_CYCLE_TIME"], settings["HOROVOD_FUSION_THRESHOLD"]) == ("5", str(2 * 2**20))
    assert record.environment["horovod"]["version"] == "0.28.1"


@pytest.mark.exhaustive
def test_its_own_compression_halves_the_bytes(train, monkeypatch):
    monkeypatch.setenv("HOROVOD_CYCLE_TIME", "50")
    record = train("backend=horovod backend.compression=fp16 model=payload model.mb=8 nodes=3 steps=4").record
    assert record.verdict == "approximate"
    assert record.basis.bytes_sent / record.basis.bytes_needed == pytest.approx(0.5, abs=0.05)


@pytest.mark.exhaustive
def test_its_autotuner_runs_when_the_user_asks(train, monkeypatch, tmp_path):
    variables = {"": 1, "_LOG": tmp_path / "tuning.csv", "_WARMUP_SAMPLES": 1, "_STEPS_PER_SAMPLE": 1}
    for name, value in variables.items():
        monkeypatch.setenv(f"HOROVOD_AUTOTUNE{name}", str(value))
    assert train("backend=horovod steps=40 batch_size=4").record.verdict == "identical"
    assert len((tmp_path / "tuning.csv").read_text().splitlines()) > 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("share", range(6))
def test_a_composed_model_trains_and_resumes_as_in_a_plain_loop(train, share):
    names = list(features.FEATURES)[share::6]
    steps = EVEN if features.NEED_EVEN_STEPS & set(names) else [UNEVEN, IDLE][share % 2]
    line = f"{model(*names)} {work(steps)} backend=horovod"
    cut = train(f"{line} checkpoint_every=2", inject=killed_at(3))
    record = carried_on(line, cut.folder)
    assert (record.resumed[0].step, record.verdict) == (2, "identical")
    assert record.weights_sha256 == plain_weights(functools.partial(features.build, names), steps)


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", test_faults.CASES)
def test_each_fault_is_caught_as_under_the_other_backends(train, fault):
    test_faults.test_a_fault_is_caught_where_it_first_acts_with_its_cause(train, fault, "horovod")


@pytest.mark.exhaustive
def test_doctor_builds_horovod_alone_and_a_dry_run_shows_its_variables(tmp_path, empty_cache):
    status, printed = run_command("backend=horovod", "dry_run=true", cwd=tmp_path)
    assert (status, "HOROVOD_RANK=1" in printed, "scheduler" in printed) == (0, True, False)
    status, printed = run_command("doctor", "--build", "backend=horovod", cwd=tmp_path)
    assert (status, "ok       Horovod        0.28.1 is built" in printed) == (0, True)
    assert [path.name for path in empty_cache.iterdir()] == ["horovod"]
