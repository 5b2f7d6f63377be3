"""The event file, read back by a reader of its own: TFRecord's framing, and protobuf's wire format."""

import struct

import pytest
from made_up_runs import STEPS, MadeUpSweep

from bench.records import Reading
from bench.report.tensorboard import write_events


def masked_crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def fields_of(message):
    """Yield the number and the value of each field."""
    rest = iter(message)

    def varint(byte):
        return byte if byte < 128 else byte - 128 + 128 * varint(next(rest))

    for key in rest:
        kind = key & 7
        if kind == 0:
            yield key >> 3, varint(next(rest))
        else:
            size = varint(next(rest)) if kind == 2 else {1: 8, 5: 4}[kind]
            yield key >> 3, bytes(next(rest) for _ in range(size))


def curves_in(folder):
    (path,) = folder.glob("*tfevents*")
    content, curves = path.read_bytes(), {}
    while content:
        end = 12 + struct.unpack("<Q", content[:8])[0]
        assert content[8:12] + content[end : end + 4] == masked_crc32c(content[:8]) + masked_crc32c(
            content[12:end]
        )
        event, content = dict(fields_of(content[12:end])), content[end + 4 :]
        for _, value in fields_of(event.get(5, b"")):
            scalar = dict(fields_of(value))
            curves.setdefault(scalar[1].decode(), []).append(
                (event.get(2, 0), *struct.unpack("<f", scalar[2]))
            )
    return curves


def test_the_file_has_each_curve_once_however_often_it_is_written(tmp_path):
    reading = Reading(4, 0.5, 1.0, 1.75, 100.0, 0.5, 0.25)
    run = MadeUpSweep(tmp_path / "sweep").add("nodes=2", exchange=25, readings=[reading])
    write_events(run)
    write_events(run)
    curves = curves_in(run.folder)
    assert curves["train/loss"] == [(step, 2 - step / 8) for step in range(STEPS)]
    assert curves["readings/test_accuracy"] == [(3, 0.25)]
    last = {"train/lr": 0.25, "speed/step_ms": 125, "speed/samples_per_second": 160, "phase_ms/exchange": 25}
    assert {tag: curves[tag][-1][1] for tag in last} == pytest.approx(last)
    assert "train/noise_scale" not in curves
