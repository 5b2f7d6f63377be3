"""A lossy backend is `approximate` while its error is its method's, and `different` beyond that."""

import pytest
from support import at, first_of, matrix

from bench.parallel import ddp


@pytest.mark.parametrize(
    "choice",
    first_of(
        [
            "backend=ddp_fp16",
            *(
                f"backend={name} backend.compression=fp16"
                for name in ("byteps", "byteps_optimizer", "byteps_ddp")
            ),
        ],
        2,
    ),
)
def test_float16_is_approximate_with_its_error_and_half_the_bytes(train, choice):
    record = train(f"{choice} nodes=3 batch_size=8 steps=8").record
    assert record.verdict == "approximate"
    assert 2**-14 < record.basis.gradient_error < 2**-10
    assert record.basis.bytes_sent / record.basis.bytes_needed == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(
    "line", ["nodes=3 dataset.samples=200", "backend.powersgd_rank=4 accumulate=2 dtype=float64"]
)
def test_powersgd_is_approximate_and_sends_far_less(train, line):
    record = train(f"backend=ddp_powersgd {line} steps=12").record
    assert record.verdict == "approximate"
    assert record.basis.gradient_error > 0.1
    assert record.basis.bytes_sent / record.basis.bytes_needed < 0.25


@pytest.mark.exhaustive
def test_powersgd_does_not_hang_with_several_buckets(train):
    assert train("backend=ddp_powersgd model=resnet18 batch_size=4 steps=4").record.verdict == "approximate"


@pytest.mark.parametrize(
    ("choice", "change", "cause"),
    [
        ("backend=ddp_fp16", lambda g: g.copy_(g.bfloat16()), None),
        ("backend=ddp_fp16", lambda g: g.mul_(1.01), "gradient_scale"),
        ("backend=byteps backend.compression=fp16", lambda g: g.mul_(1.01), "gradient_scale"),
        ("backend=ddp_powersgd", lambda g: g.mul_(1.001), "gradient_scale"),
    ],
)
def test_more_error_than_the_method_explains_is_different(train, choice, change, cause):
    finding = train(f"{choice} steps=4", inject=at(3, [0, 1], lambda g, _: change(g[4]))).record.finding
    assert (finding.step, finding.tensor) == (3, "fc1.weight")
    assert cause in (None, finding.cause)


def test_powersgd_that_forgets_its_residual_is_different(train, monkeypatch):
    def forgetful(state, bucket):
        state.error_dict.clear()
        return real(state, bucket)

    real = ddp.powerSGD_hook
    monkeypatch.setattr(ddp, "powerSGD_hook", forgetful)
    assert train("backend=ddp_powersgd steps=4").record.finding.step == 3


def test_powersgd_with_a_wrong_scale_inside_the_hook_is_different(train, monkeypatch):
    """Gradient plus residual is still conserved here."""

    def halving(state, bucket):
        done = real(state, bucket)
        if (delivered := done.wait()) is not None and state.error_dict:
            state.error_dict[bucket.index()] += delivered.mul_(0.5)
        return done

    real = ddp.powerSGD_hook
    monkeypatch.setattr(ddp, "powerSGD_hook", halving)
    finding = train("backend=ddp_powersgd steps=3").record.finding
    assert finding.step == 2
    assert "not a projection" in finding.message


@pytest.mark.parametrize(
    ("line", "rank"),
    matrix(["dataset.samples=1 lr=0.1 optimizer=adamw", "batch_size=1 global_batch=1"], [1, 2, 3]),
)
def test_powersgd_raises_no_alarm_on_zero_or_rank_one_gradients(train, line, rank):
    record = train(
        f"backend=ddp_powersgd backend.powersgd_rank={rank} {line} steps=12 check=every_step"
    ).record
    assert (record.status, record.verdict, record.finding) == ("ok", "approximate", None)
