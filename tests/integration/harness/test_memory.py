"""The bytes that a rank holds and sends, against the arithmetic of the ZeRO paper."""

import dataclasses
from contextlib import contextmanager

import pandas as pd
import pytest
import theirs
import torch
from support import DEEPSPEED, first_of, run_command

from bench.system import heap

WIDTH, DEPTH = 1024, 16
WHOLE = 4 * sum((n + 1) * m for n, m in [(784, WIDTH), *[(WIDTH, WIDTH)] * DEPTH, (WIDTH, 10)])  # 70 MB
DEEP = f"model=custom model.factory=theirs:deep model.args.width={WIDTH} model.args.depth={DEPTH}"
CONVNET = 4 * 21_840


@pytest.mark.parametrize(
    ("backend", "needed", "held", "sent"),
    first_of(
        [
            # In whole models, under AdamW on four ranks: parameters, gradients and optimizer state.
            ("fsdp", (1 / 4, 1 / 4, 2 / 4), (1 / 4, 1 / 4, 2 / 4), 3 * 2),
            ("ddp", (1, 1, 2), (1, 1, 2), 6),
            # It keeps a second copy of the weights that it updates.
            (DEEPSPEED[0], (1, 1, 2 / 4), (1, 1, 3 / 4), 3 * 2),
            # And all of each gradient that reaches into its share: fc1.weight's 16,000 do so on every rank.
            (DEEPSPEED[1], (1, 1 / 4, 2 / 4), (1, (21_840 + 3 * 16_000) / 4 / 21_840, 3 / 4), 3 * 2),
            (DEEPSPEED[2], (1 / 4, 1 / 4, 2 / 4), (1 / 4, 1 / 4, 3 / 4), 3 * 2),
            ("fsdp backend.shard=2", (1 / 2, 1 / 2, 1), (1 / 2, 1 / 2, 1), 2 * 2 + 2),
            ("zero", (1, 1, 2 / 4), (1, 1, 2 / 4), 6 + 3),
            # Without an exchange between the two passes, the whole gradient waits.
            ("fsdp accumulate=2", (1 / 4, 1 / 4, 2 / 4), (1 / 4, 1, 2 / 4), 3 * 3),
        ],
        3,
    ),
)
def test_a_rank_holds_its_share(train, backend, needed, held, sent):
    record = train(f"backend={backend} nodes=4 batch_size=4 optimizer=adamw steps=4").record

    def in_models(*ranks):
        kinds = ("parameters", "gradients", "optimizer")
        return [sum(getattr(rank, kind) for rank in ranks) / len(ranks) / CONVNET for kind in kinds]

    assert in_models(record.memory_needed) == pytest.approx(needed)
    assert in_models(*record.memory) == pytest.approx(held, rel=0.06)  # FSDP pads each shard to whole rows
    assert record.basis.bytes_needed == sent * CONVNET <= record.basis.bytes_sent


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
def test_the_peak_is_without_the_verifiers_memory(train, backend):
    line = f"{DEEP} backend={backend} batch_size=2 optimizer=adamw steps=2"
    checked, plain = (train(f"{line} check={check}").record for check in ("every_step", "none"))
    assert checked.verdict == "identical"
    held = checked.memory[0].parameters + checked.memory[0].gradients + checked.memory[0].optimizer
    assert held < plain.memory[0].peak
    assert checked.memory[0].peak == pytest.approx(plain.memory[0].peak, abs=WHOLE / 10)


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", first_of(["fsdp", DEEPSPEED[2]]))
def test_checking_a_sharded_model_takes_less_than_a_copy_of_its_weights(train, tmp_path, backend):
    def sampled(spec):
        @contextmanager
        def engine(*arguments):
            with spec.engine(*arguments) as real, heap.sampling(peaks := []):
                yield real
            (tmp_path / f"{spec.config.check}{spec.ranks[0]}").write_text(str(peaks[0]))

        return dataclasses.replace(spec, engine=engine)

    line = f"{DEEP} backend={backend} batch_size=2 optimizer=adamw steps=2"
    verdicts = [train(f"{line} check={check}", inject=sampled).record.verdict for check in ("auto", "none")]
    assert verdicts == ["identical", "unchecked"]
    for rank in (0, 1):
        checked, plain = (int((tmp_path / f"{check}{rank}").read_text()) for check in ("auto", "none"))
        assert checked - plain < WHOLE / 2


def test_weights_that_are_mapped_from_a_file_count_too(train, tmp_path):
    torch.save(theirs.deep(1024, 4).state_dict(), tmp_path / "weights")
    mapped = train(f"model=custom model.factory=theirs:pretrained model.args.path={tmp_path}/weights steps=2")
    usual = train(f"{DEEP} model.args.depth=4 steps=2").record.memory[0]
    assert mapped.record.memory[0].peak == pytest.approx(usual.peak, abs=usual.parameters / 2)


def test_memory_stands_beside_speed_and_bytes_sent(tmp_path):
    status, printed = run_command(
        "-m", "backend=ddp,fsdp", "steps=5", "dataset.test_samples=0", "out=runs", cwd=tmp_path
    )
    assert status == 0
    assert run_command("report", "runs", cwd=tmp_path)[0] == 0
    table = pd.read_csv(tmp_path / "report/memory.csv").set_index("backend")
    assert table["needed MB"].to_dict() == pytest.approx({"ddp": 2 * CONVNET / 1e6, "fsdp": CONVNET / 1e6})
    assert {"samples/s", "peak MB", "sent MB"} < set(table.columns)
    assert "held MB" in printed
