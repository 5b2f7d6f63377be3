"""Training on a folder of images."""

import numpy as np
import pytest
from data_files import load_folder as load
from data_files import write_noise, write_photos

from bench.harness.workloads import folder


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path)


@pytest.fixture
def noise(tmp_path):
    return write_noise(tmp_path)


def test_every_kind_of_image_is_read_and_every_stray_file_is_not(photos, train):
    data = load(photos)
    assert (data.classes, len(data.test), sorted(data.train.labels)) == (2, 0, [0] * 4 + [1] * 3)
    assert (data.train.pixels == np.array([64, 255])[data.train.labels, None, None, None]).all()
    photos.rename(photos := photos.with_name("photos"))
    (photos / "dark/up").unlink()
    assert train(f"dataset=folder data_dir={photos} batch_size=2 steps=2").record.verdict == "identical"


def test_a_set_that_stays_on_the_disk_trains_the_same_model(noise, train, monkeypatch):
    line = f"dataset=folder data_dir={noise} dataset.shape=[3,16,16] dataset.test_samples=10"
    line += " augment=crop_flip epochs=2"
    held = train(line).record
    monkeypatch.setattr(folder, "MOST_BYTES_HELD", 1000)
    assert not isinstance(load(noise).train.pixels, np.ndarray)
    read = train(f"{line} loader_workers=1").record
    assert (read.verdict, read.weights_sha256, read.test_accuracy) == (
        "identical",
        held.weights_sha256,
        held.test_accuracy,
    )


def test_an_image_that_is_damaged_is_named_when_its_turn_comes(noise, train, monkeypatch):
    monkeypatch.setattr(folder, "MOST_BYTES_HELD", 1000)

    def damage(spec):
        (noise / "train/2/47.png").write_bytes(b"")
        return spec

    run = train(
        f"dataset=folder data_dir={noise} dataset.shape=[3,16,16] epochs=1", fails=True, inject=damage
    )
    assert "cannot read the image" in run.record.error
    assert "2/47.png" in run.record.error
